"""Turns frozen attrs classes into bytes and back, driven by their annotations."""

import functools
import struct
import types
import typing
from collections.abc import Callable
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, TypeAlias

import attrs

from .errors import ErrorCode, ProtocolError
from .frame import Buffer

U16: TypeAlias = Annotated[int, "u16", "H"]
U32: TypeAlias = Annotated[int, "u32", "I"]
I32: TypeAlias = Annotated[int, "i32", "i"]
I64: TypeAlias = Annotated[int, "i64", "q"]
# Decoded as a view of the message's buffer, and never copied when large.
Blob: TypeAlias = Annotated[Buffer, "bytes", ""]

MAX_ITEMS = 1 << 16
_COPY_BELOW_BYTES = 16 * 1024
_LENGTH = struct.Struct("<I")


class Output:
    """Encoded bytes: small fields gathered in `head`, and large blobs to splice in uncopied."""

    __slots__ = ("blob_bytes", "blobs", "head")

    def __init__(self, head: bytearray) -> None:
        self.head = head
        self.blobs: list[tuple[int, Buffer]] = []
        self.blob_bytes = 0

    def parts(self) -> list[Buffer]:
        if not self.blobs:
            return [self.head]
        head = memoryview(self.head)
        parts: list[Buffer] = []
        start = 0
        for at, blob in self.blobs:
            parts += head[start:at], blob
            start = at
        if start < len(head):
            parts.append(head[start:])
        return parts


class Codec(NamedTuple):
    """How one type is named in the spec, written, and read from `data[at:end]`."""

    name: str
    write: Callable[[Any, Output], None]
    read: Callable[[memoryview, int, int], tuple[Any, int]]
    fixed_format: str = ""


def malformed(reason: str) -> ProtocolError:
    return ProtocolError(ErrorCode.MALFORMED, f"malformed message: {reason}")


def field_codecs(cls: type) -> dict[str, Codec]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: _codec(hints[field.name]) for field in attrs.fields(cls)}


def _build_fields_codec(cls: type) -> Codec:
    fields = list(field_codecs(cls).items())
    # The leading fixed-width fields, which are most of them, take one call to `struct`.
    lead = next((i for i, (_, c) in enumerate(fields) if not c.fixed_format), len(fields))
    lead = lead if lead > 1 else 0  # attrgetter gives a tuple only for two names or more.
    packer = struct.Struct("<" + "".join(codec.fixed_format for _, codec in fields[:lead]))
    get_lead = attrgetter(*[name for name, _ in fields[:lead]]) if lead else None
    writers = [(name, codec.write) for name, codec in fields[lead:]]
    readers = [codec.read for _, codec in fields[lead:]]

    def write(value: Any, output: Output) -> None:
        if get_lead:
            output.head += packer.pack(*get_lead(value))
        for name, write_field in writers:
            write_field(getattr(value, name), output)

    def read(data: memoryview, at: int, end: int) -> tuple[Any, int]:
        if at + packer.size > end:
            raise malformed(f"{cls.__name__} is cut short")
        values = list(packer.unpack_from(data, at))
        at += packer.size
        for read_field in readers:
            value, at = read_field(data, at, end)
            values.append(value)
        return cls(*values), end  # Bytes left over are fields of a later version.

    return Codec(cls.__name__, write, read)


fields_codec: Callable[[type], Codec] = functools.cache(_build_fields_codec)


def _codec(hint: Any) -> Codec:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        _, name, fixed_format = arguments
        return _fixed(name, fixed_format) if fixed_format else Codec(name, _write_blob, _read_blob)
    if origin in (types.UnionType, typing.Union):
        return _optional(_codec(arguments[0]))
    if origin is tuple:
        return _array(_codec(arguments[0]))
    if hint is bool:
        return _fixed("bool", "?")
    if hint is str:
        return Codec("string", _write_string, _read_string)
    return _nested(fields_codec(hint))


def _fixed(name: str, fixed_format: str) -> Codec:
    packer = struct.Struct("<" + fixed_format)

    def write(value: int, output: Output) -> None:
        output.head += packer.pack(value)

    def read(data: memoryview, at: int, end: int) -> tuple[int, int]:
        if at + packer.size > end:
            raise malformed(f"a field of type {name} is cut short")
        return packer.unpack_from(data, at)[0], at + packer.size

    return Codec(name, write, read, fixed_format)


def _read_length(data: memoryview, at: int, end: int) -> tuple[int, int]:
    """A length or count, which cannot be more than the bytes that are left."""
    start = at + _LENGTH.size
    if start > end:
        raise malformed("a length is cut short")
    length: int = _LENGTH.unpack_from(data, at)[0]
    if length > end - start:
        raise malformed(f"a length of {length} runs past the end")
    return length, start


def _write_blob(value: Buffer, output: Output) -> None:
    output.head += _LENGTH.pack(len(value))
    if len(value) < _COPY_BELOW_BYTES:
        output.head += value
    else:
        output.blobs.append((len(output.head), value))
        output.blob_bytes += len(value)


def _read_blob(data: memoryview, at: int, end: int) -> tuple[memoryview, int]:
    length, at = _read_length(data, at, end)
    return data[at : at + length], at + length


def _write_string(value: str, output: Output) -> None:
    _write_blob(value.encode("utf-8", "backslashreplace"), output)


def _read_string(data: memoryview, at: int, end: int) -> tuple[str, int]:
    raw, at = _read_blob(data, at, end)
    try:
        return str(raw, "utf-8"), at
    except UnicodeDecodeError:
        raise malformed("a string is not UTF-8") from None


def _optional(inner: Codec) -> Codec:
    def write(value: Any, output: Output) -> None:
        output.head.append(value is not None)
        if value is not None:
            inner.write(value, output)

    def read(data: memoryview, at: int, end: int) -> tuple[Any, int]:
        if at >= end:
            raise malformed("an optional field is cut short")
        return inner.read(data, at + 1, end) if data[at] else (None, at + 1)

    return Codec(f"optional {inner.name}", write, read)


def _array(inner: Codec) -> Codec:
    def write(values: tuple[Any, ...], output: Output) -> None:
        if len(values) > MAX_ITEMS:
            raise ValueError(f"an array holds at most {MAX_ITEMS} items, not {len(values)}")
        output.head += _LENGTH.pack(len(values))
        for value in values:
            inner.write(value, output)

    def read(data: memoryview, at: int, end: int) -> tuple[tuple[Any, ...], int]:
        count, at = _read_length(data, at, end)
        if count > MAX_ITEMS:
            raise malformed(f"an array has {count} items, and the most is {MAX_ITEMS}")
        values = []
        for _ in range(count):
            value, at = inner.read(data, at, end)
            values.append(value)
        return tuple(values), at

    return Codec(f"array of {inner.name}", write, read)


def _nested(fields: Codec) -> Codec:
    def write(value: Any, output: Output) -> None:
        head = output.head
        at = len(head)
        head += b"\0\0\0\0"
        before = len(head) + output.blob_bytes
        fields.write(value, output)
        _LENGTH.pack_into(head, at, len(head) + output.blob_bytes - before)

    def read(data: memoryview, at: int, end: int) -> tuple[Any, int]:
        length, at = _read_length(data, at, end)
        return fields.read(data, at, at + length)

    return Codec(fields.name, write, read)
