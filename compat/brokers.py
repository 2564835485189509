"""What a scenario has of a broker, without knowing whether it is Kafka or Tailrace."""

import contextlib
import time

from tests.support.daemon import wait_until
from tests.support.kafka_batches import build_batch
from tests.support.kafka_wire import Wire, producing

# Kafka's retention goes by the records' timestamps, so scenarios keep theirs near the present.
NOW = int(time.time()) * 1000
TIMEOUT_MS = 60_000
LATEST, EARLIEST, GREATEST_TIMESTAMP = -1, -2, -3
CONSUMER = -1  # In place of a replica's id.


def batch(*values, key=None, timestamp=NOW, **options):
    return build_batch([(timestamp, key, value, ()) for value in values], **options)


def error(reply):
    return reply.error_code.name


class Broker(contextlib.ExitStack):
    """Closes what a scenario has opened. A scenario's topics and groups begin with `name`."""

    def __init__(self, address, name):
        super().__init__()
        self.address = address
        self.name = name
        self.wire = self.connect()
        self.node = self.wire.ask("DescribeCluster").brokers[0].broker_id
        self._counts = {}

    def connect(self, versions=None):
        """SyncGroup is version 4, the last in which a member need not name its assignor."""
        return self.enter_context(Wire(self.address, versions or {"SyncGroup": 4}))

    def fresh(self, kind):
        """A new name, which is the same on both brokers."""
        self._counts[kind] = self._counts.get(kind, 0) + 1
        return f"{self.name}-{kind}-{self._counts[kind]}"

    def topic(self, partitions=1, configs=None, batches=()):
        """Create a topic, with `batches` in its first partition."""
        name = self.fresh("topic")
        created = self.wire.try_create(name, partitions, configs)
        assert error(created) == "none", created.error_message
        self._wait_for(name, partitions)
        for each in batches:
            assert error(self.produce(name, each)) == "none"
        return name

    def catch_up(self):
        """Kafka answers a change before its broker applies it, but applies changes in order."""
        name = self.fresh("marker")
        self.wire.try_create(name)
        self._wait_for(name, 1)

    def warm_up(self):
        """Kafka sets up its store of commits and its producer ids when first asked for them."""
        topic = self.topic()

        def is_ready():
            self.wire.ask("FindCoordinator", coordinator_keys=[self.name])
            return self.wire.commit(topic, 0, self.name).name == "none"

        wait_until(is_ready, "the coordinator")
        wait_until(lambda: error(self.wire.ask("InitProducerId")) == "none", "producer ids")

    def produce(self, topic, records, partition=0, acks=-1, **more):
        fields = producing(topic, records, partition, acks) | more
        reply = self.wire.ask("Produce", **fields, timeout=TIMEOUT_MS)
        return reply.responses[0].partition_responses[0]

    def offset(self, topic, timestamp, partition=0, **more):
        partitions = [{"partition_index": partition, "timestamp": timestamp} | more]
        topics = [{"name": topic, "partitions": partitions}]
        reply = self.wire.ask("ListOffsets", replica_id=CONSUMER, topics=topics)
        return reply.topics[0].partitions[0]

    def delete_records(self, topic, offset, partition=0):
        topics = [{"name": topic, "partitions": [{"partition_index": partition, "offset": offset}]}]
        reply = self.wire.ask("DeleteRecords", topics=topics, timeout=TIMEOUT_MS)
        return reply.topics[0].partitions[0]

    def metadata(self, topic, create=False):
        asked = {"topics": [{"name": topic}], "allow_auto_topic_creation": create}
        return self.wire.ask("Metadata", **asked).topics[0]

    def group(self, name):
        return self.wire.ask("DescribeGroups", groups=[name]).groups[0]

    def _wait_for(self, topic, partitions):
        wait_until(
            lambda: all(error(self.offset(topic, LATEST, p)) == "none" for p in range(partitions)),
            f"topic {topic}",
        )
