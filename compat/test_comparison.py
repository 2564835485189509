"""The comparison itself fails when it should."""

import pytest

from compat.comparison import Known, judge

LISTED = [Known("Batch size", "a reason", {"a": (1, 2)})]


def test_equal_observations_and_listed_differences_pass():
    assert list(judge({"a": 1, "b": 3}, {"a": 2, "b": 3}, LISTED)) == []


@pytest.mark.parametrize(
    ("kafka", "tailrace", "known", "problem"),
    [
        ({"a": 1}, {"a": 2}, [], "an unlisted difference"),
        ({"a": 1}, {"a": 3}, LISTED, "listed as"),
        ({"a": 1}, {"a": 1}, LISTED, "listed as"),
        ({"b": 1}, {"b": 1}, LISTED, "no difference"),
        ({"a": 1}, {"b": 1}, [], "different things"),
        ({}, {}, [], "or nothing"),
        ({"a": 1}, {"a": 2}, [Known("Undocumented", "a reason", {"a": (1, 2)})], "has no row"),
    ],
)
def test_anything_else_fails(kafka, tailrace, known, problem):
    [found] = judge(kafka, tailrace, known)
    assert problem in found
