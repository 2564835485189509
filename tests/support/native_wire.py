"""Speaks single native requests to a broker, with none of the client's retries."""

import itertools
import socket

import attrs

from tailrace_protocol import messages
from tailrace_protocol.envelope import CONNECTION_ID, Decoder, encode_message
from tailrace_protocol.records import encode_frame


class NativeWire:
    """One blocking connection. Replies may be collected in any order."""

    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host.strip("[]"), int(port)), 60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.replies = {}
        self._decoder = Decoder(1 << 26)
        self._ids = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, request):
        correlation_id = next(self._ids)
        self.socket.sendall(b"".join(encode_message(correlation_id, request)))
        return correlation_id

    def receive(self, correlation_id):
        """That request's reply, or else the failure with which the broker closed the connection."""
        while not self.replies.keys() & {correlation_id, CONNECTION_ID}:
            if not (data := self.socket.recv(1 << 16)):
                raise ConnectionError("the broker closed the connection")
            self.replies |= {each.correlation_id: each.message for each in self._decoder.feed(data)}
        return self.replies.pop(correlation_id, None) or self.replies[CONNECTION_ID]

    def ask(self, request):
        return self.receive(self.send(request))

    def hello(self, user=None, password=None):
        reply = self.ask(messages.Hello(client_name="wire", user=user, password=password))
        assert isinstance(reply, messages.Welcome), reply
        return self

    def create(self, name, partitions=1, records=0):
        """Create a topic with so many records in each partition, and return its id."""
        assert self.ask(messages.CreateTopic(name, partitions)) == messages.Done()
        topic_id = self.ask(messages.DescribeTopic(name)).topic_id
        for partition in range(partitions if records else 0):
            assert not failures_in(self.ask(producing(topic_id, [b"v"] * records, partition)))
        return topic_id


def producing(topic_id, values, partition=0):
    frame = encode_frame(values, timestamps=1000)
    return messages.Produce((messages.ProduceBatch(topic_id, partition, True, frame.data),))


def heartbeat(group, member_id, *topics, after=None, wait_ms=0, session_ms=60_000):
    """That of a member which has applied the assignment `after` and given back all else."""
    grants = after.grants if after else ()
    claims = tuple(messages.Claim(g.topic_id, g.partition, g.token) for g in grants)
    times = session_ms, 60_000, 0, wait_ms
    return messages.Heartbeat(
        after.version if after else 0, *times, group, member_id, topics, claims
    )


def failures_in(value):
    """The names of the error codes anywhere in a reply."""
    if isinstance(value, messages.Failure):
        return {value.name}
    if attrs.has(type(value)):
        value = attrs.astuple(value, recurse=False)
    return set().union(*map(failures_in, value)) if isinstance(value, tuple) else set()
