"""nats-py against JetStream. A topic is a stream, and a partition is one of its subjects."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

import nats
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api

from ..load import Chunk, Laps, Load, Reader
from ..schedule import Relay
from .driver import TIMEOUT_SECONDS, Driver, partition_of

_UNACKNOWLEDGED = 500
_UNREAD_RECORDS = 1000
_UNREAD_BYTES = 8 << 20


class NatsDriver(Driver):
    """A key travels as the last token of the subject, as in NATS's own key-value store."""

    chunk_records = 100

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[JetStreamContext]:
        connection = await nats.connect(f"nats://{self.address}", allow_reconnect=False)
        try:
            yield connection.jetstream(timeout=TIMEOUT_SECONDS)
        finally:
            await connection.close()

    def create(self, load: Load) -> None:
        async def run() -> None:
            async with self._connect() as jetstream:
                await jetstream.add_stream(name=load.topic, subjects=[f"{load.topic}.>"])

        asyncio.run(run())

    def stored(self, load: Load) -> int:
        async def run() -> int:
            async with self._connect() as jetstream:
                return (await jetstream.stream_info(load.topic)).state.messages

        return asyncio.run(run())

    def produce(self, load: Load, laps: Laps) -> None:
        async def run() -> None:
            async with self._connect() as jetstream:
                for lap in laps:
                    window = _Window(jetstream, load)
                    for chunk in lap:
                        for key, value in chunk.records():
                            await window.publish(key, value)
                    await window.flush()

        asyncio.run(run())

    def produce_waiting(self, load: Load, laps: Laps, producers: int) -> None:
        async def send(jetstream: JetStreamContext, lap: Iterator[Chunk]) -> None:
            for chunk in lap:
                await jetstream.publish(_subject(load, None), chunk.values[0])

        async def run() -> None:
            async with contextlib.AsyncExitStack() as stack:
                made = [await stack.enter_async_context(self._connect()) for _ in range(producers)]
                for lap in laps:
                    await asyncio.gather(*(send(jetstream, lap) for jetstream in made))

        asyncio.run(run())

    def consume(self, load: Load, reader: Reader, group: str | None = None) -> None:
        asyncio.run(self._consume(load, reader, group))

    async def _consume(self, load: Load, reader: Reader, group: str | None) -> None:
        """By push: with nats-py a pull costs a timer for each message, and is far slower."""
        config = api.ConsumerConfig(
            ack_policy=api.AckPolicy.ALL,
            max_ack_pending=min(_UNREAD_RECORDS, _UNREAD_BYTES // load.record_bytes),
        )
        batch: list[Msg] = []
        arrived = asyncio.Event()

        async def receive(message: Msg) -> None:
            batch.append(message)
            arrived.set()

        async with self._connect() as jetstream:
            await jetstream.subscribe(
                f"{load.topic}.>", durable=group, cb=receive, config=config, manual_ack=True
            )
            while await arrived.wait():
                arrived.clear()
                keys = list(map(_key, batch)) if load.keyed else ()
                if reader.take([message.data for message in batch], keys):
                    return
                last = batch[-1]
                batch.clear()
                await last.ack()

    def relay(self, load: Load, relay: Relay) -> None:
        async def send() -> None:
            loop = asyncio.get_running_loop()
            async with self._connect() as jetstream:
                window = _Window(jetstream, load)
                ready = asyncio.Event()
                while relay.left:
                    loop.add_reader(relay, ready.set)
                    await ready.wait()
                    loop.remove_reader(relay)
                    ready.clear()
                    for key, value in relay.due():
                        await window.publish(key, value)
                await window.flush()

        async def receive() -> None:
            async with self._connect() as jetstream:
                push = await jetstream.subscribe(f"{load.topic}.>", ordered_consumer=True)
                async for message in push.messages:
                    if relay.take([message.data]):
                        return

        async def run() -> None:
            await asyncio.gather(send(), receive())

        asyncio.run(run())


class _Window:
    """Asynchronous publishes, of which a bounded number are unacknowledged."""

    def __init__(self, jetstream: JetStreamContext, load: Load) -> None:
        self._jetstream = jetstream
        self._load = load
        self._waiting: deque[asyncio.Future[Any]] = deque()

    async def publish(self, key: bytes | None, value: bytes) -> None:
        if len(self._waiting) >= _UNACKNOWLEDGED:
            await self._waiting.popleft()
        self._waiting.append(await self._jetstream.publish_async(_subject(self._load, key), value))

    async def flush(self) -> None:
        while self._waiting:
            await self._waiting.popleft()


def _subject(load: Load, key: bytes | None) -> str:
    if key is None:
        return f"{load.topic}.0"
    return f"{load.topic}.{partition_of(key, load)}.{key.decode()}"


def _key(message: Msg) -> bytes:
    return message.subject.rpartition(".")[2].encode()
