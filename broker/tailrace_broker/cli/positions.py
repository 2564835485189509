"""Reads POSITION and TIME arguments."""

import argparse
import re
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeAlias

from tailrace_storage.units import parse_duration

# A negative number stands for the last so many records.
Position: TypeAlias = Literal["earliest", "latest"] | int | datetime

POSITION_HELP = "earliest, latest, an offset, -N (the last N of each partition) or a TIME"
TIME_HELP = (
    "A TIME is ISO 8601, such as 2030-01-31T09:00 (local) or 2030-01-31T09:00Z, "
    "or an age, such as 24h."
)

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIME_FORMS = "an ISO 8601 time such as 2030-01-31T09:00Z, or an age such as 24h"


def parse_position(text: str) -> Position:
    if text == "earliest":
        return "earliest"
    if text in ("latest", "-0"):
        return "latest"
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    return _parse_time(text, f"earliest, latest, an offset, -N, {_TIME_FORMS}")


def parse_until(text: str) -> Literal["end"] | datetime:
    return "end" if text == "end" else _parse_time(text, f"end, {_TIME_FORMS}")


def parse_date(text: str) -> datetime | None:
    """An ISO 8601 time, local unless it names a zone. None for anything else."""
    if text.strip().isdigit():  # It could be an offset, a date or milliseconds.
        return None
    try:
        date = datetime.fromisoformat(text.strip().upper())
        return date if date.tzinfo else date.astimezone()
    except (ValueError, OverflowError):
        return None


def to_milliseconds(date: datetime) -> int:
    return (date - _EPOCH) // timedelta(milliseconds=1)


def format_time(milliseconds: int) -> str:
    return (_EPOCH + timedelta(milliseconds=milliseconds)).astimezone().isoformat("T", "seconds")


def _parse_time(text: str, forms: str) -> datetime:
    try:
        return parse_date(text) or datetime.now(UTC) - timedelta(milliseconds=parse_duration(text))
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not {forms}") from None
