import anyio
import pytest
import trio
import trio.testing

from perdure.adapters.models.pacing import SLOTS_PER_SECOND, Pacer


async def test_a_sleeper_wakes_within_a_slot_of_its_deadline(autojump_clock):
    lateness = []

    async def sleep(deadline):
        await Pacer.current().reach(deadline)
        lateness.append(trio.current_time() - deadline)

    async with trio.open_nursery() as nursery:
        for n in range(1000):
            nursery.start_soon(sleep, n * 0.0007)
    assert min(lateness) >= 0 and max(lateness) <= 1.001 / SLOTS_PER_SECOND


async def test_the_sleepers_of_a_slot_share_one_timer(mock_clock):
    async with trio.open_nursery() as nursery:
        for n in range(100):
            nursery.start_soon(Pacer.current().reach, 1.001 + n / 1e5)
        await trio.testing.wait_all_tasks_blocked()
        awaited = [[frame.f_code.co_name for frame, _ in task.iter_await_frames()] for task in nursery.child_tasks]
        assert sum("sleep_until" in names for names in awaited) == 1
        mock_clock.jump(2)


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_cancelling_the_timers_holder_neither_strands_the_others_nor_wakes_them_early(backend):
    async def main():
        deadline, holder = anyio.current_time() + 0.1, anyio.CancelScope()

        async def hold():
            with holder:
                await Pacer.current().reach(deadline)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(hold)
            await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint()
            holder.cancel()
            await Pacer.current().reach(deadline)
            assert anyio.current_time() >= deadline - 1e-6

    anyio.run(main, backend=backend)
    anyio.run(main, backend=backend)
