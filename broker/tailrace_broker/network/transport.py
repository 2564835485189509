"""Moves bytes over a socket, plain or through TLS. Both raise OSError when it breaks."""

import socket
from collections.abc import Sequence
from typing import Protocol

import trio

from tailrace_protocol.frame import Buffer

_MOST_BUFFERS_A_SEND = 1024  # IOV_MAX on Linux and macOS.
_TLS_SEND_BYTES = 256 * 1024
# A read gives one record at most, but allocates all that it is asked for.
_TLS_RECORD_BYTES = 16 * 1024


class Transport(Protocol):
    async def receive_into(self, view: memoryview, *, is_expected: bool) -> int:
        """0 at the end. It checkpoints unless bytes were expected and are there already."""

    def send_now(self, buffers: Sequence[Buffer]) -> int:
        """As many bytes as go without waiting. Not while a `send_some` is in progress."""

    async def send_some(self, buffers: Sequence[Buffer]) -> int: ...


class PlainTransport:
    """On a plain socket: each call on one of Trio's would take a trip through the scheduler."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    async def receive_into(self, view: memoryview, *, is_expected: bool) -> int:
        if not is_expected:
            await trio.lowlevel.wait_readable(self._socket)
        while True:
            try:
                return self._socket.recv_into(view)
            except BlockingIOError:
                await trio.lowlevel.wait_readable(self._socket)

    def send_now(self, buffers: Sequence[Buffer]) -> int:
        try:
            return self._socket.sendmsg(buffers[:_MOST_BUFFERS_A_SEND])
        except BlockingIOError:
            return 0

    async def send_some(self, buffers: Sequence[Buffer]) -> int:
        await trio.lowlevel.wait_writable(self._socket)
        return self.send_now(buffers)


class TlsTransport:
    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream

    async def receive_into(self, view: memoryview, *, is_expected: bool) -> int:
        try:
            data = await self._stream.receive_some(min(len(view), _TLS_RECORD_BYTES))
        except trio.BrokenResourceError as error:
            raise ConnectionError(str(error.__cause__ or error)) from None
        view[: len(data)] = data
        return len(data)

    def send_now(self, buffers: Sequence[Buffer]) -> int:
        return 0

    async def send_some(self, buffers: Sequence[Buffer]) -> int:
        """A piece at a time, as each is copied to be encrypted."""
        piece = bytearray()
        for buffer in buffers:
            piece += memoryview(buffer)[: _TLS_SEND_BYTES - len(piece)]
            if len(piece) == _TLS_SEND_BYTES:
                break
        try:
            await self._stream.send_all(piece)
        except trio.BrokenResourceError as error:
            raise ConnectionError(str(error.__cause__ or error)) from None
        return len(piece)
