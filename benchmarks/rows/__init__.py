"""The rows of the benchmark, in the order in which they run."""

from ..lab import Entry
from . import crowd, groups, kafka_tools, latency, lifecycle, storage, throughput

ROWS: dict[str, list[Entry]] = {
    **throughput.ROWS,
    **latency.ROWS,
    **kafka_tools.ROWS,
    **lifecycle.ROWS,
    **groups.ROWS,
    **storage.ROWS,
    **crowd.ROWS,
}
