"""Every message of the native protocol. The fields drive the codec and the tables of the spec."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import attrs
from attrs import frozen

from .codec import I32, I64, U16, U32, Blob
from .errors import ErrorCode, Refusal

PROTOCOL_NAME = "tailrace"
PROTOCOL_VERSION = 1
NO_OFFSET = -1
NO_EPOCH = -1
# How many of a producer's batches to one partition the broker remembers, and so how many the
# producer may have unsettled.
PRODUCER_WINDOW = 5
EARLIEST, LATEST, BY_TIME = 0, 1, 2

ReplyT = TypeVar("ReplyT", bound="Message")
ClassT = TypeVar("ClassT", bound=type["Message"])
MESSAGE_TYPES: dict[int, type["Message"]] = {}


class Message:
    """Anything that travels in an envelope."""

    __slots__ = ()


class Request(Message, Generic[ReplyT]):
    """A message from a client, answered by one `ReplyT` or one `Failure`."""

    __slots__ = ()


def _type(type_id: int) -> Callable[[ClassT], ClassT]:
    def register(cls: ClassT) -> ClassT:
        MESSAGE_TYPES[type_id] = cls
        return cls

    return register


def _doc(text: str, default: Any = attrs.NOTHING, *, secret: bool = False) -> Any:
    return attrs.field(default=default, metadata={"doc": text}, repr=not secret)


@_type(0x8000)
@frozen
class Failure(Message):
    """A refusal: the reply to a whole request, or a field in the result for one of its parts."""

    code: U16 = _doc("One of the error codes.")
    retriable: bool = _doc("Whether to retry. Go by this for a code that you do not know.")
    message: str = _doc("The cause and the remedy, for people.")

    @classmethod
    def of(cls, refusal: Refusal) -> "Failure":
        return cls(refusal.code, refusal.code.retriable, refusal.message)

    @property
    def name(self) -> str:
        try:
            return ErrorCode(self.code).name
        except ValueError:
            return f"ERROR_{self.code}"


@_type(0x8001)
@frozen
class Done(Message):
    """The request took effect, and whatever it changed on disk is synced."""


@_type(0x8002)
@frozen
class Welcome(Message):
    """The handshake succeeded."""

    version: U16 = _doc("The protocol version of this connection.")
    node_id: I32 = _doc("The node that answered.")
    max_request_bytes: U32 = _doc("The greatest length of a request.")
    max_batch_bytes: U32 = _doc("The greatest size of a frame, header included.")
    max_uncompressed_bytes: U32 = _doc("The greatest size of a frame's body once uncompressed.")
    max_in_flight: U32 = _doc("With this many requests unanswered, the broker stops reading.")
    features: tuple[str, ...] = _doc("The features that both sides have.")
    cluster_id: str = _doc("Names the data folder. It is the same after a restart.")
    software: str = _doc("The broker's name and release, for people.")


@_type(2)
@frozen
class Hello(Request[Welcome]):
    """The first message on every connection."""

    protocol: str = _doc("Always `tailrace`.", PROTOCOL_NAME)
    min_version: U16 = _doc("The oldest protocol version that the client speaks.", 1)
    max_version: U16 = _doc("The newest.", PROTOCOL_VERSION)
    features: tuple[str, ...] = _doc("Features that the client has. None are defined.", ())
    client_name: str = _doc("Shown in logs and in group descriptions.", "")
    user: str | None = _doc("Absent for an anonymous client.", None)
    password: str | None = _doc("The user's password.", None, secret=True)


@frozen
class Node:
    """A broker."""

    node_id: I32 = _doc("Unique in the cluster.")
    port: U16 = _doc("Its native port, or 0 with an empty host.")
    host: str = _doc("Empty means the address that this connection dialled.")


@frozen
class TopicRoute:
    """Where a topic's partitions are."""

    name: str = _doc("The topic's name.")
    topic_id: I64 = _doc("Never reused: a topic deleted and created again has a new id.")
    leaders: tuple[I32, ...] = _doc("The node id of each partition's leader, in partition order.")
    failure: Failure | None = _doc("If present, the id is 0 and there are no leaders.", None)


@_type(0x8003)
@frozen
class Routes(Message):
    """The cluster's nodes and the topics asked for."""

    nodes: tuple[Node, ...] = _doc("Every node.")
    topics: tuple[TopicRoute, ...] = _doc("In the order asked.")


