"""What the benchmark asks of a client library."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from zlib import crc32

from ..load import AnyOrder, InOrder, Laps, Load, Reader, WrongReadBack
from ..schedule import Relay

TIMEOUT_SECONDS = 30


class Driver(ABC):
    """Each call connects afresh, and raises unless every record it sent was acknowledged."""

    # How many records are sent between looks at the clock.
    chunk_records = 1000

    def __init__(self, address: str) -> None:
        self.address = address

    @abstractmethod
    def create(self, load: Load) -> None:
        """Create the topic, and return once it takes records."""

    @abstractmethod
    def stored(self, load: Load) -> int:
        """How many records the server says that the topic holds."""

    @abstractmethod
    def produce(self, load: Load, laps: Laps) -> None:
        """Send a record a call, without waiting for each, and flush after each lap."""

    @abstractmethod
    def produce_waiting(self, load: Load, laps: Laps, producers: int) -> None:
        """Share the chunks, of one record each, among connections that await every reply."""

    @abstractmethod
    def consume(self, load: Load, reader: Reader, group: str | None = None) -> None:
        """Read the topic from its start until `reader` has had enough."""

    @abstractmethod
    def relay(self, load: Load, relay: Relay) -> None:
        """Send the records as they fall due, while another connection reads the topic."""

    def send_for(self, load: Load, seconds: float) -> float:
        """Produce for about that long, and return the records a second."""
        laps = Laps(load, seconds, self.chunk_records)
        self.produce(load, laps)
        return laps.rate

    def check_count(self, load: Load) -> None:
        if (stored := self.stored(load)) != load.taken:
            raise WrongReadBack(f"{load.taken} records were acknowledged, and {stored} stored")

    def verify(self, load: Load, *, ordered: bool = True) -> None:
        """Raise `WrongReadBack` unless the topic holds exactly what was acknowledged."""
        self.check_count(load)
        self.consume(load, InOrder(load) if ordered and load.partitions == 1 else AnyOrder(load))


def partition_of(key: bytes, load: Load) -> int:
    """For clients that have no partitioner: the choice that Tailrace and librdkafka make."""
    return crc32(key) % load.partitions


def run_threads(jobs: Sequence[Callable[[], object]]) -> None:
    """Run the jobs at once. The first failure is raised without a wait for the others."""

    def run(job: Callable[[], object], outcome: Future[object]) -> None:
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)

    outcomes: list[Future[object]] = [Future() for _ in jobs]
    for pair in zip(jobs, outcomes, strict=True):
        threading.Thread(target=run, args=pair, daemon=True).start()
    for outcome in as_completed(outcomes):
        outcome.result()
