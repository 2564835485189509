"""What a server costs to launch, and to leave idle."""

import shutil
import time
from collections.abc import Iterator

from ..lab import Entry, Station, Trial
from ..load import Laps, Load
from ..peers.kafka import KafkaNode
from ..systems import KAFKA, NATS, REDIS, TAILRACE, Pair, System, entries, kafka_driver

_IDLE_SECONDS = 2.0


def _start_cold_kafka(station: Station) -> Pair:
    node = station.own(KafkaNode(station.folder))
    node.prepare()
    return Pair(node, kafka_driver(node.address))


def _launch(system: System, station: Station) -> Iterator[Trial]:
    """From an empty data folder, or a formatted one for Kafka, to a record in a new topic."""
    server, driver = system.start(station)
    blank = station.folder / "blank"
    if server.running:
        server.kill()
        blank.mkdir()
    else:
        shutil.copytree(server.data, blank)

    def trial() -> dict[str, float]:
        shutil.rmtree(server.data, ignore_errors=True)
        shutil.copytree(blank, server.data)
        load = Load(station.name)
        laps = Laps(load, 0, 1)
        server.start()
        driver.create(load)
        driver.produce_waiting(load, laps, 1)
        driver.verify(load)
        server.kill()
        return {"seconds": laps.warm_at - server.launched_at}

    yield trial


def _idle(station: Station) -> Iterator[Trial]:
    server, driver = TAILRACE.start(station)
    load = Load(station.name, 1000)
    driver.create(load)
    driver.send_for(load, 0.1)
    driver.verify(load)
    time.sleep(_IDLE_SECONDS * station.scale)

    def trial() -> dict[str, float]:
        began, used = time.monotonic(), server.cpu_seconds()
        time.sleep(_IDLE_SECONDS * station.scale)
        return {"cpu": (server.cpu_seconds() - used) / (time.monotonic() - began)}

    yield trial


ROWS = {
    "launch": entries(_launch, TAILRACE, KAFKA._replace(start=_start_cold_kafka), NATS, REDIS),
    "idle": [Entry("tailrace", "tailrace", _idle)],
}
