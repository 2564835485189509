"""Frames and their bodies: round trips, damage, and bodies that lie about their size."""

import tracemalloc
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_protocol import (
    Decoder,
    ErrorCode,
    ProtocolError,
    decode_records,
    encode_frame,
    encode_message,
    messages,
    read_frames,
)
from tailrace_protocol.frame import FLAG_ZLIB, HEADER_BYTES, stamp, write_header
from tailrace_protocol.records import check_body, reencode_frame
from tests.support.mutations import mutations

LIMIT = 1 << 20
SMALL = st.none() | st.binary(max_size=6)
CONTENT = SMALL | st.sampled_from([b"v" * 256, b"w" * 65_536])
HEADERS = st.lists(st.tuples(st.text(max_size=3), SMALL), max_size=3)
TIMESTAMP = st.integers(0, 300) | st.integers(-(2**63), 2**63 - 1)
ROWS = st.lists(st.tuples(TIMESTAMP, CONTENT, CONTENT, HEADERS.map(tuple)), min_size=1, max_size=5)
# Short enough that most mutations land in the widths and columns.
FEW_ROWS = st.lists(st.tuples(TIMESTAMP, SMALL, SMALL, HEADERS), min_size=1, max_size=2)


def encode(rows, **options):
    timestamps, keys, values, headers = zip(*rows, strict=True)
    return encode_frame(values, timestamps=timestamps, keys=keys, headers=headers, **options)


def rows_of(records):
    return list(zip(records.timestamps, records.keys, records.values, records.headers, strict=True))


def sealed(header, body, **changes):
    """A frame around any body, with lengths and CRCs that are right."""
    data = bytearray(HEADER_BYTES) + body
    fields = {"body_bytes": len(body), "uncompressed_bytes": len(body), **changes}
    write_header(data, header._replace(body_crc=zlib.crc32(body), **fields))
    return data


def attempt(function, frame):
    try:
        return function(frame, max_uncompressed_bytes=LIMIT)
    except ProtocolError as error:
        return error.code


def decode_or_refuse(data):
    """What the broker's check lets in, a consumer must be able to decode."""
    try:
        frames = list(read_frames(data))
    except ProtocolError:
        return
    for frame in frames:
        checked, records = attempt(check_body, frame), attempt(decode_records, frame)
        if isinstance(checked, ErrorCode):
            assert records is checked
            continue
        header = frame.header
        assert len(rows_of(records)) == len(records) == header.record_count
        assert list(records.offsets) == sorted(set(records.offsets))
        assert all(header.base_offset <= offset < header.next_offset for offset in records.offsets)
        assert not (checked and None in records.keys)


@given(st.lists(st.tuples(ROWS, st.booleans()), min_size=1, max_size=3), st.integers(1, 300))
def test_frames_round_trip_however_the_bytes_are_split(batches, piece_count):
    data = b"".join(encode(rows, compressed=compressed).data for rows, compressed in batches)
    reply = messages.Fetched((messages.FetchResult(1, 0, 0, 0, 0, data),))
    stream, decoder = b"".join(encode_message(1, reply)), Decoder(len(data) + 100)
    step = len(stream) // piece_count + 1
    (got,) = [e for at in range(0, len(stream), step) for e in decoder.feed(stream[at : at + step])]
    frames = read_frames(got.message.results[0].frames)
    assert [rows_of(decode_records(frame)) for frame in frames] == [rows for rows, _ in batches]


@given(ROWS, st.integers(0, 2**62), st.lists(st.booleans(), min_size=5, max_size=5), st.booleans())
def test_any_part_of_a_stamped_frame_keeps_its_offsets(rows, base_offset, keep, compressed):
    data = encode(rows).data
    stamp(data, base_offset, 1, 2, 3, 4)
    (frame,) = read_frames(data)
    kept = decode_records(frame).select(keep)
    (rewritten,) = read_frames(reencode_frame(frame.header, kept, compressed=compressed).data)
    records = decode_records(rewritten)
    assert rewritten.header.next_offset == base_offset + len(rows)
    assert list(zip(records.offsets, rows_of(records), strict=True)) == [
        (base_offset + index, row) for index, row in enumerate(rows) if keep[index]
    ]


def test_every_flipped_bit_and_every_cut_is_noticed():
    data = bytes(encode([(5, b"k", b"value", (("h", b"1"),)), (6, None, b"", ())]).data)
    number = int.from_bytes(data)
    flipped = [(number ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    for damaged in [*flipped, *(data[:end] for end in range(1, len(data)))]:
        with pytest.raises(ProtocolError) as caught:
            list(read_frames(damaged))
        assert caught.value.code == ErrorCode.CORRUPT_FRAME


@settings(max_examples=300)
@given(st.lists(st.sampled_from([0, 0, 0, 1, 2, 4, 8]), min_size=10, max_size=10), st.binary())
def test_arbitrary_bytes_raise_only_a_protocol_error(widths, noise):
    header = encode_frame([b"a", b"b"], timestamps=0).header
    decode_or_refuse(noise)
    decode_or_refuse(sealed(header, noise))
    decode_or_refuse(sealed(header, noise, flags=FLAG_ZLIB))
    decode_or_refuse(sealed(header, bytes(widths) + noise))


@settings(max_examples=300)
@given(FEW_ROWS, mutations)
def test_a_mutated_body_with_right_crcs_raises_only_a_protocol_error(rows, mutate):
    frame = encode(rows)
    header, body = frame.header, bytes(frame.body)
    changed = mutate(body)
    decode_or_refuse(sealed(header, changed))
    for packed, size in (
        (zlib.compress(changed), len(changed)),
        (mutate(zlib.compress(body)), len(body)),
    ):
        decode_or_refuse(sealed(header, packed, flags=FLAG_ZLIB, uncompressed_bytes=size))


@settings(max_examples=200)
@given(FEW_ROWS, st.booleans(), st.integers(8, 63), st.integers(0, 255))
def test_a_mutated_header_with_a_right_crc_raises_only_a_protocol_error(rows, packed, at, byte):
    data = bytearray(encode(rows, compressed=packed).data)
    data[at] = byte
    stamp(data, 0, 0, 0, 0, 0)
    decode_or_refuse(data)


@pytest.mark.parametrize("open_body", [check_body, decode_records])
@pytest.mark.parametrize(
    ("stated", "code"),
    [
        (0, ErrorCode.CORRUPT_FRAME),
        (1000, ErrorCode.CORRUPT_FRAME),
        (16 << 20, ErrorCode.TOO_LARGE),
    ],
)
def test_a_zlib_bomb_is_not_inflated(open_body, stated, code):
    header = encode_frame([b"a"], timestamps=0).header
    bomb = zlib.compress(bytes(16 << 20), 1)
    (frame,) = read_frames(sealed(header, bomb, flags=FLAG_ZLIB, uncompressed_bytes=stated))
    tracemalloc.start()
    try:
        outcome = attempt(open_body, frame)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert outcome is code
    assert peak < LIMIT


def test_columns_of_unequal_length_are_the_senders_error():
    with pytest.raises(ValueError, match="1 entries for 2 records"):
        encode_frame([b"a", b"b"], timestamps=0, keys=[b"k"])
    with pytest.raises(ValueError, match="at least one record"):
        encode_frame([], timestamps=0)
