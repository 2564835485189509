"""Runs a scenario against Kafka and against Tailrace, and holds them to the same observations.

A scenario is a generator that takes a `Broker` and yields (label, observation) pairs.
"""

import inspect
import re
import reprlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from compat.brokers import Broker
from tests.support.kafka_wire import fresh_name

_MANUAL = Path(__file__).parents[1] / "docs" / "kafka.md"
_brief = reprlib.Repr()
_brief.maxlevel = _brief.maxlist = _brief.maxtuple = _brief.maxdict = 20
_brief.maxstring = _brief.maxother = 200


class Known:
    """A difference that is meant. `subject` heads its row in docs/kafka.md.

    `cases` maps each label at which it shows to (what Kafka gives, what Tailrace gives).
    """

    def __init__(self, subject, reason, cases):
        self.subject = subject
        self.reason = reason
        self.cases = cases


def compared(*known):
    """Make a test of a scenario. It fails unless the differences are exactly those `known`."""

    def decorate(scenario):
        def test(addresses, **parameters):
            name = fresh_name("s")
            with ThreadPoolExecutor() as threads:
                runs = [
                    threads.submit(_observe, scenario, side, address, name, parameters)
                    for side, address in addresses.items()
                ]
            if problems := list(judge(*(run.result() for run in runs), known)):
                pytest.fail("\n".join(problems), pytrace=False)

        # The scenario's further parameters are pytest's to fill.
        first, *rest = inspect.signature(scenario).parameters.values()
        test.__signature__ = inspect.Signature([first.replace(name="addresses"), *rest])
        return test

    return decorate


def judge(kafka, tailrace, known):
    """Yield a sentence for each thing that is wrong with two sets of observations."""
    if not kafka or kafka.keys() != tailrace.keys():
        yield f"the runs observed different things, or nothing: {list(kafka)}, {list(tailrace)}"
        return
    manual = _MANUAL.read_text().partition("## Differences from Kafka")[2]
    subjects = re.findall(r"^\| (.+?) \|", manual, re.MULTILINE)
    listed = {}
    for difference in known:
        if difference.subject not in subjects:
            yield f"docs/kafka.md has no row for the difference {difference.subject!r}"
        for label, expected in difference.cases.items():
            listed[label] = expected
            if label not in kafka or expected[0] == expected[1]:
                yield f"{label}: listed, but it is no difference between two observations"
            elif (kafka[label], tailrace[label]) != expected:
                seen = _both(kafka[label], tailrace[label])
                yield f"{label}: listed as {expected} ({difference.reason}), but{seen}"
    for label in kafka:
        if label not in listed and kafka[label] != tailrace[label]:
            yield f"{label}: an unlisted difference{_both(kafka[label], tailrace[label])}"


def _observe(scenario, side, address, name, parameters):
    seen = {}
    try:
        with Broker(address, name) as broker:
            for label, observation in scenario(broker, **parameters):
                assert label not in seen, f"two observations have the label {label!r}"
                seen[label] = observation
                print(f"{side}: {label}: {_brief.repr(observation)}")
    except Exception as error:
        error.add_note(f"against {side}, after {list(seen)[-1:]}")
        raise
    return seen


def _both(kafka, tailrace):
    return f"\n    Kafka:    {_brief.repr(kafka)}\n    Tailrace: {_brief.repr(tailrace)}"
