"""Calls one tool's function, of whatever kind: sync in a thread, async, or an async generator."""

import inspect
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import anyio

from perdure.adapters.runtime.cancellation import cancelled_once
from perdure.adapters.runtime.faults import is_fault
from perdure.adapters.runtime.host import Host
from perdure.adapters.tools import show_progress
from perdure.core import events as e
from perdure.core.inputs import Report
from perdure.core.state.records import CallKey
from perdure.core.text import dumps, loads, mend

CLEAN_UP_SECONDS = 0.25
"""How long an async tool has to wind up after its timeout, before the turn goes on without it."""


class RaisedInThread(Exception):
    """Carries whatever a thread raised, as its cause, so that the loop cannot take it for a cancellation of its own."""


def as_json(value: object) -> Any:
    """A tool has had its effect by now, so an output that is not JSON must not turn it into a failure."""
    from pydantic_core import to_jsonable_python  # not at import: start-up time is recovery time

    with suppress(Exception):
        return loads(dumps(to_jsonable_python(value, fallback=str, bytes_mode="base64", inf_nan_mode="null")))
    with suppress(Exception):
        return mend(repr(value))
    return f"The call succeeded, but its output, of type {type(value).__name__}, cannot be shown."


async def invoke(host: Host, key: CallKey, function: "partial[Any]", timeout: float | None) -> Any:
    """The function's output. The caller cancels this at the timeout."""
    runs_on_the_loop = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function.func)
    done = anyio.Event()
    if timeout is not None:
        deadline = anyio.current_time() + timeout + (CLEAN_UP_SECONDS if runs_on_the_loop else 0)
        host.process.spawn("tool timeout", _report_overrun, host, key, deadline, done)
    try:
        result = function() if runs_on_the_loop else await _in_thread(host, function)
        return await cancelled_once(_output_of, host, key, result)
    except BaseException as error:
        if is_fault(error) and not isinstance(error, RaisedInThread):
            # A clean-up that fails after a timeout or a stop says nothing about whether the effect happened.
            await anyio.lowlevel.checkpoint_if_cancelled()
        raise
    finally:
        done.set()


async def _report_overrun(host: Host, key: CallKey, deadline: float, done: anyio.Event) -> None:
    """Work that cannot be cancelled outlasts its timeout. The turn goes on, and its result is reported late."""
    with anyio.CancelScope(deadline=deadline):
        await done.wait()
    if not done.is_set():
        host.handle(e.ToolEnded(host.process.now(), key, Report("timeout"), final=False))


async def _output_of(host: Host, key: CallKey, result: Any) -> Any:
    async def show(output: Any) -> None:
        host.handle(e.ToolYielded(host.process.now(), key, as_json(output)))
        await host.settled()

    show_progress.set(show)
    if inspect.isawaitable(result):
        return await result
    if not inspect.isasyncgen(result):
        return result
    output = None
    async with aclosing(result):
        async for output in result:
            await show(output)
    return output


async def _in_thread(host: Host, function: Callable[[], Any]) -> Any:
    """A stop or a timeout ends the wait for a thread, but not a thread that has begun."""
    done = anyio.Event()
    outputs: list[Any] = []
    errors: list[BaseException] = []

    def call() -> None:
        try:
            outputs.append(function())
        except BaseException as error:
            errors.append(error)

    async def thread() -> None:  # a task of the process's, so that only a shutdown abandons it
        try:
            own = anyio.CapacityLimiter(1)  # it has its place under `process.threads` already
            await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=own)
        except RuntimeError as error:  # the system has no thread to give
            errors.append(error)
        finally:
            done.set()

    async with host.process.threads:
        await anyio.lowlevel.checkpoint_if_cancelled()
        host.process.spawn("tool thread", thread)
        with anyio.CancelScope(shield=True):
            await done.wait()
    if errors:
        raise RaisedInThread from errors.pop()  # its traceback leads back to the list
    if not outputs:
        await anyio.sleep_forever()  # the node is shutting down, and cancels this
    return outputs[0]
