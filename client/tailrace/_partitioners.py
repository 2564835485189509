"""Partitioners choose the partition of a record that has a key."""

import struct
from collections.abc import Callable
from typing import Literal, TypeAlias
from zlib import crc32

Partitioner: TypeAlias = Literal["crc32", "murmur2"] | Callable[[bytes, int], int]

_MASK = 0xFFFFFFFF
_MIX = 0x5BD1E995
_SEED = 0x9747B28C


def murmur2(key: bytes) -> int:
    """MurmurHash2 with Kafka's seed, and its sign bit cleared as Kafka's Java client does."""
    words, tail = divmod(len(key), 4)
    state = _SEED ^ len(key)
    for word in struct.unpack_from(f"<{words}I", key):
        word = word * _MIX & _MASK
        state = (state * _MIX ^ (word ^ word >> 24) * _MIX) & _MASK
    if tail:
        state = (state ^ int.from_bytes(key[-tail:], "little")) * _MIX & _MASK
    state = (state ^ state >> 13) * _MIX & _MASK
    return (state ^ state >> 15) & 0x7FFFFFFF


def key_hash(partitioner: Partitioner, partitions: int) -> Callable[[bytes], int]:
    """A function of the key whose result, modulo `partitions`, is the partition."""
    if isinstance(partitioner, str):
        return crc32 if partitioner == "crc32" else murmur2

    def checked(key: bytes) -> int:
        partition = partitioner(key, partitions)
        if not isinstance(partition, int) or not 0 <= partition < partitions:
            raise ValueError(
                f"the partitioner returned {partition!r}; it must return 0 to {partitions - 1}"
            )
        return partition

    return checked
