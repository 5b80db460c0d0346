"""Runs the tool calls that the core starts, and reports how each ends."""

import asyncio
import contextvars
import inspect
import itertools
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
import msgspec
from attrs import Factory, define

from perdure.adapters.hooks import call_hook
from perdure.adapters.models.model import ModelError
from perdure.adapters.telemetry import log_exception, root_of
from perdure.adapters.tools import OutcomeUnknown, Tool, ToolContext, ToolError, bind, json_object
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.inputs import Report
from perdure.core.model import ToolCall
from perdure.core.state.records import Call, CallKey, Result, Submitted
from perdure.core.text import dumps, loads, mend

if TYPE_CHECKING:
    from perdure.adapters.runtime.attempts import Attempts
    from perdure.adapters.runtime.room import Room

NEEDS_ASYNCIO = (
    "{what} needs asyncio, and `perdure serve` runs on trio. "
    "Serve the agent with the ASGI app, perdure.adapters.App, under uvicorn."
)
CLEAN_UP_SECONDS = 0.25
"""How long an async tool has to wind up after its timeout, before the turn goes on without it."""
_ASYNCIO_SIGNS = ("no running event loop", "no current event loop", "trio.run received unrecognized yield")

_tickets = itertools.count(1)


def is_fault(error: BaseException) -> bool:
    """Whether a user's code failed. A `sys.exit`, or another task's cancellation, must not stop the node."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_fault, error.exceptions))
    if type(error).__module__ == "asyncio.exceptions" and isinstance(error, anyio.get_cancelled_exc_class()):
        task = asyncio.current_task()
        return task is not None and not task.cancelling()
    return not isinstance(error, (anyio.get_cancelled_exc_class(), KeyboardInterrupt, GeneratorExit))


def needs_asyncio(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError | TypeError) or not any(sign in str(error) for sign in _ASYNCIO_SIGNS):
        return False
    return getattr(anyio.get_cancelled_exc_class(), "__module__", "").startswith("trio")


def as_json(value: object) -> Any:
    """A tool has had its effect by now, so an output that is not JSON must not turn it into a failure."""
    from pydantic_core import to_jsonable_python

    with suppress(Exception):
        return loads(dumps(to_jsonable_python(value, fallback=str, bytes_mode="base64", inf_nan_mode="null")))
    with suppress(Exception):
        return mend(repr(value))
    return f"The call succeeded, but its output, of type {type(value).__name__}, cannot be shown."


class _RaisedInThread(Exception):
    """Carries whatever a thread raised, as its cause, so that the loop cannot take it for a cancellation of its own."""


@define
class _Effect:
    tool: Tool
    context: contextvars.Context = Factory(contextvars.copy_context)
    settled: anyio.Event = Factory(anyio.Event)
    result: Result | None = None


class ToolRuns:
    def __init__(self, room: "Room", attempts: "Attempts") -> None:
        self._room = room
        self._attempts = attempts
        self._scopes: dict[CallKey, anyio.CancelScope] = {}
        self._effects: dict[int, _Effect] = {}

    async def terms(self, call: ToolCall, turn: Submitted) -> Call:
        """Who runs a call that the model made, and on what terms."""
        tools = (await self._attempts.settings(turn)).tools
        terms = Call(call.id, call.name, call.arguments)
        try:
            if tool := tools.get(call.name):
                arguments = tool.validate(call.arguments)
                gated = tool.needs_approval
                if callable(gated):
                    gated = await call_hook(gated, **bind(gated, arguments, self._context(turn, terms, "")))
                terms.runner, terms.approval = "client" if tool.client else "server", "needed" if gated else ""
                terms.idempotent, terms.reconcilable = tool.idempotent, tool.reconcile is not None
            elif any(given["name"] == call.name for given in turn.client_tools):
                json_object(call.arguments)
                terms.runner = "client"
            else:
                known = ", ".join([*tools, *(given["name"] for given in turn.client_tools)]) or "none"
                raise ToolError(f"There is no tool named {mend(call.name)[:64]!r}. The tools are: {known}.")
        except ToolError as error:
            terms.invalid = str(error)
        except Exception as error:  # from a validator or `needs_approval`: asking the model again would not mend it
            log_exception("checking a call failed", error, **self._room.named(turn.turn), tool=call.name)
            terms.invalid = f"Not run: checking the call failed with {type(error).__name__}."
        return terms

    async def effect(self, attempt: str, tool: Tool, arguments: Mapping[str, Any], call_id: str) -> Any:
        """`Turn.run_tool`."""
        if not isinstance(tool, Tool) or tool.needs_approval or tool.client:
            raise ModelError("turn.run_tool takes a @tool that runs on the server and needs no approval.")
        canonical = msgspec.json.encode(as_json(dict(arguments)), order="sorted").decode()
        tool.validate(canonical)
        call = Call(call_id, tool.name, canonical, idempotent=tool.idempotent, reconcilable=tool.reconcile is not None)
        ticket = next(_tickets)
        effect = self._effects[ticket] = _Effect(tool)
        try:
            self._attempts.flush()
            self._room.handle(e.EffectWanted(self._room.node.now(), attempt, ticket, call))
            await effect.settled.wait()
        finally:
            del self._effects[ticket]
        assert effect.result
        if effect.result.kind == "ok":
            return as_json(effect.result.output)  # a copy, so that the caller cannot change the ledger
        raise (OutcomeUnknown if effect.result.kind == "unknown" else ToolError)(effect.result.error)

    def settle(self, command: c.SettleEffect) -> None:
        if effect := self._effects.get(command.ticket):
            effect.result = command.result
            effect.settled.set()

    def start(self, command: c.RunTool) -> None:
        effect = self._effects.get(command.ticket or 0)
        scope = self._scopes[command.key] = anyio.CancelScope()
        # A side effect outlives the attempt that asked for it, but sees the same context variables.
        context = effect.context if effect else contextvars.copy_context()
        self._room.pins += 1
        context.run(self._room.node.spawn, "tool", self._run, command, effect.tool if effect else None, scope)

    def cancel(self, key: CallKey) -> None:
        if scope := self._scopes.get(key):
            scope.cancel()

    async def _run(self, command: c.RunTool, tool: Tool | None, scope: anyio.CancelScope) -> None:
        room, report = self._room, Report("cancelled")
        try:
            with scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                report = await self._outcome(command, tool)
            room.handle(e.ToolEnded(room.node.now(), command.key, report))
        finally:
            if self._scopes.get(command.key) is scope:
                del self._scopes[command.key]
            room.unpin()

    async def _outcome(self, command: c.RunTool, tool: Tool | None) -> Report:
        call = command.call
        try:
            if command.ticket is None:
                tool = (await self._attempts.settings(command.turn)).tools.get(call.name)
            function = tool and (tool.reconcile if command.reconcile else tool.function)
            if tool is None or function is None:
                raise ToolError(f"Not run: the tool {call.name!r} is no longer available.")
            context = self._context(command.turn, call, command.idempotency_key)
            invoke = partial(function, **bind(function, tool.validate(call.arguments), context))
            with anyio.move_on_after(tool.timeout):
                output = await self._invoke(command, invoke, tool.timeout)
                return Report("missing") if command.reconcile and output is None else Report("ok", as_json(output))
            return Report("timeout")
        except _RaisedInThread as raised:
            return self._failure(command, root_of(raised.__cause__ or raised))
        except BaseException as error:
            if not is_fault(error):
                raise
            return self._failure(command, root_of(error))

    async def _invoke(self, command: c.RunTool, invoke: "partial[Any]", timeout: float | None) -> Any:
        in_place = inspect.iscoroutinefunction(invoke) or inspect.isasyncgenfunction(invoke.func)
        done = anyio.Event()
        if timeout is not None:
            deadline = anyio.current_time() + timeout + (CLEAN_UP_SECONDS if in_place else 0)
            self._room.node.spawn("tool timeout", self._report_overrun, command.key, deadline, done)
        try:
            return await self._awaited(command.key, invoke() if in_place else await self._in_thread(invoke))
        except BaseException as error:
            if is_fault(error) and not isinstance(error, _RaisedInThread):
                # A clean-up that fails after a timeout or a stop says nothing about whether the effect happened.
                await anyio.lowlevel.checkpoint_if_cancelled()
            raise
        finally:
            done.set()

    async def _report_overrun(self, key: CallKey, deadline: float, done: anyio.Event) -> None:
        """Work that cannot be cancelled outlasts its timeout. The turn goes on, and its result is reported late."""
        with anyio.CancelScope(deadline=deadline):
            await done.wait()
        if not done.is_set():
            self._room.handle(e.ToolEnded(self._room.node.now(), key, Report("timeout"), final=False))

    async def _awaited(self, key: CallKey, result: Any) -> Any:
        if inspect.isawaitable(result):
            return await result
        if not inspect.isasyncgen(result):
            return result
        room, output = self._room, None
        async with aclosing(result):
            async for output in result:
                room.handle(e.ToolYielded(room.node.now(), key, as_json(output)))
                await room.settled()
        return output

    async def _in_thread(self, invoke: Callable[[], Any]) -> Any:
        """A stop or a timeout ends the wait for a thread, but not a thread that has begun."""
        node, done = self._room.node, anyio.Event()
        outcome: list[Any] = []

        def caught() -> list[Any]:
            try:
                return [invoke(), None]
            except BaseException as error:
                return [None, error]

        async def thread() -> None:  # a task of the node's, so that only a shutdown abandons it
            try:
                own = anyio.CapacityLimiter(1)  # it has its place under `node.threads` already
                outcome.extend(await anyio.to_thread.run_sync(caught, abandon_on_cancel=True, limiter=own))
            except RuntimeError as error:  # the system has no thread to give
                outcome.extend([None, error])
            finally:
                done.set()

        async with node.threads:
            await anyio.lowlevel.checkpoint_if_cancelled()
            node.spawn("tool thread", thread)
            with anyio.CancelScope(shield=True):
                await done.wait()
        if not outcome:
            await anyio.sleep_forever()  # the node is shutting down, and cancels this
        if outcome[1] is not None:
            raise _RaisedInThread from outcome[1]
        return outcome[0]

    def _failure(self, command: c.RunTool, error: BaseException) -> Report:
        detail = mend(f"{type(error).__name__}: {error}")
        if not isinstance(error, ToolError):
            log_exception("tool failed", error, **self._room.named(command.key.turn), tool=command.call.name)
        if command.reconcile or isinstance(error, OutcomeUnknown):
            return Report("unknown", detail=detail)
        if isinstance(error, ToolError):
            return Report("error", error=mend(str(error)))
        if needs_asyncio(error):
            return Report("error", error=NEEDS_ASYNCIO.format(what="The tool"), detail=detail)
        return Report("error", error=f"The tool failed with {type(error).__name__}.", detail=detail)

    def _context(self, turn: Submitted, call: Call, idempotency_key: str) -> ToolContext:
        return ToolContext(idempotency_key, *self._room.key, turn.turn, call.id, turn.caller, turn.fields)
