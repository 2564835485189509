"""Handle the topic `jobs` twenty at a time, and set the bad ones aside in `jobs.dead`.

A job is JSON such as {"seconds": 0.5}. Start several workers to share the partitions.
Ctrl-C or SIGTERM finishes the jobs in hand and commits them.

Usage: python concurrent_worker.py [HOST:PORT]
"""

import signal
import sys
from typing import Any

import trio

import tailrace

WORKERS = 20


async def handle(job: Any) -> None:
    await trio.sleep(job["seconds"])


async def work(jobs: tailrace.Consumer[bytes, Any], dead_letters: tailrace.Producer) -> None:
    async for record in jobs:
        try:
            await handle(record.value)
            print(f"done {record.partition}/{record.offset}", flush=True)
        except (tailrace.DecodeError, KeyError, TypeError, ValueError) as error:
            # Wait until the copy is stored: after the ack, the group will not see the job again.
            await dead_letters.send_and_wait(
                "jobs.dead",
                record.raw_value,
                key=record.raw_key,
                headers=[*record.headers, ("error", repr(error).encode())],
            )
        jobs.ack(record)


async def main(address: str = "127.0.0.1:7450") -> None:
    async with tailrace.connect(address) as client:
        await client.create_topic("jobs", partitions=6, exist_ok=True)
        async with (
            client.producer() as dead_letters,
            client.consumer("jobs", group="workers", values=tailrace.JSON, auto_ack=False) as jobs,
            trio.open_nursery() as nursery,
        ):
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, lambda *_: jobs.stop())
            for _ in range(WORKERS):
                nursery.start_soon(work, jobs, dead_letters)


if __name__ == "__main__":
    trio.run(lambda: main(*sys.argv[1:]))
