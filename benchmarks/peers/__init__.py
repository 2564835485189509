"""The servers under test, each fetched, started and stopped on loopback by the benchmark."""