@_type(3)
@frozen
class Metadata(Request[Routes]):
    """Find topics' ids, partition counts and leaders."""

    topics: tuple[str, ...] | None = _doc("Absent means every topic that the user may see.")
    create: bool = _doc("Create those that are missing, if the broker allows it.", False)


@frozen
class Setting:
    """A topic setting, written as on the command line."""

    name: str = _doc("Such as `retention_time`.")
    value: str | None = _doc("Such as `7d`. Absent returns the setting to its default.")


@_type(4)
@frozen
class CreateTopic(Request[Done]):
    """Create a topic."""

    name: str = _doc("1 to 249 of `A-Z a-z 0-9 . _ -`, and not `.` or `..`.")
    partitions: I32 | None = _doc("Absent means the broker's default.", None)
    settings: tuple[Setting, ...] = _doc("Those that differ from the defaults.", ())


@_type(5)
@frozen
class AlterTopic(Request[Done]):
    """Add partitions to a topic, change its settings, or both at once."""

    name: str = _doc("The topic.")
    partitions: I32 | None = _doc("The new total, which cannot be less than the present.", None)
    settings: tuple[Setting, ...] = _doc("Settings that are not named stay as they are.", ())


@_type(6)
@frozen
class DeleteTopic(Request[Done]):
    """Delete a topic, its records and every group's commits on it."""

    name: str = _doc("The topic.")


@frozen
class SettingState:
    """The value of a topic setting."""

    name: str = _doc("The setting.")
    value: str = _doc("Its value.")
    is_default: bool = _doc("True unless the topic sets it.")


@frozen
class PartitionState:
    """The extent of one partition."""

    partition: I32 = _doc("Its number.")
    leader: I32 = _doc("Its leader's node id.")
    log_start: I64 = _doc("The first offset that is kept.")
    high_watermark: I64 = _doc("Consumers see the offsets below this.")
    log_end: I64 = _doc("The offset that the next record will have.")
    size_bytes: I64 = _doc("The size of its segments.")
    segments: I32 = _doc("How many there are.")
    problems: tuple[str, ...] = _doc("Known damage and refused writes, for people.", ())


@_type(0x8007)
@frozen
class TopicState(Message):
    """A topic in full."""

    name: str = _doc("The topic.")
    topic_id: I64 = _doc("Its id.")
    settings: tuple[SettingState, ...] = _doc("Every setting.")
    partitions: tuple[PartitionState, ...] = _doc("In partition order.")


@_type(7)
@frozen
class DescribeTopic(Request[TopicState]):
    """Ask for a topic's settings and the extent of its partitions."""

    name: str = _doc("The topic.")


@_type(8)
@frozen
class DeleteRecords(Request[Done]):
    """Move a partition's log start forward."""

    topic_id: I64 = _doc("The topic.")
    partition: I32 = _doc("The partition.")
    before: I64 = _doc("The new log start, at most the high watermark.")


@_type(0x8009)
@frozen
class ProducerId(Message):
    """An identity for idempotent produce."""

    producer_id: I64 = _doc("Never issued again, across restarts too.")


@_type(9)
@frozen
class NewProducer(Request[ProducerId]):
    """Ask for a producer id."""


@frozen
class ProduceBatch:
    """One frame for one partition."""

    topic_id: I64 = _doc("The topic.")
    partition: I32 = _doc("The partition.")
    oldest: bool = _doc("True if all the producer's earlier batches to this partition are settled.")
    frame: Blob = _doc("Exactly one native frame, with one or more records and no offset gaps.")


@frozen
class ProduceResult:
    """What became of one batch."""

    base_offset: I64 = _doc("The offset of its first record, or -1 with a failure.")
    failure: Failure | None = _doc("Absent if the batch is stored.", None)


@_type(0x800A)
@frozen
class Produced(Message):
    """The acknowledgement."""

    results: tuple[ProduceResult, ...] = _doc("One for each batch, in the order sent.")


@_type(10)
@frozen
class Produce(Request[Produced]):
    """Append batches. Those for one partition are appended in the order sent on the connection."""

    batches: tuple[ProduceBatch, ...] = _doc("A partition may appear more than once.")


@frozen
class PartitionId:
    """Names a partition."""

    topic_id: I64 = _doc("The topic.")
    partition: I32 = _doc("The partition.")


