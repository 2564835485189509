"""Tailrace's frames, messages and error codes, without I/O."""

from . import messages
from .envelope import Decoder, Envelope, encode_message
from .errors import ErrorCode, ProtocolError
from .frame import Frame, FrameHeader, read_frames
from .records import Records, decode_records, encode_frame

__all__ = [
    "Decoder",
    "Envelope",
    "ErrorCode",
    "Frame",
    "FrameHeader",
    "ProtocolError",
    "Records",
    "decode_records",
    "encode_frame",
    "encode_message",
    "messages",
    "read_frames",
]
