"""Group requests one at a time: joining, fencing, commits and administration."""

from compat import differences
from compat.brokers import error
from compat.comparison import compared
from tests.support.daemon import wait_until
from tests.support.kafka_wire import joining


def state_of(broker, group):
    described = broker.group(group)
    return described.group_state, described.protocol_type, len(described.members)


def wait_for_members(broker, group, count):
    wait_until(lambda: len(broker.group(group).members) == count, f"{count} members")


def naming(group, joined):
    return {"group_id": group, "member_id": joined.member_id, "generation_id": joined.generation_id}


def role(joined):
    return (
        error(joined),
        joined.generation_id,
        joined.leader == joined.member_id,
        len(joined.members),
    )


def leave(broker, group, **member):
    reply = broker.wire.ask("LeaveGroup", group_id=group, members=[member])
    return error(reply), [error(each) for each in reply.members]


def attempts(broker, topic, member):
    """The answers to a heartbeat, a commit and a sync, each sent as `member`."""
    commit = {
        "generation_id_or_member_epoch": member["generation_id"],
        "topics": [{"name": topic, "partitions": [{"committed_offset": 1}]}],
    }
    return (
        error(broker.wire.ask("Heartbeat", **member)),
        error(broker.wire.ask("OffsetCommit", **member, **commit).topics[0].partitions[0]),
        error(broker.wire.ask("SyncGroup", **member)),
    )


@compared(differences.LONG_NAME, differences.SHORT_SESSION)
def test_joins_that_are_refused(broker):
    changes = {
        "no member id": {},
        "an invented member id": {"member_id": "invented"},
        "no group id": {"group_id": ""},
        "a long group id": {"group_id": broker.name.ljust(300, "g")},
        "an odd group id": {"group_id": f"{broker.name} /../é<b>"},
        "a session of 1 ms": {"session_timeout": 1},
        "a session of 1 s": {"session_timeout": 1000},
        "a session of 1 h": {"session_timeout": 3_600_000},
        "no assignors": {"protocols": []},
        "no protocol type": {"protocol_type": ""},
    }
    for label, change in changes.items():
        yield label, error(broker.wire.ask("JoinGroup", **joining(broker.fresh("group")) | change))

    group = broker.fresh("group")
    member = broker.wire.settle(group)
    changes = {
        "another protocol type": {"protocol_type": "connect"},
        "another assignor": {"protocols": [{"name": "other", "metadata": b""}]},
        "an invented id in a live group": {"member_id": "invented"},
    }
    for label, change in changes.items():
        yield label, error(broker.wire.ask("JoinGroup", 3, **joining(group) | change))
    yield "the member is undisturbed", error(broker.wire.ask("Heartbeat", **member))


@compared(differences.GENERATIONS, differences.UNNAMED_ASSIGNOR)
def test_a_rebalance_step_by_step(broker):
    wire, other = broker.wire, broker.connect()
    topic, group = broker.topic(), broker.fresh("group")
    yield "before anyone", state_of(broker, group)
    first = wire.settle(group)
    yield "one member", (first["generation_id"], state_of(broker, group))

    other.send("JoinGroup", 3, **joining(group))
    wait_for_members(broker, group, 2)
    yield "a second joins", state_of(broker, group)
    yield "the first, meanwhile", attempts(broker, topic, first)

    leader = wire.ask("JoinGroup", **joining(group, member_id=first["member_id"]))
    follower = other.receive()
    yield "both have joined", (role(leader), role(follower), state_of(broker, group))
    old, first, second = first, naming(group, leader), naming(group, follower)
    yield "a heartbeat before the assignment", error(wire.ask("Heartbeat", **first))
    yield "a commit before the assignment", wire.commit(topic, 1, **first).name
    wrong = {"protocol_type": "consumer", "protocol_name": "other"}
    yield "a sync with another assignor", error(wire.ask("SyncGroup", 5, **first, **wrong))

    other.send("SyncGroup", **second)
    shares = [{"member_id": second["member_id"], "assignment": b"all"}]
    mine = wire.ask("SyncGroup", **first, assignments=shares).assignment
    yield "assignments", (mine, other.receive().assignment, state_of(broker, group))
    yield "the present generation", attempts(broker, topic, second)
    yield "the past generation", attempts(broker, topic, old)
    yield "a future generation", attempts(broker, topic, first | {"generation_id": 9})
    yield "a stranger", attempts(broker, topic, first | {"member_id": "invented"})
    yield "a missing group", attempts(broker, topic, first | {"group_id": broker.fresh("missing")})
    yield "a sync that names no assignor", error(wire.ask("SyncGroup", 5, **first))
    yield "a commit from outside", wire.commit(topic, 1, group).name
    again = other.ask("JoinGroup", **joining(group, member_id=second["member_id"]))
    yield "a follower joins again, unchanged", (role(again), state_of(broker, group))

    yield "a stranger leaves", leave(broker, group, member_id="invented")
    yield "leaving a missing group", leave(broker, broker.fresh("missing"), member_id="invented")
    yield "the leader leaves", leave(broker, group, member_id=first["member_id"])
    yield "the leader, afterwards", attempts(broker, topic, first)
    heir = other.ask("JoinGroup", **joining(group, member_id=second["member_id"]))
    yield "the follower takes over", role(heir)
    leave(broker, group, member_id=second["member_id"])
    yield "everyone has left", state_of(broker, group)
    yield "the last member, afterwards", attempts(broker, topic, naming(group, heir))
    yield "the generation of a newcomer", wire.join(group).generation_id


