"""The faulty disk does all that its fault model says, so that the torture means something."""

import pytest

from tests.support.faulty_disk import Crash, FaultyDisk

SYNCED, FIRST, SECOND = b"s" * 100, b"a" * 600, b"b" * 600


def with_file(seed):
    disk = FaultyDisk(seed)
    file = disk.open("/f", "create")
    file.write([SYNCED], 0)
    file.sync()
    disk.sync_folder("/")
    return disk, file


def test_a_power_cut_drops_tears_and_reorders_writes_but_keeps_what_was_synced():
    seen = set()
    for seed in range(300):
        disk, file = with_file(seed)
        file.write([FIRST], 100)
        file.write([SECOND], 700)
        disk.kill()
        assert disk.content("/f") == SYNCED + FIRST + SECOND
        disk.power_cut()
        content = disk.content("/f")
        assert content.startswith(SYNCED)
        seen.add((content[100:700] == FIRST, b"a" * 12 in content, content[700:] == SECOND))
    assert {(False, False, False), (False, True, False), (False, True, True)} <= seen


def test_a_power_cut_keeps_any_subset_of_a_folders_changes():
    seen = set()
    for seed in range(100):
        disk, _ = with_file(seed)
        disk.open("/new", "create").sync()
        disk.rename("/f", "/g")
        disk.power_cut()
        seen.add(" ".join(sorted(disk.names("/"))))
    assert seen == {"f", "g", "f new", "g new"}


def test_after_a_failed_sync_the_cache_lies_and_a_second_sync_does_not_help():
    outcomes = set()
    for seed in range(20):
        disk, file = with_file(seed)
        file.write([FIRST], 100)
        disk.fail_once("sync")
        with pytest.raises(OSError):
            file.sync()
        file.sync()
        assert disk.content("/f") == SYNCED + FIRST
        disk.evict()
        outcomes.add(disk.content("/f") == SYNCED + FIRST)
    assert outcomes == {True, False}


def test_a_full_disk_writes_short_and_then_refuses():
    disk, file = with_file(0)
    disk.free_bytes = 10
    assert file.write([FIRST], 100) == 10
    with pytest.raises(OSError, match="No space"):
        file.write([FIRST], 110)


def test_an_ended_process_can_do_nothing_more():
    disk, file = with_file(0)
    disk.crash_after(1)
    file.size()
    for call in (file.sync, lambda: disk.remove("/f")):
        with pytest.raises(Crash):
            call()
