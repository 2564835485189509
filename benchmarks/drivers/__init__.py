"""Each system's Python client, put to the same work through one interface."""
