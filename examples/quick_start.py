"""Send three orders and read them back in a group.

Usage: python quick_start.py [HOST:PORT]
"""

import sys

import trio

import tailrace


async def main(address: str = "127.0.0.1:7450") -> None:
    async with tailrace.connect(address) as client:
        await client.create_topic("orders", partitions=6, exist_ok=True)

        async with client.producer(keys=tailrace.TEXT, values=tailrace.JSON) as producer:
            for item in "tea", "flour", "salt":
                await producer.send("orders", {"item": item}, key="customer-1")

        async with client.consumer(
            "orders", group="quick-start", until="end", keys=tailrace.TEXT, values=tailrace.JSON
        ) as consumer:
            async for record in consumer:
                print(record.offset, record.key, record.value)


if __name__ == "__main__":
    trio.run(lambda: main(*sys.argv[1:]))
