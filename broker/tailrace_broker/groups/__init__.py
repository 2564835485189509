"""Consumer groups: the native coordinator, and what it shares with Kafka's."""
