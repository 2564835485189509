"""Topics and groups through the client, in every style."""

import pickle

import pytest

import tailrace
from tests.support.client_styles import commits, drain, fill, in_every_style, numbered


@in_every_style
async def test_a_topic_from_creation_to_deletion(client, topic):
    async def setting(name):
        return next(s for s in (await client.describe_topic(topic)).settings if s.name == name)

    await client.create_topic(topic, partitions=2, settings={"retention_bytes": 10**9})
    await client.create_topic(topic, partitions=9, exist_ok=True)
    with pytest.raises(tailrace.TopicExists, match=topic):
        await client.create_topic(topic)
    assert tailrace.TopicSummary(topic, 2) in await client.list_topics()
    assert not (await setting("retention_bytes")).is_default

    await client.alter_topic(topic, partitions=3, settings={"retention_bytes": None})
    assert len((await client.describe_topic(topic)).partitions) == 3
    assert (await setting("retention_bytes")).is_default
    with pytest.raises(tailrace.BrokerError, match="retension") as refused:
        await client.alter_topic(topic, settings={"retension": "1d"})
    assert refused.value.code == "INVALID_SETTING"

    await client.delete_topic(topic)
    await client.delete_topic(topic, missing_ok=True)
    with pytest.raises(tailrace.UnknownTopic):
        await client.delete_topic(topic)


@in_every_style
async def test_a_group_is_moved_and_deleted_only_while_it_has_no_members(client, topic, group):
    await fill(client, topic, numbered(10), partitions=2)
    assert await client.seek_group(group, topic, "latest") == {0: 10, 1: 10}
    assert await client.seek_group(group, topic, "earliest", dry_run=True) == {0: 0, 1: 0}
    assert await client.seek_group(group, topic, -3, partitions=[1]) == {1: 7}
    assert await commits(client, group) == [10, 7]
    assert [g.lag for g in await client.list_groups() if g.name == group] == [3]

    async with client.consumer(topic, group=group):
        assert len((await client.describe_group(group)).members) == 1
        with pytest.raises(tailrace.GroupActive):
            await client.seek_group(group, topic, 0)
        with pytest.raises(tailrace.GroupActive):
            await client.delete_group(group)
    assert len(await drain(client, topic, group=group)) == 3

    await client.delete_group(group)
    with pytest.raises(tailrace.UnknownGroup, match=group):
        await client.describe_group(group)


@pytest.mark.parametrize(
    "error",
    [
        tailrace.UnknownTopic("gone", "UNKNOWN_TOPIC"),
        tailrace.OffsetsLost("gone", "orders", 1, 2, 3),
        tailrace.DeliveryError("gone", "unknown", ()),
    ],
)
def test_errors_cross_between_processes_with_their_fields(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "gone", vars(error))
