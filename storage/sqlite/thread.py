"""The store's own thread. It is in no pool, so a tool that blocks can never delay a commit."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

import anyio
import anyio.lowlevel

from perdure.storage.loops import asyncio_loop

T = TypeVar("T")

NUDGE = 0.002
"""How often a waiting caller hands the GIL to the thread, in seconds."""


class StoreThread:
    """Runs jobs one at a time, in the order given. A job runs to its end even if its caller is cancelled."""

    def __init__(self) -> None:
        self._call_soon: Callable[[Callable[[], None]], object]
        loop = asyncio_loop()
        if loop:
            self._call_soon = loop.call_soon_threadsafe
        else:
            import trio

            self._call_soon = trio.lowlevel.current_trio_token().run_sync_soon
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._latest: anyio.Event | None = None
        threading.Thread(target=self._work, name="perdure-sqlite", daemon=True).start()

    async def run(self, job: Callable[[], T]) -> T:
        done = anyio.Event()
        outcome: Future[T] = Future()

        def perform() -> None:
            try:
                outcome.set_result(job())
            except Exception as error:
                outcome.set_exception(error)
            with suppress(RuntimeError):  # the event loop has ended
                self._call_soon(done.set)

        self._jobs.put(perform)
        previous = self._latest
        self._latest = done
        if previous and not previous.is_set():
            await previous.wait()  # so that only the first caller in line nudges
        while True:
            with anyio.move_on_after(NUDGE):
                await done.wait()
                break
            # A loop that never idles drops the GIL at each poll, too briefly for the thread to take it, and each
            # drop restarts the interpreter's timer for a forced switch. Without this the thread can wait for minutes.
            if not outcome.done():
                time.sleep(1e-5)
        return outcome.result()

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
            del job  # or an idle thread would keep the last rows alive


class NoThread:
    """Runs jobs in the caller: a store in memory never waits, and a thread would only slow it."""

    async def run(self, job: Callable[[], T]) -> T:
        try:
            return job()
        finally:
            await anyio.lowlevel.checkpoint()

    def stop(self) -> None:
        pass
