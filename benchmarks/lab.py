"""Runs one row: its entries take turns, and only the servers of the entry at work are awake."""

import contextlib
import gc
import os
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

from .peers.server import Server
from .results import Measurement

ServerT = TypeVar("ServerT", bound=Server)
# One run of one entry, which returns a value for each of its metrics.
Trial: TypeAlias = Callable[[], dict[str, float]]

_TURN_SECONDS = 120


class Entry(NamedTuple):
    """One contestant in a row. `course` sets up, yields the trial, and then verifies."""

    name: str
    family: str
    course: Callable[["Station"], Iterator[Trial]]


class Lab:
    """What outlives a row. `scale` multiplies every duration and amount of work."""

    def __init__(self, folder: Path, scale: float) -> None:
        self.folder = folder
        self.scale = scale
        self.shared: dict[str, Server] = {}
        self._stations = 0

    def station(self) -> "Station":
        self._stations += 1
        return Station(self, f"bench{self._stations}")

    def close(self) -> None:
        for server in self.shared.values():
            server.kill()


class Station:
    """One entry's folder and servers. Its name is unique, and serves as a topic's name."""

    def __init__(self, lab: Lab, name: str) -> None:
        self.lab = lab
        self.name = name
        self.scale = lab.scale
        self.folder = lab.folder / name
        self.folder.mkdir()
        self.cleanup = ExitStack()
        self.cleanup.callback(shutil.rmtree, self.folder)
        self._servers: list[Server] = []

    def own(self, server: ServerT) -> ServerT:
        """Have a server killed when the entry ends. It is not started."""
        self.cleanup.callback(server.kill)
        return self.borrow(server)

    def start(self, server: ServerT) -> ServerT:
        self.own(server).start()
        return server

    def borrow(self, server: ServerT) -> ServerT:
        self._servers.append(server)
        server.thaw()
        return server

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        # What another system left unsynced must not be written out at this one's expense.
        os.sync()
        gc.collect()
        for server in self._servers:
            server.thaw()
        try:
            with _deadline(_TURN_SECONDS):
                yield
        finally:
            for server in self._servers:
                server.freeze()


@contextlib.contextmanager
def _deadline(seconds: int) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise TimeoutError(f"no result within {seconds} s")

    previous = signal.signal(signal.SIGALRM, expire)
    outer = signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(outer)
        signal.signal(signal.SIGALRM, previous)


def measure(lab: Lab, entries: Sequence[Entry], runs: int) -> Measurement:
    """An entry that fails at any step, verification included, has an error and no figures."""
    result = Measurement()
    with ExitStack() as stack:
        active = {}
        for entry in entries:
            station = lab.station()
            turns = _turns(entry, station, runs, result)
            active[entry.name] = station, stack.enter_context(contextlib.closing(turns))
        for step in range(runs + 2):
            # Reversing the order each time evens out drift, and who follows whom.
            for name in list(active)[:: -1 if step % 2 else 1]:
                station, turns = active[name]
                try:
                    with station.turn():
                        next(turns, None)
                except Exception as error:
                    traceback.print_exc(file=sys.stderr)
                    result.errors[name] = _describe(error)
                    del active[name]
    return result


def _turns(
    entry: Entry, station: Station, runs: int, result: Measurement
) -> Generator[None, None, None]:
    """The entry's turns: its set-up, each run, and its verification."""
    samples: dict[str, list[float]] = {}
    with station.cleanup, contextlib.contextmanager(entry.course)(station) as trial:
        yield
        for _ in range(runs):
            for metric, value in trial().items():
                samples.setdefault(metric, []).append(value)
            yield
    result.samples[entry.name] = samples


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    first, *rest = f"{type(error).__name__}: {error}".strip().splitlines()
    return " ".join([first, *rest[-1:]])  # A server's log ends with the cause.
