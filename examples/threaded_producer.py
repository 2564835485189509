"""Eight threads share one producer. Each sensor's readings stay in order, as they share a key.

Usage: python threaded_producer.py [HOST:PORT]
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tailrace.sync

READINGS = 1000


def report(producer: tailrace.sync.Producer[str, Any], sensor: str) -> None:
    for number in range(READINGS):
        producer.send("readings", {"number": number, "celsius": random.gauss(20, 2)}, key=sensor)


def main(address: str = "127.0.0.1:7450") -> None:
    sensors = [f"sensor-{number}" for number in range(8)]
    with tailrace.sync.connect(address) as client:
        client.create_topic("readings", partitions=4, exist_ok=True)
        with (
            client.producer(keys=tailrace.TEXT, values=tailrace.JSON) as producer,
            ThreadPoolExecutor(len(sensors)) as pool,
        ):
            for future in [pool.submit(report, producer, sensor) for sensor in sensors]:
                future.result()
    # Leaving the producer's block has flushed it, and would have raised if anything failed.
    print(f"stored {len(sensors) * READINGS} readings")


if __name__ == "__main__":
    main(*sys.argv[1:])
