"""Bounded pools of threads for work that blocks on the disk."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import trio

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Workers:
    def __init__(self, total: int) -> None:
        self.total = total
        self._limiter = trio.CapacityLimiter(total)

    @property
    def busy(self) -> int:
        return self._limiter.borrowed_tokens

    @property
    def waiting(self) -> int:
        return self._limiter.statistics().tasks_waiting

    async def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Once begun, the call is seen through: it returns or raises even if cancelled."""
        return await trio.to_thread.run_sync(
            function, *arguments, limiter=self._limiter, thread_name="tailrace disk"
        )