@frozen
class Position:
    """A place in a partition."""

    topic_id: I64 = _doc("The topic.")
    partition: I32 = _doc("The partition.")
    offset: I64 = _doc("The next offset to read.")
    epoch: I32 = _doc("The leader epoch of the frame last read, or -1.", NO_EPOCH)


@frozen
class FetchResult:
    """Frames from one partition, or why there are none."""

    topic_id: I64 = _doc("The topic.")
    partition: I32 = _doc("The partition.")
    offset: I64 = _doc("The position that this result answers. Skip records below it.")
    next_offset: I64 = _doc("Where to go on. With codes 50 to 53, where reading can resume.")
    high_watermark: I64 = _doc("The partition's high watermark, or -1 if unknown.")
    frames: Blob = _doc("Whole native frames, back to back. Empty with a failure.")
    failure: Failure | None = _doc("If present, the partition has left the fetch set.", None)


@_type(0x800B)
@frozen
class Fetched(Message):
    """Records. Each position in the fetch set has moved to its result's `next_offset`."""

    results: tuple[FetchResult, ...] = _doc("Only partitions that have frames or a failure.")


@_type(11)
@frozen
class Fetch(Request[Fetched]):
    """Change the connection's fetch set, then read from it.

    A fetch that is still waiting on the same connection is answered first, at once.
    """

    max_wait_ms: U32 = _doc("How long to wait if there is nothing to read.")
    max_bytes: U32 = _doc("For all frames, uncompressed. The first is sent whatever its size.")
    reset: bool = _doc("Empty the fetch set first.", False)
    drop: tuple[PartitionId, ...] = _doc("Then take these out of it.", ())
    seek: tuple[Position, ...] = _doc("Then add these, or move them.", ())


@frozen
class OffsetQuery:
    """Asks for one offset."""

    topic_id: I64 = _doc("The topic.")
    partition: I32 = _doc("The partition.")
    kind: U16 = _doc("0: the log start. 1: the high watermark. 2: by time.")
    timestamp: I64 = _doc("By time: find the first record dated at or after this.", 0)


@frozen
class OffsetResult:
    """The answer to one query."""

    offset: I64 = _doc("By time, the high watermark if no record is that late. -1 on failure.")
    epoch: I32 = _doc("The epoch to fetch or commit this offset with.")
    failure: Failure | None = _doc("Absent on success.", None)


@_type(0x800C)
@frozen
class Offsets(Message):
    """The offsets asked for."""

    results: tuple[OffsetResult, ...] = _doc("One for each query, in order.")


@_type(12)
@frozen
class ListOffsets(Request[Offsets]):
    """Find offsets by position or by time."""

    queries: tuple[OffsetQuery, ...] = _doc("The queries.")


@_type(0x800D)
@frozen
class Coordinator(Message):
    """Where to send a group's requests."""

    node: Node = _doc("The coordinator.")


@_type(13)
@frozen
class FindCoordinator(Request[Coordinator]):
    """Find the node that coordinates a group."""

    group: str = _doc("The group.")


@frozen
class Claim:
    """A partition that a member holds."""

    topic_id: I64 = _doc("The topic.")
    partition: I32 = _doc("The partition.")
    token: I64 = _doc("From its grant.")


@frozen
class Grant:
    """A partition that a member may hold."""

    topic_id: I64 = _doc("The topic.")
    partition: I32 = _doc("The partition.")
    token: I64 = _doc("Names this grant. A later grant has a greater one, across restarts too.")
    offset: I64 = _doc("For a token new to the member: the group's commit, or -1 if it has none.")
    epoch: I32 = _doc("The commit's epoch, or -1.")
    topic: str = _doc("The topic's name.")


@frozen
class Loss:
    """A claim that is void. The member drops the partition at once, without a commit."""

    claim: Claim = _doc("The claim.")
    reason: str = _doc("Why, for people.")


@_type(0x800E)
@frozen
class Assignment(Message):
    """Everything that a member may hold.

    A claim that is in neither list is being revoked: finish the work in hand, commit, then send
    a heartbeat without it.
    """

    version: I64 = _doc("Grows whenever the member's grants change.")
    grants: tuple[Grant, ...] = _doc("The whole set, not a difference.")
    losses: tuple[Loss, ...] = _doc("Those of the heartbeat's claims that are void.", ())


