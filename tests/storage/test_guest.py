import asyncio
import socket
from contextlib import closing, contextmanager

import trio
import trio.testing

from perdure.adapters.trio_server.bridge import open_bridge
from perdure.storage.guest import ROUNDS, Guest


def on_the_guest(job):
    async def main():
        with trio.fail_after(30):
            async with open_bridge("asyncio") as bridge:
                return await bridge.to_app(job, bridge)

    return trio.run(main)


@contextmanager
def always_readable(call):
    loop = asyncio.get_running_loop()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.send(b"x")
        loop.add_reader(ours, call)
        try:
            yield
        finally:
            loop.remove_reader(ours)


def test_tasks_hand_work_on_before_more_is_read_but_not_for_ever():
    async def job(bridge):
        reads = []
        with always_readable(lambda: reads.append(None)):
            for _ in range(20 * ROUNDS):
                await asyncio.sleep(0)
        return len(reads)

    assert 10 <= on_the_guest(job) <= 10 * ROUNDS


def test_a_task_that_never_waits_does_not_starve_trio():
    async def job(bridge):
        nap = asyncio.create_task(bridge.to_server(trio.sleep, 0.01))
        rounds = 0
        while not nap.done():
            await asyncio.sleep(0)
            rounds += 1
        return rounds

    assert on_the_guest(job) > ROUNDS


def test_the_loop_rests_after_trios_clock_has_jumped():
    clock = trio.testing.MockClock(rate=1)

    async def main():
        with closing(Guest()) as guest:
            guest.loop.call_later(30, print)
            guest.step()
            clock.jump(60)
            with trio.fail_after(10):
                await trio.testing.wait_all_tasks_blocked(cushion=0.01)
            assert trio.lowlevel.current_statistics().seconds_to_next_deadline > 20

    trio.run(main, clock=clock)
