"""From the moment a record is due to the moment a consumer has it, at 1,000 records a second."""

import functools
from collections.abc import Iterator

from ..drivers.driver import Driver
from ..lab import Station, Trial
from ..load import Load
from ..results import latency_metrics
from ..schedule import Relay
from ..systems import PEERS, TAILRACE, System, entries

_RUN_RECORDS = 1000


def relay_latency(driver: Driver, load: Load, records: float) -> dict[str, float]:
    with Relay(load, round(records)) as relay:
        driver.relay(load, relay)
    return latency_metrics(relay.latencies)


def _latency(system: System, station: Station, *, partitions: int) -> Iterator[Trial]:
    _, driver = system.start(station)
    load = Load(station.name, partitions)
    driver.create(load)
    yield lambda: relay_latency(driver, load, _RUN_RECORDS * system.time_share * station.scale)
    driver.verify(load)


ROWS = {
    name: entries(functools.partial(_latency, partitions=partitions), TAILRACE, *PEERS)
    for name, partitions in (("latency", 1), ("latency-100", 100))
}
