"""Lets Ctrl-C and SIGTERM end a command's reading or writing, so that it can still finish up."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import attrs
import trio

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 2


@attrs.define
class Interruption:
    """`exit_code` is what a shell reports for the signal that arrived, or 0 if none did."""

    exit_code: int = 0


@contextmanager
def until_signal(stop: Callable[[], None]) -> Iterator[Interruption]:
    """The first signal calls `stop`, and cancels the block if that does not end it soon.

    A second signal has its usual effect.
    """
    interruption = Interruption()
    token = trio.lowlevel.current_trio_token()
    scope = trio.CancelScope()

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def interrupt(number: int, _: object) -> None:
        restore()
        interruption.exit_code = 128 + number
        token.run_sync_soon(wind_down)

    def wind_down() -> None:
        stop()
        scope.deadline = trio.current_time() + _GRACE_SECONDS

    previous = {number: signal.getsignal(number) for number in _SIGNALS}
    for number in _SIGNALS:
        signal.signal(number, interrupt)
    try:
        with scope:
            yield interruption
    finally:
        restore()
