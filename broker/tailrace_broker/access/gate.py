"""Turns credentials into principals, and keeps those in step with the users file."""

import contextlib
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, Protocol

import trio

from tailrace_protocol.errors import ErrorCode, Refusal

from .grants import EVERYTHING
from .passwords import encode_password
from .principal import Principal
from .users import MAX_USER_NAME_LENGTH, User, UsersError, parse_users, read_content
from .verifier import Verifier

logger = logging.getLogger("tailrace.access")

WATCH_SECONDS = 0.25
_FAILURE_LOG_SECONDS = 1.0


class AccessSettings(Protocol):
    @property
    def users_path(self) -> Path: ...
    @property
    def is_exposed(self) -> bool: ...
    @property
    def allow_anonymous(self) -> bool: ...
    @property
    def tls_cert(self) -> object: ...


class Access:
    """The broker's users. Raises `UsersError` if it would not be safe to start."""

    def __init__(self, settings: AccessSettings) -> None:
        self._settings = settings
        self._path = settings.users_path
        self._may_be_open = settings.allow_anonymous or not settings.is_exposed
        self._verifier = Verifier()
        self._callbacks: list[Callable[[], None]] = []
        self._users: dict[str, User] = {}
        self._principals: dict[str, Principal] = {}
        self._anonymous: Principal | None = None
        self._next_failure_log = -math.inf
        self._unlogged_failures = 0
        #: Why the users in force are not those of the file, if they are not.
        self.problem: str | None = None

        self._content = read_content(self._path)
        users = parse_users(self._path, self._content)
        if not users and not self._may_be_open:
            raise UsersError(
                "refusing to listen beyond loopback without users; add one with "
                f"`tailrace user add NAME --data-dir {self._path.parent}`, "
                "or pass --allow-anonymous"
            )
        self._apply(users)

    @property
    def required(self) -> bool:
        """Whether a client must log in."""
        return self._anonymous is None

    def on_change(self, callback: Callable[[], None]) -> None:
        """Call `callback` whenever changed users or grants have taken effect."""
        self._callbacks.append(callback)

    async def authenticate(self, user: str | None, password: str | None, address: str) -> Principal:
        """Log in the client at `address` (HOST:PORT), or refuse with `AUTHENTICATION_FAILED`.

        A broker without users ignores credentials. The caller sets the deadline.
        """
        self.refresh()
        if self._anonymous is not None:
            return self._anonymous
        if not user:
            raise Refusal(
                ErrorCode.AUTHENTICATION_FAILED, "this broker needs a user and a password"
            )
        try:
            secret = encode_password(password or "")
        except ValueError:
            self._refuse(user, address)
        user = user[: MAX_USER_NAME_LENGTH + 1]
        # Taken before the wait: a user who is removed or changed meanwhile has lapsed after it.
        principal = self._principals.get(user)
        stored = self._users[user].password if principal else None
        matches = await self._verifier.verify(address.rpartition(":")[0], user, secret, stored)
        if not (matches and principal and principal.is_current):
            self._refuse(user, address)
        return principal

    async def run(self) -> None:
        """Watch the file until cancelled."""
        while True:
            await trio.sleep(WATCH_SECONDS)
            self.refresh()

    def refresh(self) -> None:
        """Apply the file if it has changed. If it is unusable, the users in force stay."""
        try:
            content = read_content(self._path)
            if content != self._content:
                if content is None and self._users and self._settings.is_exposed:
                    raise UsersError(f"{self._path} is missing; restore it, or add the users again")
                self._apply(parse_users(self._path, content))
                self._content = content
                logger.info("read %d users from %s", len(self._users), self._path)
            self.problem = None
        except UsersError as error:
            problem = f"{error}. The users last read stay in force"
            if problem != self.problem:
                logger.error("%s", problem)
            self.problem = problem

    def _apply(self, users: dict[str, User]) -> None:
        for name, old in self._users.items():
            if name not in users:
                self._principals.pop(name).lapse(f"user {name!r} has been removed")
            elif users[name].password != old.password:
                self._principals.pop(name).lapse(
                    f"the password of user {name!r} has changed; connect again with the new one"
                )
        for name, user in users.items():
            self._principals.setdefault(name, Principal(name, user.grants)).regrant(user.grants)
        self._users = users

        if users and self._anonymous is not None:
            self._anonymous.lapse("this broker now has users; connect again with a password")
            self._anonymous = None
        elif not users and self._may_be_open and self._anonymous is None:
            self._anonymous = Principal("anonymous", EVERYTHING)
        self._warn()
        for callback in self._callbacks:
            callback()

    def _warn(self) -> None:
        if not self._users:
            if not self._may_be_open:
                logger.warning("no users are left, so nobody can connect until one is added")
            elif self._settings.is_exposed:
                logger.warning("there are no users: whoever reaches this broker may do anything")
            return
        if self._settings.is_exposed and not self._settings.tls_cert:
            logger.warning("passwords cross the network in the clear; set --tls-cert and --tls-key")
        with contextlib.suppress(OSError):
            if self._path.stat().st_mode & 0o077:
                logger.warning("other accounts can open %s; run `chmod 600` on it", self._path)

    def _refuse(self, user: str, address: str) -> NoReturn:
        if trio.current_time() < self._next_failure_log:
            self._unlogged_failures += 1
        else:
            # A name that is not a user's may be a password typed into the wrong field.
            who = f"user {user!r}" if user in self._users else "an unknown user"
            more = f" (and {self._unlogged_failures} since the last report)"
            logger.warning(
                "failed login from %s as %s%s", address, who, more * bool(self._unlogged_failures)
            )
            self._next_failure_log = trio.current_time() + _FAILURE_LOG_SECONDS
            self._unlogged_failures = 0
        raise Refusal(ErrorCode.AUTHENTICATION_FAILED, "the user or the password is wrong")
