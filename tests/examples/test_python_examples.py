"""The Python examples, run as a user would run them."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import tailrace.sync
from tailrace_broker.testing import running_broker

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def broker():
    with running_broker() as broker:
        yield broker


@pytest.fixture
def client(broker):
    with tailrace.sync.connect(broker.address) as client:
        yield client


def command(name, *arguments):
    return [sys.executable, EXAMPLES / f"{name}.py", *arguments]


def run(name, *arguments):
    return subprocess.check_output(command(name, *arguments), text=True, timeout=60)


@contextmanager
def serving(name, address):
    """Run a service, and see that SIGTERM ends it cleanly."""
    with subprocess.Popen(command(name, address), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_the_quick_start_prints_its_orders(broker):
    assert run("quick_start", broker.address).splitlines() == [
        f"{offset} customer-1 {{'item': '{item}'}}"
        for offset, item in enumerate(["tea", "flour", "salt"])
    ]


def test_the_worker_overlaps_jobs_and_sets_bad_ones_aside(broker, client):
    jobs = [b'{"seconds": 0.5}', b"not json", b'{"seconds": 0}', b"{}"]
    client.producer().send_batch("jobs", jobs).wait()
    with serving("concurrent_worker", broker.address) as worker:
        assert worker.stdout.readline() == "done 0/2\n"
    dead = broker.records("jobs.dead")
    assert sorted(record.value for record in dead) == [b"not json", b"{}"]
    assert {record.headers[0][0] for record in dead} == {"error"}
    assert client.describe_group("workers").partitions[0].committed == 4


def test_the_threaded_producer_keeps_each_sensor_in_order(broker):
    assert run("threaded_producer", broker.address) == "stored 8000 readings\n"
    numbers = {}
    for record in broker.records("readings"):
        numbers.setdefault(record.key, []).append(json.loads(record.value)["number"])
    assert list(numbers.values()) == [list(range(1000))] * 8


def test_the_asyncio_service_transforms_and_commits(broker, client):
    client.producer().send_batch("greetings", ["héllo".encode(), None], keys=[b"a", b"b"]).wait()
    with serving("asyncio_service", broker.address):
        shouts = broker.records("shouts", count=2, timeout=60)
    assert [(r.key, r.value) for r in shouts] == [(b"a", "HÉLLO".encode()), (b"b", None)]
    assert client.describe_group("shouters").summary.lag == 0


def test_the_sqlite_sink_goes_by_its_own_offsets_and_not_the_group_s(broker, client, tmp_path):
    client.create_topic("events", partitions=3)
    values = [b"%d" % number for number in range(3000)]
    producer, path = client.producer(), tmp_path / "events.db"
    producer.send_batch("events", values[:2500], keys=values[:2500]).wait()
    assert run("sqlite_sink", broker.address, path) == "2500 rows\n"

    producer.send_batch("events", values[2500:]).wait()
    client.seek_group("sqlite-sink", "events", "latest")
    assert run("sqlite_sink", broker.address, path) == "3000 rows\n"
    with closing(sqlite3.connect(path)) as database:
        assert sorted(row[0] for row in database.execute("SELECT value FROM events")) == sorted(
            values
        )


def test_the_examples_pass_strict_type_checks_and_a_wrong_type_does_not(tmp_path, pytestconfig):
    (tmp_path / "mistakes.py").write_text(
        "import tailrace.sync\n"
        "client = tailrace.sync.connect()\n"
        "client.producer().send('t', 'text where bytes belong')\n"
        "number: int | None = next(client.consumer('t', values=tailrace.TEXT)).value\n"
        "client.create_topic('t', partitions='six')\n"
    )
    cache = pytestconfig.cache.mkdir("mypy") if hasattr(pytestconfig, "cache") else tmp_path
    mypy = [sys.executable, "-m", "mypy", "--strict", "--config-file=", f"--cache-dir={cache}"]
    result = subprocess.run(
        [*mypy, "mistakes.py", *EXAMPLES.glob("*.py")], cwd=tmp_path, capture_output=True, text=True
    )
    errors = [
        line.partition(": error")[0] for line in result.stdout.splitlines() if ": error" in line
    ]
    assert errors == ["mistakes.py:3", "mistakes.py:4", "mistakes.py:5"], result.stdout
