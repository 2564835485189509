"""How entries take turns, and what becomes of one that fails."""

import sys

import pytest

from benchmarks.lab import Entry, Lab, measure
from benchmarks.peers.server import Server


@pytest.fixture
def lab(tmp_path, no_housekeeping):
    return Lab(tmp_path, scale=1)


def entry(name, turns, fails_at=None):
    def step(stage):
        if stage == fails_at:
            raise OSError(f"broke in {stage}")

    def course(station):
        def trial():
            step("a run")
            turns.append(name)
            return {"turn": len(turns)}

        step("set-up")
        yield trial
        step("verification")

    return Entry(name, "family", course)


def test_entries_alternate_and_swap_places(lab):
    turns = []
    result = measure(lab, [entry("a", turns), entry("b", turns)], runs=3)
    assert result.samples == {"a": {"turn": [2, 3, 6]}, "b": {"turn": [1, 4, 5]}}


@pytest.mark.parametrize("stage", ["set-up", "a run", "verification"])
def test_a_failing_entry_has_no_figures_and_the_others_go_on(lab, stage):
    result = measure(lab, [entry("bad", [], stage), entry("good", [])], runs=2)
    assert result.samples == {"good": {"turn": [1, 2]}}
    assert result.errors == {"bad": f"OSError: broke in {stage}"}


class Sleeper(Server):
    def prepare(self):
        return [sys.executable, "-c", "import time; time.sleep(100)"]

    def is_ready(self):
        return True


def test_an_interruption_leaves_no_frozen_server_and_no_data(lab):
    servers = []

    def course(station):
        def trial():
            raise KeyboardInterrupt

        servers.append(station.start(Sleeper(station.folder)))
        yield trial

    with pytest.raises(KeyboardInterrupt):
        measure(lab, [Entry(name, "family", course) for name in "ab"], runs=1)
    assert [server.running for server in servers] == [False, False]
    assert not list(lab.folder.iterdir())
