"""The records that every system is given, and the check that they came back."""

import functools
import random
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol
from zlib import crc32

_POOL_RECORDS = 100_000
_POOL_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20
_STALL_SECONDS = 20
_WARM_SHARE = 0.1

Record = tuple[bytes | None, bytes]


class WrongReadBack(Exception):
    """What was read is not what was acknowledged."""


class Chunk(NamedTuple):
    """Consecutive records. `keys` is empty if they have none."""

    keys: list[bytes]
    values: list[bytes]

    def records(self) -> list[Record]:
        if self.keys:
            return list(zip(self.keys, self.values, strict=True))
        return [(None, value) for value in self.values]


@functools.cache
def _pool(record_bytes: int) -> Chunk:
    count = min(_POOL_RECORDS, _POOL_BYTES // record_bytes)
    source = random.Random(record_bytes)
    keys = [b"key-%08d" % number for number in range(count)]
    # Hexadecimal, because Kafka's producer tool takes its payloads as lines of text.
    return Chunk(keys, [source.randbytes(record_bytes // 2).hex().encode() for _ in keys])


def _cycle(pool: list[bytes], start: int, count: int) -> list[bytes]:
    start %= len(pool)
    items = pool[start : start + count]
    while len(items) < count:
        items += pool[: count - len(items)]
    return items


class Load:
    """One topic's records: an endless cycle over a pool, of which the first `taken` were sent."""

    def __init__(
        self, topic: str, partitions: int = 1, *, record_bytes: int = 100, keyed: bool = False
    ) -> None:
        self.topic = topic
        self.partitions = partitions
        self.record_bytes = record_bytes
        self.keyed = keyed or partitions > 1
        self.pool = _pool(record_bytes)
        self.taken = 0

    def at(self, start: int, count: int) -> Chunk:
        keys = _cycle(self.pool.keys, start, count) if self.keyed else []
        return Chunk(keys, _cycle(self.pool.values, start, count))

    def take(self, count: int) -> Chunk:
        self.taken += count
        return self.at(self.taken - count, count)


class Laps:
    """A short lap that warms the connection, then a timed one.

    A driver sends all of a lap's chunks and has every acknowledgement before it asks for the
    next lap. That request stops the clock, so only acknowledged records are counted.
    """

    def __init__(self, load: Load, seconds: float, chunk_records: int) -> None:
        self._load = load
        self._seconds = seconds
        self._chunk_records = min(chunk_records, _CHUNK_BYTES // load.record_bytes)
        self.rate = 0.0  # Records a second.
        self.warm_at = 0.0  # When the first lap was acknowledged, on the monotonic clock.

    def __iter__(self) -> Iterator[Iterator[Chunk]]:
        for seconds in (self._seconds * _WARM_SHARE, self._seconds):
            before, began = self._load.taken, time.perf_counter()
            yield self._chunks(began + seconds)
            self.rate = (self._load.taken - before) / (time.perf_counter() - began)
            self.warm_at = self.warm_at or time.monotonic()

    def _chunks(self, deadline: float) -> Iterator[Chunk]:
        yield self._load.take(self._chunk_records)
        while time.perf_counter() < deadline:
            yield self._load.take(self._chunk_records)


class Reader(Protocol):
    """Takes what a driver consumes."""

    def take(self, values: Sequence[bytes], keys: Sequence[bytes] = ()) -> bool:
        """True once no more is wanted. A driver whose wait timed out passes no values."""


class Reading:
    """Counts and times `count` records. Raises `WrongReadBack` if they stop coming."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.seen = 0
        self._untimed = 0
        self._began: float | None = None
        self._last_at = time.perf_counter()

    def start_clock(self) -> None:
        """Time every record from now. Otherwise the clock starts after the first batch."""
        self._began = time.perf_counter()

    def take(self, values: Sequence[bytes], keys: Sequence[bytes] = ()) -> bool:
        now = time.perf_counter()
        if not values:
            if now > self._last_at + _STALL_SECONDS:
                raise WrongReadBack(f"only {self.seen} of {self.count} records came back")
            return False
        if self._began is None:
            self._untimed, self._began = len(values), now
        if self.seen + len(values) > self.count:
            raise WrongReadBack(f"more than the {self.count} acknowledged records came back")
        self.check(values, keys)
        self.seen += len(values)
        self._last_at = now
        return self.seen == self.count

    def check(self, values: Sequence[bytes], keys: Sequence[bytes]) -> None:
        """Judge the records that follow the first `seen`."""

    @property
    def rate(self) -> float:
        assert self._began is not None
        return (self.seen - self._untimed) / (self._last_at - self._began)


class InOrder(Reading):
    """Compares every key and value of one partition with what was sent at that position."""

    def __init__(self, load: Load) -> None:
        super().__init__(load.taken)
        self._load = load

    def check(self, values: Sequence[bytes], keys: Sequence[bytes]) -> None:
        if (list(keys), list(values)) != self._load.at(self.seen, len(values)):
            raise WrongReadBack(f"the {len(values)} records from {self.seen} are not those sent")


class SpotCheck(InOrder):
    """Compares only the ends of each batch, so that checking does not slow a timed read."""

    def check(self, values: Sequence[bytes], keys: Sequence[bytes]) -> None:
        pool = self._load.pool.values
        for index in (0, len(values) - 1):
            if values[index] != pool[(self.seen + index) % len(pool)]:
                raise WrongReadBack(f"record {self.seen + index} is not the one sent")


class AnyOrder(Reading):
    """Compares the sum of each record's CRC, where partitions or producers interleave."""

    def __init__(self, load: Load) -> None:
        super().__init__(load.taken)
        size = len(load.pool.values)
        cycles, rest = divmod(load.taken, size)
        self._left = _checksum(*load.at(0, rest))
        if cycles:
            self._left += cycles * _checksum(*load.at(0, size))

    def check(self, values: Sequence[bytes], keys: Sequence[bytes]) -> None:
        self._left -= _checksum(keys, values)
        if self._left and self.seen + len(values) == self.count:
            raise WrongReadBack(f"{self.count} records came back, but not the ones sent")


def _checksum(keys: Sequence[bytes], values: Sequence[bytes]) -> int:
    return sum(map(crc32, values, map(crc32, keys)) if keys else map(crc32, values))
