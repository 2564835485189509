"""Every figure that is reported, and every target."""

from .figures import CORE, KB, MB, MB_A_SECOND, MS, RECORDS, Figure, Source, Target, Unit

PEER_NAMES = {
    "kafka": "Kafka",
    "kafka-syncing": "Kafka, syncing",
    "nats": "NATS",
    "nats-syncing": "NATS, syncing",
    "redis": "Redis",
    "redis-syncing": "Redis, syncing",
}
INDEX_SPACINGS = ("512B", "16KiB", "128KiB", "1MiB")

_BASELINE_NAMES = {
    "kafka": "Kafka",
    "kafka-syncing": "Kafka syncing",
    "disk": "the disk",
    "one-partition": "one partition",
    "200mb": "at 200 MB",
    "closed": "closed",
    "quiet": "without",
}


def _figure(
    label: str,
    source: str,
    unit: Unit = RECORDS,
    *,
    least: float | None = None,
    most: float | None = None,
    of: str | None = None,
) -> Figure:
    """`source` is `ROW ENTRY METRIC`. `of` is the row's entry that the bound multiplies."""
    ours = Source(*source.split())
    bound = most if least is None else least
    if bound is None:
        return Figure(label, ours, unit)
    baseline = (ours._replace(entry=of), _BASELINE_NAMES[of]) if of else (None, "")
    return Figure(label, ours, unit, Target(least is not None, bound, *baseline))


# Those that every peer is measured on too.
COMPARED = (
    _figure("`send`", "produce tailrace records", least=2, of="kafka"),
    _figure("`send` through `sync`", "produce sync records", least=1.5, of="kafka"),
    _figure("`send` through `aio`", "produce aio records", least=1.5, of="kafka"),
    _figure("`send`, keys, 6 partitions", "keyed tailrace records", least=2, of="kafka"),
    _figure("`send`, keys, through `sync`", "keyed sync records", least=1.5, of="kafka"),
    _figure("`send`, keys, through `aio`", "keyed aio records", least=1.5, of="kafka"),
    _figure("`send_batch`", "produce batch records", least=4, of="kafka"),
    _figure("Consume in a group, as records", "consume records records", least=3, of="kafka"),
    _figure("Consume in a group, as batches", "consume tailrace records", least=10, of="kafka"),
    _figure("`send`, 1 KiB records", "1kib tailrace bytes", MB_A_SECOND, least=0.8, of="disk"),
    _figure("`send`, 64 KiB records", "64kib tailrace bytes", MB_A_SECOND, least=0.8, of="disk"),
    *(
        _figure(
            f"`send`, keys, {count:,} partitions",
            f"{count}-partitions tailrace records",
            least=share,
            of="one-partition",
        )
        for count, share in ((100, 0.6), (1000, 0.3))
    ),
    _figure(
        "64 producers that each wait", "64-producers tailrace records", least=1, of="kafka-syncing"
    ),
    *(
        _figure(f"Latency {p}, {where}", f"{row} tailrace {p}", MS, most=1, of="kafka-syncing")
        for row, where in (("latency", "1 partition"), ("latency-100", "100 partitions"))
        for p in ("p50", "p99")
    ),
    _figure("confluent-kafka producing", "produce listener records", least=1, of="kafka"),
    _figure("confluent-kafka consuming", "consume listener records", least=1, of="kafka"),
    _figure("Kafka's producer tool", "kafka-tools listener produce", least=1, of="kafka"),
    _figure("Kafka's consumer tool", "kafka-tools listener consume", least=1, of="kafka"),
    _figure("Launch to first record", "launch tailrace seconds", MS, most=1 / 10, of="kafka"),
    _figure("Resident memory under load", "produce tailrace memory", MB, most=1 / 8, of="kafka"),
)

OWN = (
    _figure("`send_batch`, in bytes", "produce batch bytes", MB_A_SECOND, least=0.5, of="disk"),
    _figure("A new member's first record", "groups tailrace join", MS, most=0.2),
    _figure("A killed member's partitions resume", "groups tailrace resume", MS, most=2),
    _figure("Longest gap on partitions that stay", "groups tailrace pause", MS, most=0.1),
    _figure("Restart after `kill -9`, 2 GB", "stored 2gb restart", MS, most=1.5, of="200mb"),
    _figure("Lookup at a random offset, 2 GB", "stored 2gb lookup", MS, most=1.5, of="200mb"),
    _figure("Resident memory, 2 GB", "stored 2gb memory", MB, most=1.2, of="200mb"),
    _figure("Produce p50 during compaction", "compaction compacting p50", MS, most=3, of="quiet"),
    _figure(
        "`send_batch` of 64 KiB records, dashboard open",
        "dashboard open records",
        least=0.95,
        of="closed",
    ),
    _figure("Among 1,000 connections: worst latency", "crowd tailrace max", MS, most=1),
    Figure(
        "Among 1,000 connections: peak memory",
        Source("crowd", "tailrace", "memory"),
        MB,
        Target(False, 1, Source("crowd", "tailrace", "allowed"), "budget + 100 MB"),
    ),
)

WITHOUT_TARGET = (
    _figure("Consume a log of one-record frames", "small-frames tailrace records"),
    _figure("Native consumer, written by confluent-kafka", "across native-reads records"),
    _figure("confluent-kafka, written by the native producer", "across kafka-reads records"),
    _figure("`send` over TLS", "produce tls records"),
    _figure("Consume as batches over TLS", "consume tls records"),
    _figure("Idle with 1,000 partitions", "idle tailrace cpu", CORE),
    _figure("Produce p99 during compaction", "compaction compacting p99", MS),
    _figure("Produce p99 without compaction", "compaction quiet p99", MS),
    _figure("Among 1,000 connections: latency p50", "crowd tailrace p50", MS),
    _figure("Among 1,000 connections: `send`", "crowd tailrace records"),
    _figure("Synced 4 KiB writes, sequential", "write-order sequential bytes", MB_A_SECOND),
    _figure("Synced 4 KiB writes, at random", "write-order random bytes", MB_A_SECOND),
    *(
        _figure(f"An index entry every {spacing}: {what}", f"index {spacing} {metric}", unit)
        for what, metric, unit in (("lookup", "lookup", MS), ("index for 100 MB", "size", KB))
        for spacing in INDEX_SPACINGS
    ),
)

FIGURES = (*COMPARED, *OWN, *WITHOUT_TARGET)
CHARTED = tuple(
    next(figure for figure in COMPARED if figure.label == label)
    for label in (
        "`send`",
        "`send_batch`",
        "Consume in a group, as records",
        "Consume in a group, as batches",
        "`send`, keys, 100 partitions",
        "64 producers that each wait",
        "Latency p50, 1 partition",
        "Latency p99, 1 partition",
    )
)
