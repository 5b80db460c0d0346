"""Calls between the server, which is on trio, and the app, which is on asyncio unless it asks for trio.

The app is everything behind the ASGI interface: the routes, the runtime, and so all of the user's code. A request
crosses over once, and crosses back only to wait for its connection. Frames do not cross at all: both loops share one
thread, and writing to a link is a plain function.

A call that is cancelled cancels its other half, and waits for that to end.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from typing import Any, Literal, TypeAlias, TypeVar

import anyio
import trio

from perdure.storage.guest import Guest
from perdure.storage.outcome import Outcome

T = TypeVar("T")
Loop: TypeAlias = Literal["asyncio", "trio"]

LEFTOVER_SECONDS = 1.0
"""How long the tasks that an app leaves behind have to end, once they are cancelled."""


class Bridge:
    """For an app on trio, where there is nothing to cross."""

    async def to_app(self, job: Callable[..., Awaitable[T]], *args: Any) -> T:
        return await job(*args)

    async def to_server(self, job: Callable[..., Awaitable[T]], *args: Any) -> T:
        return await job(*args)


class _AsyncioBridge(Bridge):
    def __init__(self, guest: Guest, nursery: trio.Nursery) -> None:
        self._guest = guest
        self._nursery = nursery

    async def to_app(self, job: Callable[..., Awaitable[T]], *args: Any) -> T:
        outcome = Outcome[T]()
        done = trio.Event()
        scopes: list[anyio.CancelScope] = []

        async def run() -> None:
            try:
                with anyio.CancelScope() as scope:
                    scopes.append(scope)
                    outcome.value = await job(*args)
            except BaseException as error:
                outcome.error = error
            done.set()

        task = self._guest.loop.create_task(run())
        self._guest.wake()
        try:
            await done.wait()
        except trio.Cancelled:
            task.get_loop().call_soon(lambda: scopes[0].cancel())  # this runs after the task's first step
            self._guest.wake()
            with trio.CancelScope(shield=True):
                await done.wait()
            if outcome.error is None:
                raise
        return outcome.unwrap()

    async def to_server(self, job: Callable[..., Awaitable[T]], *args: Any) -> T:
        outcome = Outcome[T]()
        done = asyncio.Event()
        scope = trio.CancelScope(shield=True)

        async def run() -> None:
            try:
                with scope:
                    outcome.value = await job(*args)
            except Exception as error:
                outcome.error = error
            done.set()
            self._guest.wake()

        self._nursery.start_soon(run)
        try:
            await done.wait()
        except asyncio.CancelledError:
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await done.wait()
            raise
        return outcome.unwrap()


@asynccontextmanager
async def open_bridge(loop: Loop) -> AsyncIterator[Bridge]:
    if loop == "trio":
        yield Bridge()
        return
    with closing(Guest()) as guest:
        async with trio.open_nursery() as nursery:
            bridge = _AsyncioBridge(guest, nursery)
            try:
                yield bridge
            finally:
                with trio.CancelScope(shield=True):
                    await bridge.to_app(_end_leftovers)


async def _end_leftovers() -> None:
    """What `asyncio.run` does at its end, but with a limit."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=LEFTOVER_SECONDS)
    with anyio.move_on_after(LEFTOVER_SECONDS):
        await asyncio.get_running_loop().shutdown_asyncgens()
