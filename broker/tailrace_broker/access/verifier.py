"""Checks passwords so that guessing is slow and holds up nobody else."""

import hmac
import os
import weakref
from collections import OrderedDict

import trio

from .passwords import PasswordHash

_REMEMBERED_VERDICTS = 4096


class Verifier:
    """Hashes on one worker thread, which hosts take turns at, and remembers recent verdicts.

    An unknown user is treated like a known one with a wrong password, at every step.
    """

    def __init__(self) -> None:
        self._key = os.urandom(32)
        self._decoy = PasswordHash.decoy()
        self._thread = trio.CapacityLimiter(1)
        # A lock lives as long as somebody holds it or waits for it.
        self._turns = weakref.WeakValueDictionary[tuple[str, ...], trio.Lock]()
        # Apart, so that a flood of guesses cannot push out the good logins.
        self._accepted = OrderedDict[bytes, None]()
        self._rejected = OrderedDict[bytes, None]()

    async def verify(
        self, host: str, user: str, password: bytes, stored: PasswordHash | None
    ) -> bool:
        stored = stored or self._decoy
        attempt = hmac.digest(self._key, repr((user, password, stored.digest)).encode(), "sha256")
        # Memory is consulted in turn too. Otherwise any answer that did not come at once would
        # mean "wrong", and guesses could be tried without waiting for the hash.
        async with self._turn(host, user):
            for verdicts in self._accepted, self._rejected:
                if attempt in verdicts:
                    verdicts.move_to_end(attempt)
                    return verdicts is self._accepted
            async with self._turn(host):
                matches = await trio.to_thread.run_sync(
                    stored.matches, password, limiter=self._thread
                )
            verdicts = self._accepted if matches else self._rejected
            verdicts[attempt] = None
            if len(verdicts) > _REMEMBERED_VERDICTS:
                verdicts.popitem(last=False)
            return matches

    def _turn(self, *key: str) -> trio.Lock:
        return self._turns.setdefault(key, trio.Lock())
