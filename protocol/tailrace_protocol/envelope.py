"""Messages on a byte stream: a length, a type and a correlation id, then the fields."""

import struct
from typing import NamedTuple

from .codec import Output, fields_codec, malformed
from .errors import ErrorCode, ProtocolError
from .frame import Buffer
from .messages import MESSAGE_TYPES, Message

LENGTH = struct.Struct("<I")
# A failure with this correlation id is about the connection, which the broker then closes.
CONNECTION_ID = 0
_HEAD = struct.Struct("<HI")
_PREFIX = struct.Struct("<IHI")
_TYPE_IDS = {cls: type_id for type_id, cls in MESSAGE_TYPES.items()}
_SCRATCH_BYTES = 64 * 1024


class Envelope(NamedTuple):
    """A decoded message. `message` is None if its type is one that this release does not know."""

    correlation_id: int
    type_id: int
    message: Message | None


def encode_message(correlation_id: int, message: Message) -> list[Buffer]:
    """The buffers to send, in order. Large blobs are among them as they are, not copied."""
    cls = type(message)
    output = Output(bytearray(_PREFIX.size))
    try:
        fields_codec(cls).write(message, output)
        length = len(output.head) + output.blob_bytes - LENGTH.size
        _PREFIX.pack_into(output.head, 0, length, _TYPE_IDS[cls], correlation_id)
    except struct.error as error:
        raise ValueError(f"a number does not fit its field in {cls.__name__}: {error}") from None
    return output.parts()


def decode_message(payload: memoryview) -> Envelope:
    """Decode what follows the length. Blobs in the result are views of `payload`."""
    if len(payload) < _HEAD.size:
        raise malformed("it is too short for a type and a correlation id")
    type_id, correlation_id = _HEAD.unpack_from(payload)
    cls = MESSAGE_TYPES.get(type_id)
    if cls is None:
        return Envelope(correlation_id, type_id, None)
    message, _ = fields_codec(cls).read(payload, _HEAD.size, len(payload))
    return Envelope(correlation_id, type_id, message)


class Decoder:
    """Turns a stream, split anywhere, into messages. After an error it is of no further use.

    Either `feed` it bytes, or receive straight into `space()` and report the count to `filled`.
    Each message has a buffer of its own, so its blobs stay valid.
    """

    def __init__(self, max_message_bytes: int) -> None:
        self.max_message_bytes = max_message_bytes
        self._scratch = memoryview(bytearray(_SCRATCH_BYTES))
        self._buffer = self._scratch  # Or the payload of one message too large for the scratch.
        self._used = 0

    def feed(self, data: Buffer) -> list[Envelope]:
        """The messages that `data` completes."""
        envelopes: list[Envelope] = []
        rest = memoryview(data)
        while rest:
            space = self.space()
            count = min(len(space), len(rest))
            space[:count] = rest[:count]
            rest = rest[count:]
            envelopes += self.filled(count)
        return envelopes

    def space(self) -> memoryview:
        """Where the next bytes go. Never empty."""
        return self._buffer[self._used :]

    def filled(self, count: int) -> list[Envelope]:
        """The messages completed by `count` bytes written to `space()`."""
        self._used += count
        buffer, used = self._buffer, self._used
        if buffer is not self._scratch:
            if used < len(buffer):
                return []
            self._buffer, self._used = self._scratch, 0
            return [decode_message(buffer)]

        envelopes: list[Envelope] = []
        at = 0
        while used - at >= LENGTH.size:
            (length,) = LENGTH.unpack_from(buffer, at)
            if length > self.max_message_bytes:
                raise ProtocolError(
                    ErrorCode.TOO_LARGE,
                    f"a message of {length} bytes is over the limit of {self.max_message_bytes}",
                )
            start = at + LENGTH.size
            if LENGTH.size + length > len(buffer):
                self._buffer, self._used = memoryview(bytearray(length)), used - start
                self._buffer[: self._used] = buffer[start:used]
                return envelopes
            if start + length > used:
                break
            at = start + length
            envelopes.append(decode_message(memoryview(bytearray(buffer[start:at]))))
        self._used = used - at
        if at:
            buffer[: self._used] = buffer[at:used]
        return envelopes
