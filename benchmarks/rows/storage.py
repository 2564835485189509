"""What stored data costs: at restart, in a lookup, in memory and during compaction."""

import functools
import itertools
import os
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

import trio

from ..catalog import INDEX_SPACINGS
from ..drivers.tailrace import TailraceDriver
from ..drivers.wire import Wire, value_at
from ..lab import Entry, Station, Trial
from ..load import Load, WrongReadBack
from ..peers.server import PeerError
from ..results import latency_metrics
from ..schedule import Schedule
from ..systems import start_tailrace

_FRAME_RECORDS = 500
_LOOKUP_SECONDS = 0.25
_BACKLOG_RECORDS = 2_000_000
_GLANCE_SECONDS = 0.05
_BLOCK_BYTES = 4096
_BLOCKS_A_SYNC = 256
_FILE_BYTES = 256 << 20


def _lookup(address: str, load: Load, scale: float) -> float:
    """The median round trip of a fetch at a random offset, each checked against the load."""
    times: list[float] = []
    with Wire(address) as wire:
        topic_id = wire.topic_id(load)
        deadline = time.perf_counter() + _LOOKUP_SECONDS * scale
        while (began := time.perf_counter()) < deadline or not times:
            result = wire.fetch_frame(topic_id, random.randrange(load.taken))
            times.append(time.perf_counter() - began)
            if [value_at(result)] != load.at(result.offset, 1).values:
                raise WrongReadBack(f"offset {result.offset} does not hold the record sent")
    return statistics.median(times)


def _stored(station: Station, *, stored_bytes: int) -> Iterator[Trial]:
    server, driver = start_tailrace(station)
    load = Load(station.name)
    driver.create(load)

    def fill(records: int) -> None:
        with Wire(server.address) as wire:
            wire.fill(load, records, _FRAME_RECORDS)

    fill(round(stored_bytes * station.scale) // load.record_bytes)

    def trial() -> dict[str, float]:
        fill(10_000)  # So that the kill always comes just after a write.
        server.kill()
        server.start()
        fill(_FRAME_RECORDS)
        restart = time.monotonic() - server.launched_at
        driver.check_count(load)
        lookup = _lookup(server.address, load, station.scale)
        return {"restart": restart, "lookup": lookup, "memory": server.resident_bytes(peak=True)}

    yield trial


def _index(station: Station, *, spacing: str) -> Iterator[Trial]:
    server, driver = start_tailrace(station)
    load = Load(station.name)
    driver.create(load, index_bytes=spacing, index_records="1000000", segment_bytes="8MiB")
    with Wire(server.address) as wire:
        wire.fill(load, 60_000, frame_records=4)
    server.stop()  # Which writes the indexes out.
    index, log = (
        sum(file.stat().st_size for file in server.data.rglob(pattern))
        for pattern in ("*.index", "*.log")
    )
    server.start()
    yield lambda: {
        "lookup": _lookup(server.address, load, station.scale),
        "size": index / log * 1e8,
    }


def _write_order(station: Station, *, sequential: bool) -> Iterator[Trial]:
    """The same writes and syncs over a file that is already written, in two orders."""
    places = list(range(0, round(_FILE_BYTES * station.scale), _BLOCK_BYTES))
    block = os.urandom(_BLOCK_BYTES)
    with (station.folder / "blocks").open("wb", buffering=0) as file:
        for _ in places:
            file.write(block)
        os.fsync(file.fileno())
        if not sequential:
            random.shuffle(places)
        order = itertools.cycle(places)

        def trial() -> dict[str, float]:
            written, began = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - began) < 0.3 * station.scale:
                for place in itertools.islice(order, _BLOCKS_A_SYNC):
                    written += os.pwrite(file.fileno(), block, place)
                os.fdatasync(file.fileno())
            return {"bytes": written / elapsed}

        yield trial


async def _acknowledgement_times(driver: TailraceDriver, load: Load, count: int) -> list[float]:
    latencies = []

    async def note(delivery: Any, due_at: float) -> None:
        await delivery.wait()
        latencies.append(time.monotonic() - due_at)

    async with driver.connect() as client, client.producer() as producer:
        await producer.send_and_wait(load.topic, load.take(1).values[0])
        with Schedule(load, count) as schedule:
            schedule.start()
            async with trio.open_nursery() as nursery:
                while schedule.left:
                    await trio.lowlevel.wait_readable(schedule)
                    for _, value in schedule.due():
                        delivery = await producer.send(load.topic, value)
                        nursery.start_soon(note, delivery, schedule.due_at[value])
    return latencies


def _compaction(station: Station, *, compacting: bool) -> Iterator[Trial]:
    """Acknowledgements on one topic, while another is compacted or while nothing else happens."""
    server, driver = start_tailrace(station)
    load, backlog = Load(station.name), Load(f"{station.name}-backlog", keyed=True)
    driver.create(load)

    def is_compacted() -> bool:
        size: int = driver.admin("describe_topic", backlog.topic).partitions[0].size_bytes
        return size < _BACKLOG_RECORDS * backlog.record_bytes / 2

    def is_busy() -> bool:
        used = server.cpu_seconds()
        time.sleep(_GLANCE_SECONDS)
        return server.cpu_seconds() - used > _GLANCE_SECONDS / 5

    def trial() -> dict[str, float]:
        if compacting:
            driver.admin("delete_topic", backlog.topic, missing_ok=True)
            driver.create(backlog, segment_bytes="32MiB")
            with Wire(server.address) as wire:
                wire.fill(backlog, _BACKLOG_RECORDS, frame_records=1000)
            driver.admin("alter_topic", backlog.topic, settings={"cleanup": "compact"})
            while not (is_busy() and is_busy()):  # Nothing else gives the broker work now.
                pass
        latencies = trio.run(_acknowledgement_times, driver, load, round(600 * station.scale))
        if compacting and is_compacted():
            raise PeerError("compaction ended before the measurement did")
        return latency_metrics(latencies)

    yield trial
    driver.verify(load)
    while compacting and not is_compacted():  # Which shows that the work was compaction.
        time.sleep(_GLANCE_SECONDS)


ROWS = {
    "stored": [
        Entry(name, "tailrace", functools.partial(_stored, stored_bytes=size))
        for name, size in (("200mb", 200_000_000), ("2gb", 2_000_000_000))
    ],
    "compaction": [
        Entry(name, "tailrace", functools.partial(_compaction, compacting=name == "compacting"))
        for name in ("compacting", "quiet")
    ],
    "index": [
        Entry(spacing, "tailrace", functools.partial(_index, spacing=spacing))
        for spacing in INDEX_SPACINGS
    ],
    "write-order": [
        Entry(name, "disk", functools.partial(_write_order, sequential=name == "sequential"))
        for name in ("sequential", "random")
    ],
}
