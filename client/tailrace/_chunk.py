"""One fetched frame, kept as it came until the application reaches it."""

from bisect import bisect_left

from tailrace_protocol.errors import ProtocolError
from tailrace_protocol.frame import Frame, read_frame
from tailrace_protocol.records import Records, decode_records

from ._errors import BrokerError, OffsetsLost
from ._progress import Cursor, Span

# About what Python spends on a waiting frame, and on a decoded record, beyond their contents.
_FRAME_BYTES = 600
_RECORD_BYTES = 16
_NOTHING = Records((), (), (), (), ())


class Chunk:
    """The records of `frame` from offset `first` up to `next_offset`.

    Without a frame it only moves the cursor on, after raising `gap` if it has one. Checking and
    decoding are left to the caller's thread, so that they never fight it for the interpreter.
    """

    __slots__ = (
        "_at",
        "_columns",
        "_first",
        "_frame",
        "_stop",
        "cost",
        "count",
        "cursor",
        "epoch",
        "gap",
        "next_offset",
    )

    def __init__(
        self,
        cursor: Cursor,
        frame: Frame | None,
        first: int,
        next_offset: int,
        epoch: int,
        gap: OffsetsLost | None = None,
    ) -> None:
        self.cursor = cursor
        self.next_offset = next_offset
        self.epoch = epoch
        self.gap = gap
        self.count = 0  # Records left. Until it is opened, there may be fewer.
        self.cost = _FRAME_BYTES
        self._frame = frame
        self._first = first
        self._columns = _NOTHING
        self._at = self._stop = 0
        if frame:
            header = frame.header
            self.count = min(header.record_count, next_offset - first)
            self.cost += header.uncompressed_bytes + _RECORD_BYTES * header.record_count

    def open(self) -> None:
        if self._frame:
            self.load(decode(self.cursor, self._frame))

    def load(self, columns: Records) -> None:
        self._columns, self._frame = columns, None
        self._at = bisect_left(columns.offsets, self._first)
        self._stop = bisect_left(columns.offsets, self.next_offset)
        self.count = self._stop - self._at

    def cut(self, limit: int) -> tuple[Span, Records]:
        """Take up to `limit` records from the front. It must be open."""
        columns, at = self._columns, self._at
        self._at = stop = min(at + limit, self._stop)
        self.count = self._stop - stop
        next_offset = columns.offsets[stop] if self.count else self.next_offset
        if stop - at < len(columns.offsets):
            columns = Records(
                columns.offsets[at:stop],
                columns.timestamps[at:stop],
                columns.keys[at:stop],
                columns.values[at:stop],
                columns.headers[at:stop],
            )
        return Span(self.cursor, columns.offsets, next_offset, self.epoch), columns


def decode(cursor: Cursor, frame: Frame) -> Records:
    try:
        return decode_records(read_frame(frame.data), max_uncompressed_bytes=1 << 32)
    except ProtocolError as error:
        topic, partition = cursor.name
        raise BrokerError(
            f"the batch at offset {frame.header.base_offset} of partition {partition} of "
            f"{topic!r} arrived damaged ({error}); start the consumer again",
            error.code.name,
        ) from None