@compared()
def test_members_that_fall_silent_are_removed(broker):
    topic, silent_group, slow_group = broker.topic(), broker.fresh("group"), broker.fresh("group")
    silent = broker.wire.settle(silent_group, session_timeout=6000)
    broker.wire.commit(topic, 5, **silent)

    slow = broker.wire.settle(slow_group, rebalance_timeout=3000)
    yield "a join that another ignores", role(broker.wire.join(slow_group, rebalance_timeout=3000))
    yield "the one that ignored it", attempts(broker, topic, slow)

    wait_for_members(broker, silent_group, 0)
    yield "past its session timeout", attempts(broker, topic, silent)
    yield "its commit", broker.wire.committed(topic, silent_group).committed_offset


@compared(differences.CHANGED_TOPICS)
def test_static_members(broker):
    wire, topic, group = broker.wire, broker.topic(), broker.fresh("group")
    static = {"group_instance_id": "a"}
    old = wire.settle(group, **static) | static
    yield "described", [each.group_instance_id for each in broker.group(group).members]

    back = wire.ask("JoinGroup", **joining(group, **static))
    new = naming(group, back) | static
    yield "it comes back", (role(back), state_of(broker, group))
    yield "its assignment", wire.ask("SyncGroup", **new).assignment
    yield "its new self", attempts(broker, topic, new)
    yield "its old self", attempts(broker, topic, old)
    yield "its old self joins", error(wire.ask("JoinGroup", **joining(group) | old))
    yield "its old self leaves", leave(broker, group, member_id=old["member_id"], **static)
    yield "an unknown instance", attempts(broker, topic, new | {"group_instance_id": "b"})

    changed = wire.ask("JoinGroup", **joining(group, topics=("u",), **static))
    yield "it comes back with other topics", changed.generation_id
    yield "an unknown instance is removed", leave(broker, group, group_instance_id="b")
    yield "it is removed", (leave(broker, group, **static), state_of(broker, group))


@compared(differences.NEGATIVE_COMMIT, differences.EMPTY_NAME, differences.COMMITS_ALONE)
def test_commits(broker):
    wire, topic, group = broker.wire, broker.topic(2), broker.fresh("group")

    def stored(topic=topic, group=group):
        commit = wire.committed(topic, group)
        return (
            error(commit),
            commit.committed_offset,
            commit.committed_leader_epoch,
            commit.metadata,
        )

    def commit(offset, **more):
        return wire.commit(topic, offset, group, **more).name, stored()

    yield "none yet", stored()
    yield "past the end", commit(50, committed_metadata="é", committed_leader_epoch=0)
    yield "backward", commit(10, committed_metadata=None)
    yield "4096 bytes of metadata", commit(11, committed_metadata="m" * 4096)
    yield "4097 bytes of metadata", commit(12, committed_metadata="m" * 4097)
    yield "4096 accents of metadata", commit(13, committed_metadata="é" * 4096)[0]
    yield "offset -1", commit(-1)
    yield "offset -2", commit(-2)
    yield "a missing partition", commit(1, partition_index=2)[0]
    missing = broker.fresh("missing")
    yield "a missing topic", (wire.commit(missing, 1, group).name, stored(missing))
    yield "no group id", wire.commit(topic, 1, "").name

    commit(7), commit(8, partition_index=1)
    asked = [{"group_id": name, "topics": None} for name in (group, missing)]
    for label, each in zip(
        ("all", "none"), wire.ask("OffsetFetch", groups=asked).groups, strict=True
    ):
        offsets = {p.partition_index: p.committed_offset for t in each.topics for p in t.partitions}
        yield f"{label} of a group", (error(each), offsets)
    yield "a group of commits alone", state_of(broker, group)


@compared(differences.FORGOTTEN)
def test_administering_groups(broker):
    wire, read, unread = broker.wire, broker.topic(), broker.topic()
    live, idle, missing = broker.fresh("group"), broker.fresh("group"), broker.fresh("missing")
    member = wire.settle(live, topics=(read,))
    gone = wire.settle(idle, topics=(read,))
    for topic in (read, unread):
        wire.commit(topic, 5, **member), wire.commit(topic, 5, **gone)
    leave(broker, idle, member_id=gone["member_id"])

    def listed(*states):
        groups = wire.ask("ListGroups", states_filter=states).groups
        ours = [each for each in groups if each.group_id in (live, idle)]
        return sorted((each.group_id, each.protocol_type, each.group_state) for each in ours)

    def forget(group, topic):
        topics = [{"name": topic, "partitions": [{"partition_index": 0}]}]
        reply = wire.ask("OffsetDelete", group_id=group, topics=topics)
        errors = [error(each) for topic in reply.topics for each in topic.partitions]
        return error(reply), errors, wire.committed(topic, group).committed_offset

    def delete(group):
        return error(wire.ask("DeleteGroups", groups_names=[group]).results[0])

    for states in [(), ("Stable",), ("empty",), ("Stable", "Empty"), ("nonsense",)]:
        yield f"list {states}", listed(*states)
    yield "forget a topic in use", forget(live, read)
    yield "forget a topic not in use", forget(live, unread)
    yield "forget a missing topic", forget(live, missing)
    yield "forget in an idle group", forget(idle, read)
    yield "forget in a missing group", forget(missing, read)
    yield "delete a live group", delete(live)
    yield "delete a missing group", delete(missing)
    yield "delete an idle group", (delete(idle), state_of(broker, idle), listed())
    yield "its commit", wire.committed(unread, idle).committed_offset
    unused = broker.fresh("group")
    leave(broker, unused, member_id=wire.settle(unused)["member_id"])
    yield "delete an unused group", delete(unused)
