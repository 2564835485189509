"""The one place where a right is checked."""

from tailrace_protocol.errors import ErrorCode, Refusal

from .grants import EVERYTHING, Grants, Kind, Right

_SHOWN_NAME_LENGTH = 300


class Principal:
    """Whom a connection acts for. Its grants follow the users file for as long as it lives."""

    __slots__ = ("_grants", "_lapse", "name")

    def __init__(self, name: str, grants: Grants) -> None:
        self.name = name
        self._grants = grants
        self._lapse: str | None = None

    def __repr__(self) -> str:
        return f"<Principal {self.name!r}>"

    @property
    def is_current(self) -> bool:
        """False for good once the login behind it would no longer succeed."""
        return self._lapse is None

    def may(self, right: Right, kind: Kind, name: str) -> bool:
        return self._grants.allow(right, kind, name)

    def may_see(self, kind: Kind, name: str) -> bool:
        """Whether it has any right on `name`, which is what listings go by."""
        return self._grants.allow(None, kind, name)

    def require(self, right: Right, kind: Kind, name: str) -> None:
        if not self._grants.allow(right, kind, name):
            raise self._refusal(f"{right} grant", kind, name)

    def require_any(self, kind: Kind, name: str) -> None:
        if not self._grants.allow(None, kind, name):
            raise self._refusal("grant", kind, name)

    def require_current(self) -> None:
        """The check for a request that needs a login and no grant."""
        if self._lapse is not None:
            raise Refusal(ErrorCode.NOT_AUTHORIZED, self._lapse)

    def regrant(self, grants: Grants) -> None:
        self._grants = grants

    def lapse(self, reason: str) -> None:
        """Take every right away."""
        self._grants = Grants()
        self._lapse = reason

    def _refusal(self, missing: str, kind: Kind, name: str) -> Refusal:
        return Refusal(
            ErrorCode.NOT_AUTHORIZED,
            self._lapse
            or f"user {self.name!r} has no {missing} on {kind} {name[:_SHOWN_NAME_LENGTH]!r}; "
            "the broker's operator can give one with `tailrace user grant`",
        )


SYSTEM = Principal("system", EVERYTHING)
