"""Serializers turn keys and values into bytes and back."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import attrs

T = TypeVar("T")

if TYPE_CHECKING:
    import typing_extensions

    # The defaults make a producer or consumer without serializers one of bytes.
    K = typing_extensions.TypeVar("K", default=bytes)
    V = typing_extensions.TypeVar("V", default=bytes)
else:
    K, V = TypeVar("K"), TypeVar("V")


@attrs.frozen
class Serializer(Generic[T]):
    """A pair of functions. Neither is given `None`, which is stored as a null."""

    encode: Callable[[T], bytes]
    decode: Callable[[bytes], T]


def as_bytes(data: object, what: str) -> bytes:
    """`data` itself, or a copy that its owner cannot change."""
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise TypeError(f"{what} must be bytes, not {type(data).__name__}")


def _encode_bytes(data: bytes) -> bytes:
    try:
        return as_bytes(data, "a key or value")
    except TypeError as error:
        raise TypeError(
            f"{error}; give the producer a serializer, such as values=tailrace.TEXT or "
            "keys=tailrace.JSON"
        ) from None


def _encode_text(text: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"tailrace.TEXT takes str, not {type(text).__name__}")
    return text.encode()


_dump_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def _encode_json(value: object) -> bytes:
    # A lone surrogate has no UTF-8 form, and its backslash form is a valid JSON escape.
    return _dump_json(value).encode("utf-8", "backslashreplace")


BYTES: Serializer[bytes] = Serializer(_encode_bytes, bytes)
TEXT: Serializer[str] = Serializer(_encode_text, bytes.decode)
JSON: Serializer[Any] = Serializer(_encode_json, json.loads)

# The default of a `Serializer[K]` argument, which `Serializer[bytes]` is not for every K.
DEFAULT: Serializer[Any] = BYTES


def encoded(serializer: Serializer[T], item: T) -> bytes:
    data = serializer.encode(item)
    return data if type(data) is bytes else as_bytes(data, "what a serializer's encode returns")
