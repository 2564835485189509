"""redis-py with hiredis against Redis Streams. Each partition is a stream of its own."""

import asyncio
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from redis import Redis
from redis.asyncio import Redis as AsyncRedis
from redis.utils import HIREDIS_AVAILABLE

from ..load import Chunk, Laps, Load, Reader, Record
from ..peers.server import PeerError, split_address
from ..schedule import Relay
from .driver import (
    TIMEOUT_SECONDS,
    Driver,
    partition_of,
    run_threads,
)

_BATCH_RECORDS = 1000
_BATCH_BYTES = 8 << 20


class RedisDriver(Driver):
    """Each chunk is one pipeline."""

    def _connect(self) -> Any:
        if not HIREDIS_AVAILABLE:
            raise PeerError("hiredis is not installed, and redis-py is slow without it")
        client = Redis(*split_address(self.address), socket_timeout=TIMEOUT_SECONDS, protocol=2)
        client.ping()
        return client

    def create(self, load: Load) -> None:
        """A stream appears with its first entry."""

    def stored(self, load: Load) -> int:
        with self._connect() as client:
            return sum(map(client.xlen, _streams(load)))

    def produce(self, load: Load, laps: Laps) -> None:
        streams = _streams(load)
        with self._connect() as client:
            for lap in laps:
                for chunk in lap:
                    _add(client, load, streams, chunk.records())

    def produce_waiting(self, load: Load, laps: Laps, producers: int) -> None:
        (stream,) = _streams(load)

        async def send(client: Any, lap: Iterator[Chunk]) -> None:
            for chunk in lap:
                await client.xadd(stream, {b"v": chunk.values[0]})

        async def run() -> None:
            host, port = split_address(self.address)
            pool: Any = {"protocol": 2, "single_connection_client": True, "socket_timeout": None}
            async with contextlib.AsyncExitStack() as stack:
                made = [
                    await stack.enter_async_context(AsyncRedis(host=host, port=port, **pool))
                    for _ in range(producers)
                ]
                for lap in laps:
                    await asyncio.gather(*(send(client, lap) for client in made))

        asyncio.run(run())

    def consume(self, load: Load, reader: Reader, group: str | None = None) -> None:
        size = min(_BATCH_RECORDS, _BATCH_BYTES // load.record_bytes)
        positions = dict.fromkeys(_streams(load), b">" if group else b"0")
        with self._connect() as client:
            read = client.xread
            if group:
                read = functools.partial(client.xreadgroup, group, "member")
                for stream in positions:
                    client.xgroup_create(stream, group, "0")
            while True:
                entries = []
                for stream, found in read(positions, count=size, block=1000):
                    entries += found
                    if group:
                        client.xack(stream, group, *[entry_id for entry_id, _ in found])
                    else:
                        positions[stream] = found[-1][0]
                keys = [fields[b"k"] for _, fields in entries] if load.keyed else ()
                if reader.take([fields[b"v"] for _, fields in entries], keys):
                    return

    def relay(self, load: Load, relay: Relay) -> None:
        def send() -> None:
            streams = _streams(load)
            with self._connect() as client:
                while relay.left:
                    _add(client, load, streams, relay.due())

        run_threads([send, functools.partial(self.consume, load, relay)])


def _streams(load: Load) -> list[bytes]:
    return [f"{load.topic}:{number}".encode() for number in range(load.partitions)]


def _add(client: Any, load: Load, streams: list[bytes], records: Iterable[Record]) -> None:
    pipeline = client.pipeline(transaction=False)
    for key, value in records:
        if key is None:
            pipeline.xadd(streams[0], {b"v": value})
        else:
            pipeline.xadd(streams[partition_of(key, load)], {b"k": key, b"v": value})
    pipeline.execute()
