"""An asyncio service that reads `greetings` and writes each one in capitals to `shouts`.

Ctrl-C or SIGTERM finishes the batch in hand and commits it.

Usage: python asyncio_service.py [HOST:PORT]
"""

import asyncio
import signal
import sys

import tailrace.aio


async def main(address: str = "127.0.0.1:7450") -> None:
    async with tailrace.aio.connect(address) as client:
        await client.create_topic("greetings", exist_ok=True)
        async with (
            client.producer(values=tailrace.TEXT) as producer,
            client.consumer("greetings", group="shouters", values=tailrace.TEXT) as consumer,
        ):
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, lambda *_: consumer.stop())
            async for batch in consumer.batches():
                shouts = [text and text.upper() for text in batch.values]
                await producer.send_batch("shouts", shouts, keys=batch.keys)
                # Asking for the next batch acknowledges this one, so store its results first.
                await producer.flush()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
