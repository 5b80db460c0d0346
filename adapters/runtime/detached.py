"""Holds a context open in a task of its own.

A task group must be left by the task that entered it, and nothing may yield from inside one. Generators and test
fixtures cannot promise either.
"""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import anyio

from perdure.storage.loops import asyncio_loop


@asynccontextmanager
async def detached(context: AbstractAsyncContextManager[object]) -> AsyncIterator[None]:
    """If the block is cancelled, so is `context`. If `context` fails, the block is cancelled and that is raised."""
    scope = anyio.CancelScope()
    entered = anyio.Event()
    leave = anyio.Event()
    gone = anyio.Event()
    errors: list[Exception] = []
    holder = asyncio.current_task() if asyncio_loop() else None
    interrupted = False

    async def hold() -> None:
        nonlocal interrupted
        try:
            with scope:
                async with context:
                    entered.set()
                    await leave.wait()
        except Exception as error:
            errors.append(error)
            if holder and entered.is_set() and not leave.is_set():
                interrupted = holder.cancel()
        finally:
            entered.set()
            gone.set()

    task = _start(hold)
    try:
        await entered.wait()
        if not errors:
            yield
        leave.set()
        await gone.wait()
    except asyncio.CancelledError:
        if not (holder and interrupted) or holder.uncancel():
            raise
    finally:
        scope.cancel()
        with anyio.CancelScope(shield=True):
            await gone.wait()
        del task
    if errors:
        raise errors[0]


def _start(job: Callable[[], Coroutine[Any, Any, None]]) -> object:
    if asyncio_loop():
        return asyncio.create_task(job())
    import trio

    return trio.lowlevel.spawn_system_task(job, context=contextvars.copy_context())
