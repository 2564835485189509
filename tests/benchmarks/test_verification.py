"""A wrong read-back must never become a figure."""

import itertools
import time

import pytest

from benchmarks.drivers.tailrace import TailraceDriver
from benchmarks.drivers.wire import Wire
from benchmarks.load import AnyOrder, InOrder, Laps, Load, SpotCheck, WrongReadBack
from benchmarks.rows.kafka_tools import consumer_rate, producer_rate


def sent(count=100):
    load = Load("topic", record_bytes=1 << 18, keyed=True)  # Its pool cycles after 64 records.
    return load, list(zip(*load.take(count), strict=True))


def read(reading, records):
    done = False
    for at in range(0, len(records), 25):
        keys, values = zip(*records[at : at + 25], strict=True)
        done = reading.take(values, keys)
    return done


FAULTS = {
    "changed": lambda r: [*r[:30], (r[30][0], b"x" + r[30][1][1:]), *r[31:]],
    "one lost and one doubled": lambda r: [*r[:30], *r[31:], r[-1]],
    "keys swapped": lambda r: [(r[1][0], r[0][1]), (r[0][0], r[1][1]), *r[2:]],
    "extra": lambda r: [*r, r[0]],
}


@pytest.mark.parametrize("check", [InOrder, AnyOrder, SpotCheck])
def test_a_reading_ends_only_when_every_record_is_back(check):
    load, records = sent()
    assert read(check(load), records)
    assert not read(check(load), records[:-1])


@pytest.mark.parametrize("check", [InOrder, AnyOrder])
@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_records_are_caught(check, fault):
    load, records = sent()
    with pytest.raises(WrongReadBack):
        read(check(load), FAULTS[fault](records))


def test_order_matters_only_where_there_is_one():
    load, records = sent()
    assert read(AnyOrder(load), records[::-1])
    for check in (InOrder, SpotCheck):
        with pytest.raises(WrongReadBack):
            read(check(load), records[::-1])


def test_the_wait_for_acknowledgements_counts_and_the_warm_lap_does_not(monkeypatch):
    now = 0
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    laps = Laps(Load("topic", record_bytes=1 << 18), seconds=10, chunk_records=3)
    for lap in laps:
        for _ in lap:
            now += 1
        now += 5  # The flush.
    assert laps.rate == 30 / 15


@pytest.mark.parametrize(("from_the_start", "rate"), [(False, 65 / 3), (True, 90 / 4)])
def test_a_read_counts_only_the_records_that_its_clock_covers(monkeypatch, from_the_start, rate):
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    load, records = sent(90)
    reading = SpotCheck(load)
    if from_the_start:
        reading.start_clock()
    read(reading, records)
    assert reading.rate == rate


def test_a_broker_that_holds_other_records_fails_verification(tailrace_server):
    driver = TailraceDriver(tailrace_server.address)
    load = Load("topic", record_bytes=1 << 18)
    driver.create(load)
    driver.send_for(load, 0)
    driver.verify(load)

    load.taken += 1
    with pytest.raises(WrongReadBack, match="9 records were acknowledged, and 8 stored"):
        driver.verify(load)
    with Wire(tailrace_server.address) as wire:
        wire.fill(Load("topic", record_bytes=1 << 17), 1, frame_records=1)
    with pytest.raises(WrongReadBack, match="not those sent"):
        driver.verify(load)


def test_kafkas_tools_are_believed_only_if_they_moved_every_record():
    produced = (
        "400 records sent, 80.0 records/sec (1 MB/sec), 1 ms avg latency, 2 ms max latency.\n"
        "900 records sent, 150.5 records/sec (1 MB/sec), 1 ms 50th, 2 ms 99.9th.\n"
    )
    consumed = "start.time, data.consumed.in.nMsg, nMsg.sec, fetch.nMsg.sec\n1:2, 900, 10.0, 20.5\n"
    assert (producer_rate(produced, 900), consumer_rate(consumed, 900)) == (150.5, 20.5)
    for parse, output in ((producer_rate, produced), (consumer_rate, consumed)):
        with pytest.raises(WrongReadBack):
            parse(output, 1000)
