"""Measures Tailrace beside Apache Kafka, NATS JetStream and Redis Streams."""
