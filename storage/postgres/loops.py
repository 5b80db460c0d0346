"""The asyncio event loop on which asyncpg runs: the caller's own, or a guest of trio."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import trio

from perdure.storage.guest import Guest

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


class GuestLoop:
    """For a caller on trio."""

    def __init__(self) -> None:
        self._guest = Guest()

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run asyncio code to its end, even if the caller is cancelled."""
        done = trio.Event()

        def finish(task: asyncio.Task[T]) -> None:
            if not task.cancelled():
                task.exception()  # or asyncio would log it, if the caller has gone
            done.set()

        task = self._guest.loop.create_task(work)
        task.add_done_callback(finish)
        self._guest.step()  # so that a query is sent now, not after every other trio task has had its turn
        await done.wait()
        return task.result()

    run_at_once = run

    def close(self) -> None:
        self._guest.step()  # so that the connections that were just closed let go of their sockets
        self._guest.close()
