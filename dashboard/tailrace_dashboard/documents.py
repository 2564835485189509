"""The documents of the JSON API. Times are milliseconds since 1970; rates are for one second.

A rate is None until two readings have been taken.
"""

from typing import Literal, TypeAlias, TypedDict

Health: TypeAlias = Literal["ok", "degraded", "failing"]
Course: TypeAlias = Literal["caught_up", "keeping_up", "clearing", "steady", "falling_behind"]


class Problem(TypedDict):
    severity: Health
    text: str
    topic: str | None
    partition: int | None


class Status(TypedDict):
    software: str
    cluster_id: str
    started: int
    now: int
    user: str | None
    health: Health


class Point(TypedDict):
    """One second of history. Latencies are in seconds, and None if nothing was timed."""

    time: int
    records_in: float
    records_out: float
    bytes_in: float
    bytes_out: float
    disk_bytes: int
    connections: int
    produces: float
    produce_p50: float | None
    produce_p99: float | None
    fsyncs: float
    fsync_p50: float | None
    fsync_p99: float | None


class History(TypedDict):
    points: list[Point]


class Listener(TypedDict):
    name: str
    address: str
    connections: int


class Queue(TypedDict):
    name: str
    used: int
    limit: int | None


class Task(TypedDict):
    name: str
    state: str
    failures: int
    error: str | None


class Rates(TypedDict):
    records_in: float
    bytes_in: float
    records_out: float
    bytes_out: float


class TopicSummary(TypedDict):
    name: str
    partitions: int
    offsets: int
    size_bytes: int
    cleanup: str
    durability: str
    health: Health
    rates: Rates | None


class TopicList(TypedDict):
    topics: list[TopicSummary]


class GroupSummary(TypedDict):
    name: str
    protocol: str
    state: str
    members: int
    lag: int | None
    course: Course | None
    lag_rate: float | None
    seconds_to_clear: float | None
    trend: list[int]
    trend_seconds_ago: list[int]


class GroupList(TypedDict):
    groups: list[GroupSummary]


class Totals(TypedDict):
    topics: int
    partitions: int
    groups: int
    lag: int | None
    problems: int
    size_bytes: int
    disk_free_bytes: int | None


class Overview(TypedDict):
    totals: Totals
    problems: list[Problem]
    refused_batches: dict[str, int]
    listeners: list[Listener]
    queues: list[Queue]
    tasks: list[Task]
    busiest_topics: list[TopicSummary]
    furthest_behind: list[GroupSummary]
    recent: list[Point]


class Segment(TypedDict):
    """One segment, or with `count` above 1 a run of neighbours shown as one."""

    base_offset: int
    next_offset: int
    size_bytes: int
    count: int
    active: bool


class GroupMark(TypedDict):
    group: str
    committed: int
    lag: int


class Partition(TypedDict):
    partition: int
    log_start: int
    high_watermark: int
    log_end: int
    size_bytes: int
    segments: list[Segment]
    groups: list[GroupMark]
    group_count: int
    problems: list[Problem]


class Setting(TypedDict):
    name: str
    value: str
    is_default: bool
    meaning: str


class Topic(TypedDict):
    summary: TopicSummary
    may_read: bool
    settings: list[Setting]
    partitions: list[Partition]


class IndexEntry(TypedDict):
    offset: int
    position: int


class SegmentDetail(TypedDict):
    segment: Segment
    file: str
    first_append: int | None
    last_append: int | None
    index_entries: int
    index: list[IndexEntry]


class WalkedFrame(TypedDict):
    position: int
    base_offset: int
    next_offset: int
    records: int
    size_bytes: int


class Lookup(TypedDict):
    """How an offset is found. Without a `floor` the walk begins at the segment's first frame."""

    offset: int
    segments: int
    segment: Segment
    file: str
    index_entries: int
    floor: IndexEntry | None
    floor_number: int | None
    frames_walked: int
    frames: list[WalkedFrame]


class Content(TypedDict, total=False):
    """Bytes: as `text` if they are UTF-8, or else as `base64`. `size` is that before any cut."""

    size: int
    truncated: bool
    text: str
    base64: str


class Header(TypedDict):
    name: str
    value: Content | None


class Message(TypedDict):
    partition: int
    offset: int
    timestamp: int
    key: Content | None
    value: Content | None
    headers: list[Header]
    truncated: bool


class MessagePage(TypedDict):
    """Records in the direction of travel. `start` and `next` are the cursors at its two edges."""

    messages: list[Message]
    partitions: list[int]
    start: str
    next: str
    more: bool
    scanned: int
    notes: list[str]


class Member(TypedDict):
    member_id: str
    client_name: str
    address: str
    topics: list[str]


class GroupPartition(TypedDict):
    topic: str
    partition: int
    log_start: int
    high_watermark: int
    committed: int | None
    lag: int | None
    member_id: str | None


class Rebalance(TypedDict):
    time: int
    reason: str


class Group(TypedDict):
    summary: GroupSummary
    members: list[Member]
    partitions: list[GroupPartition]
    rebalances: list[Rebalance]
