"""The demo's made-up shop: its topics, producers and consumer groups. Its disk use is bounded."""

import json
import math
import random
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

import trio

import tailrace

_TICK_SECONDS = 0.1
# So that the first look already shows sealed segments and lag.
_HEAD_START_TICKS = 300
_PRODUCTS = ("kettle", "lamp", "notebook", "teapot", "umbrella", "backpack", "candle", "clock")


class _Record(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: tuple[tuple[str, bytes], ...] = ()


def _order() -> _Record:
    order = {
        "order_id": random.getrandbits(63),
        "status": random.choice(("placed", "placed", "paid", "shipped")),
        "items": [
            {"product": product, "quantity": random.randint(1, 3)}
            for product in random.sample(_PRODUCTS, random.randint(1, 2))
        ],
        "total_cents": random.randrange(500, 30_000),
    }
    headers = (
        ("content-type", b"application/json"),
        ("trace-id", b"%016x" % random.getrandbits(64)),
    )
    return _Record(b"customer-%d" % random.randrange(40), json.dumps(order).encode(), headers)


def _page_view() -> _Record:
    line = f"GET /products/{random.choice(_PRODUCTS)} 200 {random.lognormvariate(3, 0.6):.0f} ms"
    return _Record(b"visitor-%d" % random.randrange(500), line.encode())


def _stock_level() -> _Record:
    left = random.randrange(60)
    value = json.dumps({"in_stock": left}).encode() if left else None
    return _Record(random.choice(_PRODUCTS).encode(), value)


def _reading() -> _Record:
    value = struct.pack("<Bfd", 0xFE, random.gauss(4, 0.5), random.gauss(1013, 3))
    return _Record(b"fridge-%d" % random.randrange(12), value)


class _Topic(NamedTuple):
    partitions: int
    settings: Mapping[str, str]
    make_record: Callable[[], _Record]
    records_per_second: int


def _small(segment: str, **more: str) -> dict[str, str]:
    return {"segment_bytes": segment, "index_bytes": "4kB", **more}


_TOPICS = {
    "orders": _Topic(6, _small("48kB", retention_bytes="1MB"), _order, 120),
    "page-views": _Topic(4, _small("128kB", retention_bytes="2MB"), _page_view, 600),
    "stock-levels": _Topic(2, _small("32kB", cleanup="compact"), _stock_level, 20),
    "warehouse-sensors": _Topic(3, _small("32kB", retention_bytes="512kB"), _reading, 40),
}


def _swell(period_seconds: float) -> float:
    """Rises and falls between -1 and 1."""
    return math.sin(2 * math.pi * trio.current_time() / period_seconds)


async def _produce(
    address: str, name: str, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    topic = _TOPICS[name]
    period_seconds = random.uniform(25, 50)

    async def send_some() -> None:
        rate = topic.records_per_second * (1 + 0.4 * _swell(period_seconds))
        for _ in range(round(rate * _TICK_SECONDS * random.uniform(0.6, 1.4))):
            key, value, headers = topic.make_record()
            await producer.send(name, value, key=key, headers=headers)

    async with tailrace.connect(address, name=f"{name}-producer") as client:
        await client.create_topic(name, partitions=topic.partitions, settings=topic.settings)
        async with client.producer() as producer:
            for tick in range(_HEAD_START_TICKS):
                await send_some()
                if tick % 8 == 0:
                    await producer.flush()
            task_status.started()
            while True:
                await send_some()
                await trio.sleep(_TICK_SECONDS)


async def _consume(
    address: str, group: str, number: int, topic: str, rate: Callable[[], float] = lambda: math.inf
) -> None:
    """Be a member of `group` that handles `rate()` records a second."""
    async with (
        tailrace.connect(address, name=f"{group}-{number}") as client,
        client.consumer(topic, group=group, on_gap="skip", prefetch_bytes=1 << 16) as consumer,
    ):
        async for batch in consumer.batches(max_records=50):
            await trio.sleep(len(batch) / rate())


async def _come_and_go(address: str, group: str, number: int, topic: str) -> None:
    while True:
        await trio.sleep(10)
        with trio.move_on_after(15):
            await _consume(address, group, number, topic)


async def run_traffic(
    address: str, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    """Run until cancelled. It has started once every topic has records."""
    async with trio.open_nursery() as nursery:
        for name in _TOPICS:
            await nursery.start(_produce, address, name)
        async with tailrace.connect(address) as client:
            await client.seek_group("nightly-export", "orders", -400)
        for number in (1, 2):
            nursery.start_soon(_consume, address, "billing", number, "orders")
        nursery.start_soon(_come_and_go, address, "billing", 3, "orders")
        nursery.start_soon(_consume, address, "storefront", 1, "stock-levels")
        # These two are by turns slower and faster than their topics, so their lag comes and goes.
        nursery.start_soon(
            _consume, address, "fraud-check", 1, "orders", lambda: 125 + 80 * _swell(140)
        )
        nursery.start_soon(
            _consume, address, "analytics", 1, "page-views", lambda: 600 - 400 * _swell(140)
        )
        task_status.started()
