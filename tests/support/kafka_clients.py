"""Three Kafka client libraries behind one blocking interface, so that one test runs on them all.

Each has its default settings, except that a group without a commit starts at the earliest offset.
A record is (partition, offset, timestamp, key, value, headers).
"""

import asyncio
import contextlib
import threading
import time
import warnings

import aiokafka
import aiokafka.admin
import confluent_kafka
import confluent_kafka.admin
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import kafka
    import kafka.admin

PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.02


class _Library(contextlib.ExitStack):
    """Closes every client that it has opened. `settings` go to all of them."""

    def __init__(self, address, **settings):
        super().__init__()
        self.address = address
        self.settings = settings


class Member:
    """A consumer that is polled on a thread of its own, as a join blocks in some libraries."""

    def __init__(self, poll, commit, assignment, close):
        self.records = []
        self.partitions = set()
        self._steps = poll, commit, assignment, close
        self._stop = threading.Event()
        self._failure = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def values(self):
        self._raise_failure()
        return sorted(record[4] for record in self.records)

    def _run(self):
        poll, commit, assignment, close = self._steps
        try:
            try:
                while not self._stop.is_set():
                    if records := poll():
                        commit()
                        self.records += records  # So whatever a test sees is committed.
                    self.partitions = {each.partition for each in assignment()}
            finally:
                close()
        except Exception as error:
            self._failure = error

    def close(self):
        self._stop.set()
        self._thread.join(PATIENCE_SECONDS)
        assert not self._thread.is_alive()
        self._raise_failure()

    def _raise_failure(self):
        if self._failure:
            raise self._failure


class Confluent(_Library):
    def _config(self, **more):
        settings = {"bootstrap_servers": self.address, **self.settings, **more}
        return {name.replace("_", "."): value for name, value in settings.items()}

    def produce(self, topic, rows, **settings):
        """Send (partition, timestamp, key, value, headers) rows, and return their offsets."""
        producer = confluent_kafka.Producer(self._config(**settings))
        producer.list_topics(topic, PATIENCE_SECONDS)
        reports = []
        for partition, timestamp, key, value, headers in rows:
            producer.produce(
                topic,
                value,
                key,
                partition,
                lambda error, message: reports.append(error or message.offset()),
                timestamp=timestamp,
                headers=list(headers),
            )
        assert producer.flush(PATIENCE_SECONDS) == 0
        return reports

    def member(self, topic, group, **settings):
        config = self._config(group_id=group, auto_offset_reset="earliest", **settings)
        consumer = confluent_kafka.Consumer(config)
        consumer.subscribe([topic])

        def poll():
            messages = consumer.consume(1000, _POLL_SECONDS)
            assert not [message.error() for message in messages if message.error()]
            return [
                (
                    m.partition(),
                    m.offset(),
                    m.timestamp()[1],
                    m.key(),
                    m.value(),
                    tuple(m.headers() or ()),
                )
                for m in messages
            ]

        member = Member(
            poll, lambda: consumer.commit(asynchronous=False), consumer.assignment, consumer.close
        )
        self.callback(member.close)
        return member

    def administer(self, topic):
        """Create, grow, configure and delete a topic, yielding after each step."""
        api = confluent_kafka.admin
        admin = api.AdminClient(self._config())

        def result(futures):
            [future] = futures.values()
            return future.result(PATIENCE_SECONDS)

        result(admin.create_topics([api.NewTopic(topic, 2, config={"retention.ms": "60000"})]))
        yield
        result(admin.create_partitions([api.NewPartitions(topic, 3)]))
        entry = api.ConfigEntry(
            "retention.ms", "5000", incremental_operation=api.AlterConfigOpType.SET
        )
        resource = api.ConfigResource("topic", topic, incremental_configs=[entry])
        result(admin.incremental_alter_configs([resource]))
        configs = result(admin.describe_configs([api.ConfigResource("topic", topic)]))
        assert configs["retention.ms"].value == "5000"
        assert len(admin.list_topics(timeout=PATIENCE_SECONDS).topics[topic].partitions) == 3
        yield
        result(admin.delete_topics([topic]))