@_type(14)
@frozen
class Heartbeat(Request[Assignment]):
    """Join a group, stay in it, give partitions back, and wait for the assignment to change.

    A heartbeat of the same member that is still waiting is answered first, at once.
    """

    version: I64 = _doc("Of the last assignment applied, or 0 at first.")
    session_timeout_ms: U32 = _doc("Silence for this long removes the member.")
    processing_timeout_ms: U32 = _doc("The time allowed for one piece of work, or a revocation.")
    busy_ms: U32 = _doc("How long the application has been on its present work. 0 if idle.")
    max_wait_ms: U32 = _doc("How long to wait for a change. At most a third of the session.")
    group: str = _doc("The group.")
    member_id: str = _doc("Chosen at random by the member, and kept for its life.")
    topics: tuple[str, ...] = _doc("The topics that it reads.")
    claims: tuple[Claim, ...] = _doc("Every partition that it holds, having applied `version`.")


@frozen
class CommitOffset:
    """A member's progress in one partition."""

    position: Position = _doc("The first offset that is not done.")
    token: I64 = _doc("Of the grant under which the records were fetched.")


@_type(0x800F)
@frozen
class Committed(Message):
    """The commits that were accepted are on disk."""

    failures: tuple[Failure | None, ...] = _doc("One for each offset, in order. Absent if stored.")


@_type(15)
@frozen
class Commit(Request[Committed]):
    """Store a member's progress."""

    group: str = _doc("The group.")
    member_id: str = _doc("The member.")
    offsets: tuple[CommitOffset, ...] = _doc("The offsets.")


@_type(16)
@frozen
class Leave(Request[Done]):
    """Leave a group and give back every partition. Commit first."""

    group: str = _doc("The group.")
    member_id: str = _doc("The member.")


@frozen
class GroupSummary:
    """A group in brief."""

    name: str = _doc("The group.")
    protocol: str = _doc("`native` or `kafka`. Empty if it has no members.")
    state: str = _doc("`empty`, `stable` or `rebalancing`.")
    members: I32 = _doc("How many members it has.")
    lag: I64 | None = _doc("The sum over its commits. Absent if it has none.")


@_type(0x8011)
@frozen
class GroupList(Message):
    """The groups that the user may see."""

    groups: tuple[GroupSummary, ...] = _doc("In order of name.")


@_type(17)
@frozen
class ListGroups(Request[GroupList]):
    """List the groups that have members or commits."""


@frozen
class MemberState:
    """A member of a group."""

    member_id: str = _doc("Its id.")
    client_name: str = _doc("From its handshake.")
    address: str = _doc("Where it connects from.")
    topics: tuple[str, ...] = _doc("The topics that it reads.")


@frozen
class GroupPartition:
    """A group's place in a partition that it holds or has a commit on."""

    topic: str = _doc("The topic's name.")
    partition: I32 = _doc("The partition.")
    log_start: I64 = _doc("Its log start.")
    high_watermark: I64 = _doc("Its high watermark.")
    committed: I64 | None = _doc("Absent if there is no commit.")
    lag: I64 | None = _doc("Offsets that are kept and not committed. Absent without a commit.")
    member_id: str | None = _doc("Its owner, if any.")


@frozen
class Rebalance:
    """Why partitions began to move."""

    time: I64 = _doc("When, in milliseconds since 1970.")
    reason: str = _doc("Why, for people.")


@_type(0x8012)
@frozen
class GroupState(Message):
    """A group in full."""

    summary: GroupSummary = _doc("As in the list of groups.")
    members: tuple[MemberState, ...] = _doc("Its members.")
    partitions: tuple[GroupPartition, ...] = _doc("In order of topic and partition.")
    rebalances: tuple[Rebalance, ...] = _doc("The latest since the broker started, oldest first.")


@_type(18)
@frozen
class DescribeGroup(Request[GroupState]):
    """Ask for a group's members, commits and lag."""

    group: str = _doc("The group.")


@_type(19)
@frozen
class SeekGroup(Request[Done]):
    """Set the commits of a group that has no members, creating it if need be."""

    group: str = _doc("The group.")
    positions: tuple[Position, ...] = _doc("Each from the log start to the high watermark.")


@_type(20)
@frozen
class DeleteGroup(Request[Done]):
    """Delete the commits of a group that has no members."""

    group: str = _doc("The group.")
