"""Reused buffers under a memory budget. When it is spent, the smallest request is served first."""

import mmap
from bisect import insort
from collections.abc import Callable
from operator import attrgetter

import trio

_LEAST_BYTES = 32 * 1024
_MOST_IDLE_BYTES = 32 << 20
# While memory is short, a peer that has held some this long with its socket is cut off.
_STALL_SECONDS = 1.0


class Lease:
    """Memory counted against a budget until `release`, after which `view` must not be used."""

    __slots__ = ("_buffer", "_pool", "size", "view")

    def __init__(
        self, pool: "BufferPool | None", size: int, view: memoryview, buffer: memoryview | None
    ) -> None:
        self._pool = pool
        self._buffer = buffer
        self.size = size
        self.view = view

    @classmethod
    def free(cls, view: memoryview) -> "Lease":
        """Of memory too small to count."""
        return cls(None, 0, view, None)

    def release(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.give_back(self.size, self._buffer)

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class _Waiter:
    __slots__ = ("granted", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.granted = trio.Event()


class BufferPool:
    """No lease takes more than half of what is free, so large ones never shut out small ones."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.idle_bytes = 0
        # For each peer on whose socket some memory waits: since when, and how to cut it off.
        self.stalls: dict[object, tuple[float, Callable[[str], None]]] = {}
        self._idle: dict[int, list[memoryview]] = {}
        self._waiters: list[_Waiter] = []  # Smallest first.

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def lease(self, size: int) -> Lease:
        """A buffer of `size` bytes, with whatever it last held. Checkpoints only if it waits."""
        rounded = _round_up(size)
        await self._reserve(rounded)
        if idle := self._idle.get(rounded):
            buffer = idle.pop()
            self.idle_bytes -= rounded
        else:
            self._trim_idle()
            try:
                # A mapping takes memory only as it is filled, and gives it all back when dropped.
                buffer = memoryview(mmap.mmap(-1, rounded, flags=mmap.MAP_PRIVATE))
            except OSError:
                self.give_back(rounded, None)
                raise
        return Lease(self, rounded, buffer[:size], buffer)

    async def lease_up_to(self, size: int) -> Lease:
        """For a caller that can make do with less, and is given less as memory runs short."""
        share = max((self.limit_bytes - self.used_bytes) // 8, _LEAST_BYTES)
        if size > share:
            self._cut_off_stalled()
        return await self.lease(min(size, share))

    async def admit(self, view: memoryview) -> Lease:
        """Wait until the budget has room for memory that the caller has already."""
        await self._reserve(len(view))
        return Lease(self, len(view), view, None)

    def charge(self, size: int) -> Lease:
        """Count memory that cannot wait, even past the budget. Others then wait for it."""
        self.used_bytes += size
        if self.used_bytes > self.limit_bytes:
            self._cut_off_stalled()
        return Lease(self, size, memoryview(b""), None)

    def give_back(self, size: int, buffer: memoryview | None) -> None:
        self.used_bytes -= size
        if buffer is not None and self.idle_bytes + size <= _MOST_IDLE_BYTES:
            self._idle.setdefault(size, []).append(buffer)
            self.idle_bytes += size
        while self._waiters and self._fits(self._waiters[0].size):
            waiter = self._waiters.pop(0)
            self.used_bytes += waiter.size
            waiter.granted.set()

    def _fits(self, size: int) -> bool:
        # One lease alone may be any size, or a small budget would refuse a large batch for ever.
        return 2 * size <= self.limit_bytes - self.used_bytes or not self.used_bytes

    async def _reserve(self, size: int) -> None:
        if self._fits(size):
            self.used_bytes += size
            return
        waiter = _Waiter(size)
        insort(self._waiters, waiter, key=attrgetter("size"))
        try:
            while not waiter.granted.is_set():
                self._cut_off_stalled()
                with trio.move_on_after(_STALL_SECONDS / 2):
                    await waiter.granted.wait()
        except BaseException:
            if waiter.granted.is_set():
                self.give_back(size, None)
            else:
                self._waiters.remove(waiter)
            raise

    def _cut_off_stalled(self) -> None:
        latest = trio.current_time() - _STALL_SECONDS
        while self.stalls:
            holder, (since, cut_off) = next(iter(self.stalls.items()))
            if since > latest:
                return
            del self.stalls[holder]
            cut_off("it was slow to send or to read while max_buffered_bytes was used up")

    def _trim_idle(self) -> None:
        if self.used_bytes + self.idle_bytes > self.limit_bytes:
            self._idle.clear()
            self.idle_bytes = 0


def _round_up(size: int) -> int:
    """To a power of two or one and a half times one, so that buffers are often reused."""
    if size <= _LEAST_BYTES:
        return _LEAST_BYTES
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power
