"""Keeps event streams within a share of the broker's time, however many there are."""

import time
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

import trio

T = TypeVar("T")


class Pacer:
    """Lets one piece of work run at a time, and rests after each in proportion to its cost."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._turn = trio.Lock()
        self._rested_at = float("-inf")

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        async with self._turn:
            await trio.sleep_until(self._rested_at)
            self._rested_at = trio.current_time()
            return await self._charged(work())

    @types.coroutine
    def _charged(self, work: Awaitable[T]) -> Generator[Any, Any, T]:
        # Times each step apart: between steps the thread is doing the broker's other work. Trio
        # delivers cancellation by `send` too, so nothing else needs passing on.
        steps = work.__await__()
        received = None
        while True:
            began = time.thread_time()
            try:
                waiting_for = steps.send(received)
            except StopIteration as done:
                result: T = done.value
                return result
            finally:
                self._rested_at += (time.thread_time() - began) / self._share
            received = yield waiting_for
