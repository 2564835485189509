"""A TCP port forward on loopback that can lose replies, freeze, and cut its connections."""

import socket
import threading
from contextlib import suppress


class Proxy:
    """Forwards `address` to `target`. It is a context manager."""

    def __init__(self, target):
        self.point_at(target)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.drops_replies = False
        self.refuses = False
        self.accepted = 0
        self.reply_bytes = 0
        self.dropped_bytes = 0
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.refuses = True
        _hang_up(self._listener)
        self.cut()
        self.thaw()

    def point_at(self, target):
        host, _, port = target.rpartition(":")
        self._target = host.strip("[]"), int(port)

    def freeze(self):
        """Hold all bytes, both ways, as a stopped broker would."""
        self._flowing.clear()

    def thaw(self):
        self._flowing.set()

    def cut(self):
        """Close every connection. New ones are accepted unless `refuses` is set."""
        while self._sockets:
            _hang_up(self._sockets.pop())

    def _accept(self):
        with self._listener, suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.accepted += 1
                try:
                    if self.refuses:
                        raise ConnectionRefusedError
                    broker = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                self._sockets += client, broker
                threading.Thread(target=self._serve, args=(client, broker), daemon=True).start()

    def _serve(self, client, broker):
        """Only this closes them, once no thread can read a descriptor that has been reused."""
        with client, broker:
            replies = threading.Thread(
                target=self._forward, args=(broker, client, True), daemon=True
            )
            replies.start()
            self._forward(client, broker, False)
            replies.join()

    def _forward(self, source, sink, is_reply):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._flowing.wait()
                if is_reply and self.drops_replies:
                    self.dropped_bytes += len(data)
                    continue
                self.reply_bytes += len(data) * is_reply
                sink.sendall(data)
        self._flowing.wait()
        _hang_up(sink)


def _hang_up(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
