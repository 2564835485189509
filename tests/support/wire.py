"""The native protocol with no client library in the way."""

import contextlib
import itertools

import trio

from tailrace_broker.settings import Address
from tailrace_protocol import Decoder, decode_records, encode_frame, encode_message, read_frames
from tailrace_protocol import messages as m


class Wire:
    def __init__(self, stream):
        self.stream = stream
        self._decoder = Decoder(1 << 30)
        self._ids = itertools.count(1)
        self._received = []

    async def send(self, message):
        correlation_id = next(self._ids)
        await self.stream.send_all(b"".join(encode_message(correlation_id, message)))
        return correlation_id

    async def receive(self):
        """The next envelope, or None once the broker has closed the connection."""
        while not self._received:
            try:
                data = await self.stream.receive_some(1 << 20)
            except trio.BrokenResourceError:
                return None
            if not data:
                return None
            self._received += self._decoder.feed(data)
        return self._received.pop(0)

    async def call(self, message):
        correlation_id = await self.send(message)
        envelope = await self.receive()
        assert envelope.correlation_id == correlation_id, envelope
        return envelope.message

    async def last_words(self):
        """The failure with which the broker closes the connection."""
        envelope = await self.receive()
        assert await self.receive() is None
        return envelope.message

    async def create(self, name, partitions=1, **settings):
        """Returns the topic's id."""
        pairs = tuple(itertools.starmap(m.Setting, settings.items()))
        assert await self.call(m.CreateTopic(name, partitions, pairs)) == m.Done()
        return (await self.call(m.Metadata((name,)))).topics[0].topic_id

    async def produce(self, topic_id, values, **options):
        return (await self.call(m.Produce((batch_of(topic_id, values, **options),)))).results[0]

    async def fetch(self, topic_id, offset, partition=0, max_bytes=1 << 20):
        """The results of reading one partition from `offset`, without waiting."""
        seek = (m.Position(topic_id, partition, offset),)
        return (await self.call(m.Fetch(0, max_bytes, reset=True, seek=seek))).results


def batch_of(topic_id, values, *, partition=0, oldest=True, **options):
    frame = encode_frame(values, timestamps=options.pop("timestamps", 0), **options)
    return m.ProduceBatch(topic_id, partition, oldest, frame.data)


def values_of(result):
    return [value for frame in read_frames(result.frames) for value in decode_records(frame).values]


@contextlib.asynccontextmanager
async def open_wire(address, *, hello=True):
    async with await trio.open_tcp_stream(*Address.parse(address)) as stream:
        wire = Wire(stream)
        if hello:
            wire.welcome = await wire.call(m.Hello())
            assert isinstance(wire.welcome, m.Welcome), wire.welcome
        yield wire


async def until(condition):
    """Let the broker, which runs in this Trio run, get to where `condition()` holds."""
    with trio.fail_after(60):
        while not condition():
            await trio.sleep(0.002)
