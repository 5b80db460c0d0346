"""Calls a function whenever a descriptor is readable or a deadline comes, on asyncio or trio.

A waker belongs to no request, so it runs in nobody's scope or context. On asyncio it needs no task either, which
saves most of the cost of each call.
"""

import asyncio
import contextvars
import math
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Protocol

import anyio
import sniffio

from perdure.storage.loops import asyncio_loop


class Waker(Protocol):
    def call_by(self, deadline: float) -> None:
        """Replace the deadline, which is on `time.monotonic`."""

    def stop(self) -> None:
        """After this the descriptor may be closed."""


def waker(descriptor: int, call: Callable[[], None]) -> Waker:
    """`call` must not raise, and ends by setting the next deadline or stopping the waker."""
    loop = asyncio_loop()
    return _OnAsyncio(loop, descriptor, call) if loop else _OnTrio(descriptor, call)


class _OnAsyncio:
    def __init__(self, loop: asyncio.AbstractEventLoop, descriptor: int, call: Callable[[], None]) -> None:
        self._loop = loop
        self._descriptor = descriptor
        self._call = call
        self._deadline = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._context = contextvars.Context()
        self._context.run(sniffio.current_async_library_cvar.set, "asyncio")  # or anyio would look for a task
        self._context.copy().run(loop.add_reader, descriptor, call)

    def call_by(self, deadline: float) -> None:
        if deadline == self._deadline:
            return
        self._deadline = deadline
        if self._timer:
            self._timer.cancel()
        if deadline < math.inf:
            self._timer = self._loop.call_later(deadline - monotonic(), self._ring, context=self._context)

    def stop(self) -> None:
        self.call_by(math.inf)
        self._loop.remove_reader(self._descriptor)

    def _ring(self) -> None:
        self._deadline = math.inf
        self._call()


class _OnTrio:
    def __init__(self, descriptor: int, call: Callable[[], None]) -> None:
        import trio

        self._descriptor = descriptor
        self._call = call
        self._sleep = anyio.CancelScope()
        self._stopped = False
        trio.lowlevel.spawn_system_task(self._run, name="reading providers")

    def call_by(self, deadline: float) -> None:
        self._sleep.deadline = anyio.current_time() + deadline - monotonic()

    def stop(self) -> None:
        self._stopped = True
        anyio.notify_closing(self._descriptor)

    async def _run(self) -> None:
        while not self._stopped:
            with self._sleep, suppress(anyio.ClosedResourceError):
                await anyio.wait_readable(self._descriptor)
            self._sleep = anyio.CancelScope()
            if not self._stopped:
                self._call()