class KafkaPython(_Library):
    def produce(self, topic, rows, **settings):
        producer = kafka.KafkaProducer(bootstrap_servers=self.address, **self.settings, **settings)
        with contextlib.closing(producer):
            futures = [
                producer.send(topic, value, key, list(headers), partition, timestamp)
                for partition, timestamp, key, value, headers in rows
            ]
            return [future.get(PATIENCE_SECONDS).offset for future in futures]

    def member(self, topic, group, **settings):
        consumer = kafka.KafkaConsumer(
            topic,
            bootstrap_servers=self.address,
            group_id=group,
            auto_offset_reset="earliest",
            **self.settings,
            **settings,
        )

        def poll():
            # With any broker, kafka-python can drop the result of a join that outlasts the poll
            # which began it. So joins are seen through first, and polls are too short to begin one.
            consumer._coordinator.poll(PATIENCE_SECONDS * 1000)
            if not (records := _flatten(consumer.poll(0))):
                time.sleep(_POLL_SECONDS)
            return records

        member = Member(poll, consumer.commit, consumer.assignment, consumer.close)
        self.callback(member.close)
        return member

    def administer(self, topic):
        admin = kafka.KafkaAdminClient(bootstrap_servers=self.address, **self.settings)
        self.callback(admin.close)
        admin.create_topics({topic: {"num_partitions": 2, "configs": {"retention.ms": "60000"}}})
        yield
        admin.create_partitions({topic: 3})
        admin.alter_configs([kafka.admin.ConfigResource("topic", topic, {"retention.ms": "5000"})])
        configs = admin.describe_configs([kafka.admin.ConfigResource("topic", topic)])
        assert configs["topic"][topic]["retention.ms"]["value"] == "5000"
        assert len(admin.describe_topics([topic])[0]["partitions"]) == 3
        yield
        admin.delete_topics([topic])


class AioKafka(_Library):
    def _start(self, cls, *args, **settings):
        """A started client, and a function that runs a coroutine on the loop that it lives on."""
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        self.callback(loop.close)
        self.callback(thread.join)
        self.callback(loop.call_soon_threadsafe, loop.stop)

        def run(coroutine):
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result(PATIENCE_SECONDS)

        async def create():
            return cls(*args, bootstrap_servers=self.address, **self.settings, **settings)

        return run(create()), run

    def produce(self, topic, rows, **settings):
        producer, run = self._start(aiokafka.AIOKafkaProducer, **settings)

        async def send():
            async with producer:
                futures = [
                    await producer.send(topic, value, key, partition, timestamp, list(headers))
                    for partition, timestamp, key, value, headers in rows
                ]
                return [(await future).offset for future in futures]

        return run(send())

    def member(self, topic, group, **settings):
        consumer, run = self._start(
            aiokafka.AIOKafkaConsumer,
            topic,
            group_id=group,
            auto_offset_reset="earliest",
            **settings,
        )
        run(consumer.start())
        member = Member(
            lambda: _flatten(run(consumer.getmany(timeout_ms=_POLL_SECONDS * 1000))),
            lambda: run(consumer.commit()),
            consumer.assignment,
            lambda: run(consumer.stop()),
        )
        self.callback(member.close)
        return member

    def administer(self, topic):
        api = aiokafka.admin
        admin, run = self._start(api.AIOKafkaAdminClient)
        run(admin.start())
        self.callback(lambda: run(admin.close()))
        run(
            admin.create_topics(
                [api.NewTopic(topic, 2, 1, topic_configs={"retention.ms": "60000"})]
            )
        )
        yield
        run(admin.create_partitions({topic: api.NewPartitions(3)}))
        resource = ConfigResource(ConfigResourceType.TOPIC, topic, {"retention.ms": "5000"})
        run(admin.alter_configs([resource]))
        [described] = run(admin.describe_configs([resource]))
        assert described.resources[0][4][0][:2] == ("retention.ms", "5000")
        assert len(run(admin.describe_topics([topic]))[0]["partitions"]) == 3
        yield
        run(admin.delete_topics([topic]))


def _flatten(by_partition):
    return [
        (r.partition, r.offset, r.timestamp, r.key, r.value, tuple(r.headers))
        for records in by_partition.values()
        for r in records
    ]


LIBRARIES = {"confluent-kafka": Confluent, "kafka-python": KafkaPython, "aiokafka": AioKafka}
