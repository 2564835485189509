"""What all messages share, and the two replies that any request may have."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import attrs
from attrs import frozen

from ..codec import U16
from ..errors import ErrorCode, Refusal

ReplyT = TypeVar("ReplyT", bound="Message")
ClassT = TypeVar("ClassT", bound=type["Message"])
MESSAGE_TYPES: dict[int, type["Message"]] = {}

NO_OFFSET = -1
NO_EPOCH = -1


class Message:
    """Anything that travels in an envelope."""

    __slots__ = ()


class Request(Message, Generic[ReplyT]):
    """A message from a client, answered by one `ReplyT` or one `Failure`."""

    __slots__ = ()


def message_type(type_id: int) -> Callable[[ClassT], ClassT]:
    def register(cls: ClassT) -> ClassT:
        MESSAGE_TYPES[type_id] = cls
        return cls

    return register


def doc(text: str, default: Any = attrs.NOTHING, *, secret: bool = False) -> Any:
    return attrs.field(default=default, metadata={"doc": text}, repr=not secret)


@message_type(0x8000)
@frozen
class Failure(Message):
    """A refusal: the reply to a whole request, or a field in the result for one of its parts."""

    code: U16 = doc("One of the error codes.")
    retriable: bool = doc("Whether to retry. Go by this for a code that you do not know.")
    message: str = doc("The cause and the remedy, for people.")

    @classmethod
    def of(cls, refusal: Refusal) -> "Failure":
        return cls(refusal.code, refusal.code.retriable, refusal.message)

    @property
    def name(self) -> str:
        try:
            return ErrorCode(self.code).name
        except ValueError:
            return f"ERROR_{self.code}"


@message_type(0x8001)
@frozen
class Done(Message):
    """The request took effect, and whatever it changed on disk is synced."""
