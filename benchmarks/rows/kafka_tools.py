"""Kafka's own performance tools, against Apache Kafka and against Tailrace's Kafka listener."""

import re
from collections.abc import Iterator, Sequence

from ..lab import Station, Trial
from ..load import Load, Reading, WrongReadBack
from ..peers.kafka import run_tool
from ..systems import KAFKA, LISTENER, System, entries

_RUN_RECORDS = 300_000
_PAYLOADS = 1000


class _AmongPayloads(Reading):
    """The tool picks its payloads at random, so each value can only be looked for among them."""

    def __init__(self, count: int, payloads: Sequence[bytes]) -> None:
        super().__init__(count)
        self._payloads = frozenset(payloads)

    def check(self, values: Sequence[bytes], keys: Sequence[bytes]) -> None:
        if not self._payloads.issuperset(values):
            raise WrongReadBack("a record came back that the tool cannot have sent")


def producer_rate(output: str, records: int) -> float:
    """From the producer tool's last line, which counts acknowledged records."""
    totals = re.findall(r"^(\d+) records sent, ([\d.]+) records/sec.*99\.9th", output, re.M)
    if not totals or int(totals[-1][0]) != records:
        raise WrongReadBack(f"the producer tool did not send {records} records: {output[-500:]}")
    return float(totals[-1][1])


def consumer_rate(output: str, records: int) -> float:
    """From the consumer tool's table: the rate that leaves out joining the group."""
    titles, figures = (line.split(", ") for line in output.strip().splitlines()[-2:])
    report = dict(zip(titles, figures, strict=False))
    if int(report.get("data.consumed.in.nMsg", 0)) < records:
        raise WrongReadBack(f"the consumer tool did not read {records} records: {output[-500:]}")
    return float(report["fetch.nMsg.sec"])


def _tools(system: System, station: Station) -> Iterator[Trial]:
    _, driver = system.start(station)
    load = Load(station.name)
    driver.create(load)
    payloads = load.at(0, _PAYLOADS).values
    payload_file = station.folder / "payloads.txt"
    payload_file.write_bytes(b"\n".join(payloads))
    records = round(_RUN_RECORDS * station.scale)

    def trial() -> dict[str, float]:
        produced = run_tool(
            "org.apache.kafka.tools.ProducerPerformance",
            *(f"--topic={load.topic}", f"--num-records={records}", "--throughput=-1"),
            *(f"--payload-file={payload_file}", "--producer-props"),
            *(f"bootstrap.servers={driver.address}", "batch.size=262144", "linger.ms=10"),
        )
        load.taken += records
        consumed = run_tool(
            "org.apache.kafka.tools.ConsumerPerformance",
            *(f"--topic={load.topic}", f"--messages={records}"),
            *(f"--bootstrap-server={driver.address}", f"--group={load.topic}-{load.taken}"),
        )
        return {
            "produce": producer_rate(produced.stdout, records),
            "consume": consumer_rate(consumed.stdout, records),
        }

    yield trial
    driver.check_count(load)
    driver.consume(load, _AmongPayloads(load.taken, payloads))


ROWS = {"kafka-tools": entries(_tools, LISTENER, KAFKA)}
