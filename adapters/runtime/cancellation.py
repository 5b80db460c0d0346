"""Cancels the app's code in the way that its event loop has taught it to expect.

A cancel scope cancels every `await` until its block is left. Code written for trio knows that. Code written for asyncio
expects to be cancelled once, and then to `await` in its `finally` blocks: that is how a transaction is rolled back, a
connection goes back to its pool, and a subprocess is reaped.

So on asyncio a job gets a task of its own, inside two scopes. The outer one delivers the cancellation, and so respects
anyio's shields. As soon as it has, the inner one shields the job from any more, until its time to wind up is over.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import anyio

from perdure.storage.loops import asyncio_loop
from perdure.storage.outcome import Outcome

T = TypeVar("T")

WIND_UP_SECONDS = 5.0
"""After this, each `await` of a job that has been cancelled is cancelled too."""


async def cancelled_once(job: Callable[..., Awaitable[T]], *args: Any) -> T:
    """`await job(*args)`. A job that returns or fails in spite of being cancelled does so here too."""
    if not asyncio_loop():
        return await job(*args)
    task = _Job(job, args)
    try:
        await task.ended.wait()
    except asyncio.CancelledError:
        await task.wind_up()
        if isinstance(task.outcome.error, asyncio.CancelledError):
            task.outcome.error = None  # its traceback leads back here
            raise
    return task.outcome.unwrap()


class _Job(asyncio.Task[None], Generic[T]):
    def __init__(self, job: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> None:
        self.outcome = Outcome[T]()
        self.ended = asyncio.Event()
        self._outer = anyio.CancelScope()
        self._inner = anyio.CancelScope()
        self._has_time = True
        super().__init__(self._run(job, args))
        self.add_done_callback(self._end)

    def cancel(self, msg: Any = None) -> bool:
        self._inner.shield = self._outer.cancel_called and self._has_time
        return super().cancel(msg)

    async def wind_up(self) -> None:
        self._outer.cancel()
        with anyio.move_on_after(WIND_UP_SECONDS, shield=True):
            await self.ended.wait()
        self._has_time = False
        self._inner.shield = False
        with anyio.CancelScope(shield=True):
            await self.ended.wait()

    async def _run(self, job: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> None:
        with self._outer, self._inner:
            try:
                self.outcome.value = await job(*args)
            except BaseException as error:  # a task that raised `SystemExit` would stop the loop
                self.outcome.error = error

    def _end(self, _: object) -> None:
        if self.cancelled():  # before its first step, by a loop that is closing
            self.outcome.error = asyncio.CancelledError()
        self.ended.set()
