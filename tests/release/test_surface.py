from tests.release.surface import current, released


def test_everything_that_was_released_is_still_there():
    assert sorted(released() - current()) == []


def test_nothing_becomes_public_without_being_listed():
    assert sorted(current() - released()) == [], "run `python -m tests.release.surface`"
