"""A second member joins a busy group and is then killed, while the first keeps reading."""

import functools
import itertools
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias

import trio

from ..drivers.tailrace import TailraceDriver
from ..lab import Entry, Station, Trial
from ..load import Load, WrongReadBack
from ..peers.server import BUILD, PeerError
from ..schedule import Schedule
from ..systems import start_tailrace

_PARTITIONS = 6
_SETTLE_SECONDS = 0.4
_PATIENCE_SECONDS = 30

# For each partition, the time and offset of every record that one member was given.
Arrivals: TypeAlias = defaultdict[int, list[tuple[float, int]]]


async def _until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        await trio.sleep(0.02)


async def _stay(driver: TailraceDriver, load: Load, arrivals: Arrivals) -> None:
    async with driver.connect() as client, client.consumer(load.topic, group=load.topic) as records:
        async for record in records:
            arrivals[record.partition].append((time.monotonic(), record.offset))


async def _follow(output: trio.abc.ReceiveStream, arrivals: Arrivals) -> None:
    rest = b""
    async for data in output:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            partition, offset = map(int, line.split())
            arrivals[partition].append((time.monotonic(), offset))


async def _join_and_die(driver: TailraceDriver, load: Load) -> dict[str, float]:
    first: Arrivals = defaultdict(list)
    second: Arrivals = defaultdict(list)
    launch = functools.partial(
        trio.run_process,
        [sys.executable, "-m", "benchmarks.member", driver.address, load.topic, load.topic],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=BUILD.parent,
        check=False,
    )
    with Schedule(load, len(load.pool.values)) as schedule:
        async with trio.open_nursery() as nursery:
            member = await nursery.start(launch)
            assert isinstance(member, trio.Process) and member.stdin and member.stdout
            if not await member.stdout.receive_some():
                raise PeerError("the second member did not start")
            nursery.start_soon(_follow, member.stdout, second)
            nursery.start_soon(_stay, driver, load, first)
            nursery.start_soon(driver.send_on_schedule, load, schedule)
            schedule.start()
            await _until(lambda: len(first) == _PARTITIONS, "the first member")

            joined = time.monotonic()
            await member.stdin.send_all(b"\n")
            await _until(lambda: len(second) >= _PARTITIONS // 2, "the second member")
            await trio.sleep(_SETTLE_SECONDS)

            killed = time.monotonic()
            member.kill()
            await _until(lambda: all(first[p][-1][0] > killed for p in second), "the partitions")
            ended = time.monotonic()
            schedule.left = 1  # The sender ends after one more record.
            await _until(
                lambda: not schedule.left and _distinct(first, second) == load.taken,
                "every record to reach a member",
            )
            nursery.cancel_scope.cancel()

    kept = first.keys() - second.keys()
    if not kept:
        raise WrongReadBack("every partition moved")
    return {
        "join": min(arrivals[0][0] for arrivals in second.values()) - joined,
        "resume": max(next(t for t, _ in first[p] if t > killed) for p in second) - killed,
        "pause": max(longest_gap([t for t, _ in first[p]], joined, ended) for p in kept),
    }


def _distinct(*members: Arrivals) -> int:
    return len(
        {(p, offset) for member in members for p, seen in member.items() for _, offset in seen}
    )


def longest_gap(times: list[float], start: float, end: float) -> float:
    """The longest stretch from `start` to `end` in which nothing arrived."""
    points = [start, *(moment for moment in times if start < moment < end), end]
    return max(later - earlier for earlier, later in itertools.pairwise(points))


def _rebalance(station: Station) -> Iterator[Trial]:
    _, driver = start_tailrace(station)
    loads = (Load(f"{station.name}-{number}", _PARTITIONS) for number in itertools.count())

    def trial() -> dict[str, float]:
        load = next(loads)
        driver.create(load)
        return trio.run(_join_and_die, driver, load)

    yield trial


ROWS = {"groups": [Entry("tailrace", "tailrace", _rebalance)]}
