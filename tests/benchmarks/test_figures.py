"""Statistics, and the verdicts that follow from them."""

import pytest

from benchmarks.figures import MS, RECORDS, Figure, Source, Target, significant
from benchmarks.results import Measurement, Summary, latency_metrics, load_results, save_row
from benchmarks.rows.groups import longest_gap

OURS, THEIRS = Source("row", "ours", "x"), Source("row", "theirs", "x")


def verdict(target, **entries):
    results = {"row": Measurement({name: {"x": runs} for name, runs in entries.items()})}
    return Figure("work", OURS, RECORDS, target).verdict(results)


def test_one_stray_run_moves_the_spread_and_not_the_median():
    summary = Summary.of([10, 9, 50, 11, 10])
    assert summary == (10, 9, 50)
    assert summary.spread == pytest.approx(2.05)


def test_percentiles_are_values_that_were_observed():
    assert latency_metrics(range(200, 0, -1)) == {"p50": 100, "p99": 198, "max": 200}
    assert latency_metrics([7]) == {"p50": 7, "p99": 7, "max": 7}


@pytest.mark.parametrize(
    ("at_least", "bound", "ours", "theirs", "expected"),
    [
        (True, 2, [30, 31, 32], [9, 10, 11], (3.1, True, True)),
        (True, 2, [19, 20, 21], [9, 10, 11], (2, True, False)),
        (True, 2, [19, 19.9, 40], [9, 10, 11], (1.99, False, False)),
        (True, 2, [10, 11, 12], [9, 10, 11], (1.1, False, True)),
        (False, 0.1, [1, 1, 1], [20, 20, 20], (0.05, True, True)),
        (False, 1, [3, 3, 3], [1, 2, 2], (1.5, False, True)),
    ],
)
def test_a_verdict_goes_by_medians_and_admits_noise(at_least, bound, ours, theirs, expected):
    found = verdict(Target(at_least, bound, THEIRS), ours=ours, theirs=theirs)
    assert (pytest.approx(found.reached), found.met, found.clear) == expected


def test_a_bound_without_a_baseline_is_on_the_figure_itself():
    assert verdict(Target(False, 0.2), ours=[0.1, 0.15, 0.19]) == (0.15, True, True)
    assert not verdict(Target(False, 0.2), ours=[0.21]).met


def test_there_is_no_verdict_without_both_figures():
    assert verdict(Target(True, 1, THEIRS), ours=[1]) is None
    assert verdict(Target(True, 1, THEIRS), theirs=[1]) is None


def test_figures_are_shown_to_three_digits():
    shown = list(map(significant, [1_234_567, 99.96, 12.34, 0.012345, 0]))
    assert shown == ["1,230,000", "100", "12.3", "0.0123", "0"]
    assert MS.show(0.00125) == "1.25 ms"


def test_a_pause_that_never_ends_is_a_gap():
    assert longest_gap([0, 11, 12, 15, 16], 10, 17) == 3
    assert longest_gap([0, 11], 10, 20) == 9


def test_saving_a_row_keeps_the_others(tmp_path):
    path = tmp_path / "results.json"
    first, again = Measurement({"a": {"x": [1.0]}}), Measurement(errors={"a": "broke"})
    for row, measurement in (("one", first), ("two", first), ("one", again)):
        save_row(path, row, measurement)
    assert load_results(path) == {"one": again, "two": first}
