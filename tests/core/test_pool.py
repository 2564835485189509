import trio
from trio.testing import wait_all_tasks_blocked

from tailrace_broker.core.pool import BufferPool

MIB = 1 << 20


async def test_a_released_buffer_is_used_again():
    pool = BufferPool(8 * MIB)
    with await pool.lease(100_000) as first:
        first.view[:4] = b"used"
    with await pool.lease(110_000) as second:
        assert (second.view[:4], len(second.view)) == (b"used", 110_000)
    second.release()
    assert pool.used_bytes == 0


async def test_large_leases_leave_room_for_small_ones_which_also_go_first():
    pool, order = BufferPool(8 * MIB), []

    async def wait_for(size):
        with await pool.lease(size):
            order.append(size)

    held = await pool.lease(4 * MIB)
    async with trio.open_nursery() as nursery:
        for size in (4 * MIB, 3 * MIB, MIB):
            nursery.start_soon(wait_for, size)
            await wait_all_tasks_blocked()
        assert order == [MIB]
        held.release()
    assert order == [MIB, 3 * MIB, 4 * MIB]


async def test_a_cancelled_wait_takes_nothing(autojump_clock):
    pool = BufferPool(MIB)
    with await pool.lease(MIB), trio.move_on_after(5):
        await pool.lease(MIB)
    assert (pool.used_bytes, pool.waiting) == (0, 0)


async def test_a_stalled_peer_is_cut_off_only_when_memory_is_wanted(autojump_clock):
    pool = BufferPool(MIB)
    held = await pool.lease(MIB)
    pool.stalls["peer"] = trio.current_time(), lambda reason: held.release()
    await trio.sleep(1000)
    assert pool.used_bytes == MIB
    assert len((await pool.lease(100)).view) == 100


async def test_a_reader_is_given_less_as_memory_runs_short():
    pool = BufferPool(64 * MIB)
    sizes = [len((await pool.lease_up_to(4 * MIB)).view) for _ in range(20)]
    assert sizes[0] == 4 * MIB > MIB > sizes[-1]
    assert pool.used_bytes < pool.limit_bytes
