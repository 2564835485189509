"""The native protocol without the client, for work that the client would batch or prefetch."""

import socket
from collections import deque
from typing import Any, Self

from tailrace_protocol import messages
from tailrace_protocol.envelope import Decoder, Envelope, encode_message
from tailrace_protocol.frame import read_frame
from tailrace_protocol.records import decode_records, encode_frame

from ..load import Load
from ..peers.server import PeerError, split_address
from .driver import TIMEOUT_SECONDS

_REQUEST_BYTES = 1 << 20
_REQUEST_FRAMES = 1000
_PIPELINED = 4


class Wire:
    """One blocking connection, past its handshake."""

    def __init__(self, address: str) -> None:
        self.socket = socket.create_connection(split_address(address), TIMEOUT_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._decoder = Decoder(1 << 30)
        self._replies: deque[Envelope] = deque()
        self._sent = 0
        self.welcome: messages.Welcome = self.ask(messages.Hello(client_name="benchmark"))

    def send(self, request: messages.Message) -> None:
        self._sent += 1
        self.socket.sendall(b"".join(encode_message(self._sent, request)))

    def receive(self) -> Any:
        while not self._replies:
            if not (count := self.socket.recv_into(self._decoder.space())):
                raise PeerError("the broker closed the connection")
            self._replies += self._decoder.filled(count)
        reply = self._replies.popleft().message
        for part in (reply, *(result.failure for result in getattr(reply, "results", ()))):
            if isinstance(part, messages.Failure):
                raise PeerError(part.message)
        return reply

    def ask(self, request: messages.Message) -> Any:
        self.send(request)
        return self.receive()

    def topic_id(self, load: Load) -> int:
        return int(self.ask(messages.Metadata((load.topic,))).topics[0].topic_id)

    def fill(self, load: Load, records: int, frame_records: int) -> None:
        """Append about `records` to partition 0, in frames of exactly `frame_records`."""
        topic_id = self.topic_id(load)
        frames = min(_REQUEST_FRAMES, _REQUEST_BYTES // (frame_records * load.record_bytes))
        # The load is a cycle, so each of its frames need be encoded only once.
        encoded: dict[int, messages.ProduceBatch] = {}

        def next_batch() -> messages.ProduceBatch:
            start = load.taken % len(load.pool.values)
            load.taken += frame_records
            if start not in encoded:
                keys, values = load.at(start, frame_records)
                frame = encode_frame(values, keys=keys or None, timestamps=0)
                encoded[start] = messages.ProduceBatch(topic_id, 0, True, frame.data)
            return encoded[start]

        left, unanswered = max(1, records // frame_records), 0
        while left or unanswered:
            if left and unanswered < _PIPELINED:
                count = min(left, frames)
                self.send(messages.Produce(tuple(next_batch() for _ in range(count))))
                left -= count
                unanswered += 1
            else:
                self.receive()
                unanswered -= 1

    def fetch_frame(self, topic_id: int, offset: int) -> messages.FetchResult:
        """The one frame of partition 0 that holds `offset`."""
        fetch = messages.Fetch(0, 1, reset=True, seek=(messages.Position(topic_id, 0, offset),))
        result: messages.FetchResult = self.ask(fetch).results[0]
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()


def value_at(result: messages.FetchResult) -> bytes | None:
    """The value at the offset that was asked for."""
    records = decode_records(read_frame(memoryview(result.frames)))
    return records.values[records.offsets.index(result.offset)]
