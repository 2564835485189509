"""One connection to a broker: its handshake, and pipelined requests whose replies may overtake."""

import itertools
import ssl
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import trio

from tailrace_protocol.envelope import CONNECTION_ID, Decoder, Envelope, encode_message
from tailrace_protocol.errors import ErrorCode, ProtocolError
from tailrace_protocol.frame import Buffer
from tailrace_protocol.messages import Failure, Hello, Message, Request, Welcome

from ._errors import ConnectionFailed, TailraceError, broker_error
from ._options import Address, ClientOptions
from ._style import TRIO, Waiters
from ._tasks import Tasks

ReplyT = TypeVar("ReplyT", bound=Message)

_WELCOME_BYTES = 64 * 1024
_REPLY_BYTES = 1 << 31
_WRITE_BYTES = 1 << 20
_TLS_READ_BYTES = 256 * 1024
_STREAM_ERRORS = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)


class _Pending(NamedTuple):
    on_reply: Callable[[Any], None]
    due: float


class Connection:
    """Once `failure` is set the connection is over, and every request has been answered."""

    welcome: Welcome

    def __init__(
        self, stream: trio.abc.Stream, address: Address, timeout: float, nursery: trio.Nursery
    ) -> None:
        self.address = address
        self.failure: ConnectionFailed | None = None
        self._stream = stream
        self._timeout = timeout
        self._decoder = Decoder(_WELCOME_BYTES)
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._outbox: deque[Buffer] = deque()
        self._writer = Waiters()
        self._moved_bytes = 0
        self._tasks = Tasks(nursery, self._broke)

    def submit(
        self,
        request: Request[ReplyT],
        on_reply: Callable[[ReplyT | TailraceError], None],
        wait: float = 0,
    ) -> None:
        """Send a request that the broker may hold for `wait` seconds, and answer it once."""
        if self.failure:
            on_reply(self.failure)
            return
        correlation_id = next(self._ids) % 0xFFFFFFFF + 1
        self._outbox += encode_message(correlation_id, request)
        self._pending[correlation_id] = _Pending(on_reply, trio.current_time() + wait)
        self._writer.wake()

    async def request(self, request: Request[ReplyT], wait: float = 0) -> ReplyT:
        replies: list[ReplyT | TailraceError] = []
        arrived = trio.Event()

        def on_reply(reply: ReplyT | TailraceError) -> None:
            replies.append(reply)
            arrived.set()

        self.submit(request, on_reply, wait)
        await arrived.wait()
        if isinstance(replies[0], TailraceError):
            raise replies[0]
        return replies[0]

    def close(self, reason: str = "the client closed it") -> None:
        if self.failure:
            return
        self.failure = ConnectionFailed(f"lost the connection to {self.address}: {reason}")
        self._tasks.cancel()
        self._outbox.clear()
        pending, self._pending = self._pending, {}
        for request in pending.values():
            request.on_reply(self.failure)

    async def shake_hands(self, options: ClientOptions) -> None:
        hello = Hello(client_name=options.name, user=options.user, password=options.password)
        await self._stream.send_all(b"".join(encode_message(1, hello)))
        while not (envelopes := await self._receive()):
            pass
        reply = envelopes[0].message
        if isinstance(reply, Failure):
            raise _refused(self.address, reply)
        if not isinstance(reply, Welcome):
            raise ProtocolError(ErrorCode.MALFORMED, "the reply is not a welcome")
        self.welcome = reply
        self._decoder.max_message_bytes = _REPLY_BYTES
        for task in self._read, self._write, self._watch:
            self._tasks.spawn(task)

    async def _receive(self) -> list[Envelope]:
        if isinstance(self._stream, trio.SocketStream):
            count = await self._stream.socket.recv_into(self._decoder.space())
            envelopes = self._decoder.filled(count)
        else:
            data = await self._stream.receive_some(_TLS_READ_BYTES)
            count, envelopes = len(data), self._decoder.feed(data)
        if not count:
            raise ConnectionResetError(0, "the broker closed it")
        self._moved_bytes += count
        return envelopes

    async def _read(self) -> None:
        try:
            while True:
                self._answer(await self._receive())
        finally:
            await trio.aclose_forcefully(self._stream)

    def _answer(self, envelopes: list[Envelope]) -> None:
        for correlation_id, type_id, message in envelopes:
            if correlation_id == CONNECTION_ID and isinstance(message, Failure):
                self.close(message.message)
            elif message is None:
                self.close(f"the broker sent a message of unknown type {type_id}")
            elif request := self._pending.pop(correlation_id, None):
                request.on_reply(broker_error(message) if type(message) is Failure else message)

    async def _write(self) -> None:
        while True:
            await TRIO.wait(self._writer, self._outbox.__len__)
            data = self._next_write()
            await self._stream.send_all(data)
            self._moved_bytes += len(data)

    def _next_write(self) -> Buffer:
        """Small buffers joined, as a copy is cheaper than a write, or a slice of a large one."""
        outbox = self._outbox
        parts = [outbox.popleft()]
        size = len(parts[0])
        if size > 2 * _WRITE_BYTES:
            view = memoryview(parts[0])
            outbox.appendleft(view[_WRITE_BYTES:])
            return view[:_WRITE_BYTES]
        while outbox and size + len(outbox[0]) <= _WRITE_BYTES // 2:
            parts.append(outbox.popleft())
            size += len(parts[-1])
        return b"".join(parts) if len(parts) > 1 else parts[0]

    async def _watch(self) -> None:
        """Give up on a broker that owes a reply and moves no bytes.

        Silence is counted in wakings, not read off the clock, so that a pause of this process is
        not blamed on the broker.
        """
        silent = 0
        while silent < 4:
            moved, now = self._moved_bytes, trio.current_time()
            owed = any(request.due <= now for request in self._pending.values())
            await trio.sleep(self._timeout / 4)
            silent = silent + 1 if owed and moved == self._moved_bytes else 0
        self.close(f"the broker has not answered for {self._timeout:g} s")

    def _broke(self, error: Exception) -> None:
        if not isinstance(error, (*_STREAM_ERRORS, ProtocolError)):
            self.close(f"a fault in the client: {error!r}")
            cast(ConnectionFailed, self.failure).retriable = False
            cast(ConnectionFailed, self.failure).__cause__ = error
        self.close(_reason(error))


