"""Sends on a fixed schedule, and times each record from when it was due, so that stalls count."""

import ctypes
import os
import struct
import sys
import time
from collections.abc import Sequence
from typing import Self

from .load import Load, Reading, Record

_libc = ctypes.CDLL(None, use_errno=True)
_ABSOLUTE = 1
_NANOSECONDS = 10**9
_PRIMER_RECORDS = 200


class Schedule:
    """Hands out `count` records, `rate` a second from `start`. Readable when some are due.

    It is a kernel timer because event loops round their own timeouts to a millisecond, which
    would charge asynchronous clients for a lateness that blocking ones do not have.
    """

    def __init__(self, load: Load, count: int, rate: int = 1000) -> None:
        self.due_at: dict[bytes, float] = {}  # By value, on the monotonic clock.
        self.left = count
        self._load = load
        self._step_ns = _NANOSECONDS // rate
        self._next_ns = 0
        self._timer: int = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self._timer < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")

    def fileno(self) -> int:
        return self._timer

    def start(self) -> None:
        self._next_ns = time.monotonic_ns() + self._step_ns
        self._arm(self._next_ns, self._step_ns)

    def _arm(self, first_ns: int, step_ns: int) -> None:
        times = struct.pack("4l", *divmod(step_ns, _NANOSECONDS), *divmod(first_ns, _NANOSECONDS))
        if _libc.timerfd_settime(self._timer, _ABSOLUTE, times, None):
            raise OSError(ctypes.get_errno(), "timerfd_settime failed")

    def due(self) -> list[Record]:
        """Every record whose time has come. Blocks until there is one."""
        records = self._load.take(min(self._ticks(), self.left)).records()
        self.left -= len(records)
        for _, value in records:
            self.due_at[value] = self._next_ns / _NANOSECONDS
            self._next_ns += self._step_ns
        return records

    def _ticks(self) -> int:
        return int.from_bytes(os.read(self._timer, 8), sys.byteorder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._timer)


class Relay(Schedule):
    """A schedule that is also the reader at the far end, and notes each record's latency.

    It begins with an untimed burst, and starts once the consumer has read the topic up to there.
    """

    def __init__(self, load: Load, count: int, rate: int = 1000) -> None:
        super().__init__(load, count, rate)
        self.latencies: list[float] = []  # In seconds.
        self._primed = load.taken + _PRIMER_RECORDS
        self._reading = Reading(self._primed + count)
        self._arm(1, 0)

    def due(self) -> list[Record]:
        if self._load.taken >= self._primed:
            return super().due()
        self._ticks()
        return self._load.take(_PRIMER_RECORDS).records()

    def take(self, values: Sequence[bytes], keys: Sequence[bytes] = ()) -> bool:
        now = time.monotonic()
        done = self._reading.take(values)
        if self._reading.seen > self._primed:
            self.latencies += [now - self.due_at.pop(value) for value in values]
        elif values and self._reading.seen == self._primed:
            self.start()
        return done
