"""The store's own thread. It is in no pool, so a tool that blocks can never delay a commit.

Going back to the event loop and being woken from it costs about as much as a small commit to a fast disk. So while
jobs are quick, their caller waits for them in place. A slow disk, a large group or a busy loop makes them slow, and the
loop then goes on with its other work meanwhile.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Literal, TypeAlias, TypeVar

import anyio
import anyio.lowlevel

from perdure.storage.loops import asyncio_loop
from perdure.storage.outcome import Outcome

T = TypeVar("T")
Kind: TypeAlias = Literal["commit", "claim", "read"]
"""The jobs that a send waits for."""

NUDGE = 0.002
"""How often a waiting caller hands the GIL to the thread, in seconds."""
IDLE_NUDGE = 0.01
"""The same while the loop is idle, when the thread waits only for the disk."""
QUICK = 0.002
"""The longest that a job may hold up the event loop, in seconds."""


class _Call(Outcome[T]):
    wake: Callable[[], None] | None = None

    def __init__(self, job: Callable[[], T], kind: Kind | None) -> None:
        self.job = job
        self.kind = kind
        self.running = threading.Lock()
        """Held until the job has ended."""
        self.running.acquire()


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
        self._calls: SimpleQueue[_Call[Any] | None] = SimpleQueue()
        self._quick: set[Kind] = set()
        self._latest: anyio.Event | None = None
        threading.Thread(target=self._work, name="perdure-sqlite", daemon=True).start()

    async def run(self, job: Callable[[], T], kind: Kind | None = None) -> T:
        """If the last job of this kind was quick, the caller waits in place, for `QUICK` seconds at most."""
        call = _Call(job, kind)
        is_free = self._latest is None or self._latest.is_set()
        expects_quick = is_free and kind in self._quick
        self._calls.put(call)
        if expects_quick and call.running.acquire(timeout=QUICK):
            await anyio.lowlevel.checkpoint()
        else:
            await self._wait_on_the_loop(call)
        return call.unwrap()

    async def _wait_on_the_loop(self, call: _Call[Any]) -> None:
        done = anyio.Event()
        call.wake = done.set
        if not call.running.locked():  # the thread may have finished too soon to see `wake`
            self._call_soon(done.set)
        previous = self._latest
        self._latest = done
        if previous and not previous.is_set():
            await previous.wait()  # so that only the first caller in line nudges
        pause = NUDGE
        while True:
            cpu_before = time.thread_time()
            with anyio.move_on_after(pause):
                await done.wait()
                return
            # A loop that never idles drops the GIL at each poll, too briefly for the thread to take it, and each
            # drop restarts the interpreter's timer for a forced switch. Without this the thread can wait for minutes.
            if call.running.locked():
                time.sleep(1e-5)
            loop_was_busy = time.thread_time() - cpu_before > NUDGE / 2
            pause = NUDGE if loop_was_busy else IDLE_NUDGE

    def stop(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        for call in iter(self._calls.get, None):
            self._perform(call)
            del call  # or an idle thread would keep the last rows alive

    def _perform(self, call: _Call[Any]) -> None:
        began = time.monotonic()
        try:
            call.value = call.job()
        except Exception as error:
            call.error = error
        if call.kind and time.monotonic() - began < QUICK:
            self._quick.add(call.kind)
        elif call.kind:
            self._quick.discard(call.kind)
        call.running.release()
        if call.wake:
            with suppress(RuntimeError):  # the event loop has ended
                self._call_soon(call.wake)


class NoThread:
    """Runs jobs in the caller: a store in memory never waits, and a thread would only slow it."""

    async def run(self, job: Callable[[], T], kind: Kind | None = None) -> T:
        try:
            return job()
        finally:
            await anyio.lowlevel.checkpoint()

    def stop(self) -> None:
        pass
