"""The first exchange on a connection: version, features, limits and login."""

from attrs import frozen

from ..codec import I32, U16, U32
from .base import Message, Request, doc, message_type

PROTOCOL_NAME = "tailrace"
PROTOCOL_VERSION = 1


@message_type(0x8002)
@frozen
class Welcome(Message):
    """The handshake succeeded."""

    version: U16 = doc("The protocol version of this connection.")
    node_id: I32 = doc("The node that answered.")
    max_request_bytes: U32 = doc("The greatest length of a request.")
    max_batch_bytes: U32 = doc("The greatest size of a frame, header included.")
    max_uncompressed_bytes: U32 = doc("The greatest size of a frame's body once uncompressed.")
    max_in_flight: U32 = doc("With this many requests unanswered, the broker stops reading.")
    features: tuple[str, ...] = doc("The features that both sides have.")
    cluster_id: str = doc("Names the data folder. It is the same after a restart.")
    software: str = doc("The broker's name and release, for people.")


@message_type(2)
@frozen
class Hello(Request[Welcome]):
    """The first message on every connection."""

    protocol: str = doc("Always `tailrace`.", PROTOCOL_NAME)
    min_version: U16 = doc("The oldest protocol version that the client speaks.", 1)
    max_version: U16 = doc("The newest.", PROTOCOL_VERSION)
    features: tuple[str, ...] = doc("Features that the client has. None are defined.", ())
    client_name: str = doc("Shown in logs and in group descriptions.", "")
    user: str | None = doc("Absent for an anonymous client.", None)
    password: str | None = doc("The user's password.", None, secret=True)
