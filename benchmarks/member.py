"""A group member in a process of its own: `python -m benchmarks.member ADDRESS TOPIC GROUP`.

It prints `ready`, joins when it is given a line, and prints each record's partition and offset.
"""

import os
import sys

import trio

import tailrace


async def _consume(address: str, topic: str, group: str) -> None:
    async with tailrace.connect(address) as client, client.consumer(topic, group=group) as consumer:
        async for record in consumer:
            os.write(1, b"%d %d\n" % (record.partition, record.offset))


if __name__ == "__main__":
    os.write(1, b"ready\n")
    if sys.stdin.readline():
        trio.run(_consume, sys.argv[1], sys.argv[2], sys.argv[3])
