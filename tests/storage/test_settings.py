"""Sizes, times and a topic's settings, as people write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace_protocol.errors import ErrorCode, Refusal
from tailrace_storage.settings import TopicSettings
from tailrace_storage.units import format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("parse", "text", "number"),
    [
        (parse_size, "4096", 4096),
        (parse_size, "100MB", 100_000_000),
        (parse_size, " 100 MiB ", 100 << 20),
        (parse_size, "1.5k", 1500),
        (parse_size, "1_000 bytes", 1000),
        (parse_duration, "7d", 604_800_000),
        (parse_duration, "1.5 Hours", 5_400_000),
        (parse_duration, "500ms", 500),
        (parse_duration, "0", 0),
    ],
)
def test_a_quantity_is_read_with_its_unit(parse, text, number):
    assert parse(text) == number


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("text", ["", "-1", "1e3", "ten", "5 parsecs", "٣m", "9" * 30 + "m"])
def test_anything_else_is_refused(parse, text):
    with pytest.raises(ValueError, match=r"is not a|too large"):
        parse(text)


def test_a_time_needs_its_unit():
    with pytest.raises(ValueError, match="with a unit"):
        parse_duration("30")


@given(st.integers(0, 1 << 20), st.sampled_from([1, 1000, 1024, 60_000, 1 << 30]))
def test_a_quantity_is_written_exactly(count, factor):
    assert parse_size(format_size(count * factor)) == count * factor
    assert parse_duration(format_duration(count * factor)) == count * factor


def test_settings_read_back_from_their_own_text():
    given = {"retention_time": "-1", "retention_bytes": "1 gb", "cleanup": "Compact, Delete"}
    settings = TopicSettings.parse(given)
    assert (settings.retention_time, settings.retention_bytes) == (None, 10**9)
    assert settings.compacts and settings.deletes
    assert TopicSettings.parse(settings.as_text()) == settings


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("retention_byte", "1", "did you mean retention_bytes"),
        ("segment_bytes", "10", "below the least, 1KiB"),
        ("segment_bytes", "4GiB", "above the greatest, 4GB"),
        ("durability", "never", "'sync', 'interval'"),
        ("index_records", "1.5", "whole number"),
    ],
)
def test_a_wrong_setting_is_refused_with_what_would_do(name, text, says):
    with pytest.raises(Refusal, match=says) as caught:
        TopicSettings.parse({name: text})
    assert caught.value.code == ErrorCode.INVALID_SETTING


def test_segments_are_no_larger_or_older_than_the_retention():
    limits = {"retention_bytes": "1MB", "retention_time": "1s"}
    settings = TopicSettings.parse(limits)
    assert (settings.roll_bytes, settings.roll_time) == (10**6, 1000)
    settings = TopicSettings.parse(limits | {"cleanup": "compact"})
    assert (settings.roll_bytes, settings.roll_time) == (10**8, settings.segment_time)
