"""Reads who a request is for and who it is from: its Host and Authorization headers."""

import base64
import ipaddress
from collections.abc import Collection
from http import HTTPStatus
from urllib.parse import urlsplit

import h11

from .connection import HttpError


def _header(request: h11.Request, name: bytes) -> bytes:
    return next((value for key, value in request.headers if key == name), b"")


def host_name(host: str) -> str:
    """The name in `NAME` or `NAME:PORT`, in the form in which names are compared."""
    try:
        parts = urlsplit(f"//{host}")
    except ValueError:
        return host
    if parts.netloc != host or "@" in host:
        return host
    return (parts.hostname or host).removesuffix(".")


def check_host(request: h11.Request, allowed: Collection[str]) -> None:
    """Refuse a name that is not ours: another site could point its own name at this address."""
    name = host_name(_header(request, b"host").decode("latin-1"))
    # No browser leaves the header out, but load balancers' HTTP/1.0 checks do.
    if name in allowed or name in ("localhost", ""):
        return
    try:
        ipaddress.ip_address(name)
    except ValueError:
        raise HttpError(
            HTTPStatus.FORBIDDEN,
            f"the dashboard does not answer to the name {name[:100]!r}; "
            "if that is this broker's name, add it to the dashboard_hosts setting",
        ) from None


def credentials(request: h11.Request) -> tuple[str, str] | tuple[None, None]:
    """The user and password of Basic authentication. Anything else counts as none."""
    scheme, _, token = _header(request, b"authorization").partition(b" ")
    try:
        user, colon, password = base64.b64decode(token).decode().partition(":")
    except ValueError:
        return None, None
    return (user, password) if colon and scheme.lower() == b"basic" else (None, None)