async def open_connection(
    address: Address, options: ClientOptions, nursery: trio.Nursery
) -> Connection:
    """Dial, and tell apart each way in which that can go wrong."""
    deadline = trio.current_time() + options.timeout
    stream: trio.abc.Stream = await _dial(address, deadline)
    if options.tls:
        stream = trio.SSLStream(
            stream, options.tls, server_hostname=address.host, https_compatible=True
        )
    connection = Connection(stream, address, options.timeout, nursery)
    try:
        with trio.fail_at(deadline):
            await connection.shake_hands(options)
    except BaseException as error:
        await trio.aclose_forcefully(stream)
        if isinstance(error, (*_STREAM_ERRORS, ProtocolError, trio.TooSlowError)):
            raise _no_handshake(address, options, error) from None
        raise
    return connection


async def _dial(address: Address, deadline: float) -> trio.SocketStream:
    try:
        with trio.fail_at(deadline):
            return await trio.open_tcp_stream(*address)
    except trio.TooSlowError:
        problem = f"no answer from {address}; check the address, and any firewall on the way"
    except (trio.socket.gaierror, UnicodeError) as error:
        problem = f"cannot find the host of {address} ({_reason(error)}); check the address"
    except OSError as error:
        if isinstance(_root(error), ConnectionRefusedError):
            problem = (
                f"nothing listens at {address}; start a broker with `tailrace serve`, or check "
                "the address"
            )
        else:
            problem = f"cannot reach {address} ({_reason(error)}); check the address and network"
    raise ConnectionFailed(problem)


def _no_handshake(address: Address, options: ClientOptions, error: Exception) -> ConnectionFailed:
    cause = _root(error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ConnectionFailed(
            f"the TLS certificate of {address} is not trusted ({cause.verify_message}); give the "
            "certificate of its authority, and dial a name that it was issued for",
            retriable=False,
        )
    if isinstance(error, trio.TooSlowError):
        return ConnectionFailed(
            f"{address} accepted the connection and said nothing for {options.timeout:g} s; the "
            "broker is stalled, or this is not its native port"
        )
    if options.tls and not isinstance(error, ProtocolError):
        return ConnectionFailed(
            f"TLS with {address} failed ({_reason(error)}); if the broker has no certificate, "
            "connect without TLS"
        )
    if isinstance(error, ProtocolError):
        return ConnectionFailed(
            f"{address} answered in another protocol; use the broker's native port, not its "
            "dashboard or Kafka port"
        )
    return ConnectionFailed(
        f"{address} hung up before it answered; the broker is stopping, or this is not its "
        "native port"
    )


def _refused(address: Address, failure: Failure) -> TailraceError:
    if failure.code == ErrorCode.TLS_REQUIRED:
        return ConnectionFailed(
            f"the broker at {address} speaks only TLS; connect with TLS", retriable=False
        )
    message = f"the broker at {address} refused the connection: {failure.message}"
    if failure.code == ErrorCode.AUTHENTICATION_FAILED:
        return broker_error(failure, message)
    return ConnectionFailed(message, retriable=failure.retriable)


def _root(error: BaseException) -> BaseException:
    """Trio wraps the operating system's error, in a group if several addresses were tried."""
    if isinstance(error, BaseExceptionGroup):
        return _root(error.exceptions[0])
    return _root(error.__cause__) if error.__cause__ else error


def _reason(error: BaseException) -> str:
    cause = _root(error)
    if isinstance(cause, ssl.SSLError) and cause.reason:
        return cause.reason.lower().replace("_", " ")
    return getattr(cause, "strerror", None) or str(cause) or "it was closed"
