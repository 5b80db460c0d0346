"""The asyncio event loop on which asyncpg runs: the caller's own, or a guest of trio.

A loop in a second thread would starve whenever trio is busy. The guest runs in trio's thread: it stops where its
selector would block, and a trio task waits on the selector's descriptor in its place.
"""

import asyncio
import math
import selectors
from collections.abc import Coroutine
from typing import Any, TypeVar

import trio

T = TypeVar("T")


class HostLoop:
    """For a caller that is on asyncio already."""

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run it to its end, even if the caller is cancelled."""
        task = asyncio.ensure_future(work)
        # If the caller has gone, nobody asks for its error, and asyncio would print that.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    async def run_at_once(self, work: Coroutine[Any, Any, T]) -> T:
        """Run it in the caller's task, which saves three passes of the loop. It is cancelled with the caller."""
        return await work

    def close(self) -> None:
        pass


class _Selector(selectors.DefaultSelector):
    loop: asyncio.AbstractEventLoop
    idle_for = math.inf

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(0)
        if not ready and timeout != 0:
            self.idle_for = math.inf if timeout is None else timeout
            self.loop.stop()
        return ready


class GuestLoop:
    def __init__(self) -> None:
        self._selector = _Selector()
        self._loop = asyncio.SelectorEventLoop(self._selector)
        self._selector.loop = self._loop
        self._waiting = trio.CancelScope()
        # A system task, because the loop must go on while its user is cancelled and cleaning up.
        trio.lowlevel.spawn_system_task(self._drive, name="perdure-postgres")

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run asyncio code to its end, even if the caller is cancelled."""
        done = trio.Event()

        def finish(task: asyncio.Task[T]) -> None:
            if not task.cancelled():
                task.exception()  # or asyncio would log it, if the caller has gone
            done.set()

        task = self._loop.create_task(work)
        task.add_done_callback(finish)
        self._step()  # so that a query is sent now, not after every other trio task has had its turn
        await done.wait()
        return task.result()

    run_at_once = run

    def close(self) -> None:
        self._step()
        trio.lowlevel.notify_closing(self._selector.fileno())
        self._loop.close()

    def _step(self) -> None:
        self._loop.run_forever()
        self._waiting.deadline = trio.current_time() + self._selector.idle_for

    async def _drive(self) -> None:
        while not self._loop.is_closed():
            with trio.CancelScope() as self._waiting:
                self._step()
                try:
                    await trio.lowlevel.wait_readable(self._selector.fileno())
                except trio.ClosedResourceError:
                    return
