"""Runs the tool calls that the core starts, and reports how each ends."""

import contextvars
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import anyio
from attrs import evolve
from msgspec import Struct, field

from perdure.adapters.hooks import call_hook
from perdure.adapters.runtime.faults import is_fault, wrong_loop
from perdure.adapters.runtime.host import Host, named
from perdure.adapters.runtime.invocation import RaisedInThread, as_json, invoke
from perdure.adapters.runtime.outcomes import may_have_taken_effect
from perdure.adapters.runtime.running_call import RunningCall, effect_call
from perdure.adapters.runtime.settings import TurnSettings
from perdure.adapters.telemetry import log_exception, root_of
from perdure.adapters.tools import OutcomeUnknown, Tool, ToolContext, ToolError, Wait, bind
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.inputs import Report
from perdure.core.model import ToolCall
from perdure.core.state.records import Call, CallKey, Result, Submitted
from perdure.core.text import mend
from perdure.core.turn import terms
from perdure.core.turn.results import INTERRUPTED


class _Refused(Exception):
    """The tool was not called."""


class _Effect(Struct):
    """A side effect that a producer or a tool is waiting for."""

    tool: Tool
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    settled: anyio.Event = field(default_factory=anyio.Event)
    result: Result | None = None


class ToolRuns:
    def __init__(self, host: Host, settings: TurnSettings, flush: Callable[[], None]) -> None:
        self._host = host
        self._settings = settings
        self._flush = flush
        self._scopes: dict[CallKey, anyio.CancelScope] = {}
        self._tickets = itertools.count(1)
        self._effects: dict[int, _Effect] = {}

    @property
    def running(self) -> bool:
        return bool(self._scopes)

    # Asking

    async def planned(self, asked: ToolCall, turn: Submitted) -> Call:
        """A call that the model made, with the terms on which it may run."""
        tools = await self._settings.tools(turn)
        call = Call(asked.id, asked.name, asked.arguments)
        tool_terms = await self._terms(tools.get(call.name), call, turn)
        return terms.assign(call, tool_terms, tools, turn)

    async def _terms(self, tool: Tool | None, call: Call, turn: Submitted) -> terms.ToolTerms | None:
        if tool is None:
            return None
        try:
            arguments = tool.validate(call.arguments)
            gated = tool.needs_approval
            if callable(gated):
                gated = await call_hook(gated, **bind(gated, arguments, self._context(turn, call, "")))
            return terms.ToolTerms(
                client=tool.client,
                idempotent=tool.idempotent,
                has_effect=tool.has_effect,
                reconcilable=tool.reconcile is not None,
                needs_approval=bool(gated),
                wait_timeout=tool.wait_timeout,
            )
        except ToolError as error:
            return terms.ToolTerms(invalid=str(error))
        except Exception as error:  # from a validator or `needs_approval`: asking the model again would not mend it
            log_exception("checking a call failed", error, **named(self._host, turn.turn), tool=call.name)
            return terms.ToolTerms(invalid=f"Not run: checking the call failed with {type(error).__name__}.")

    async def effect(self, attempt: str, tool: Tool, arguments: Mapping[str, Any], call_id: str) -> Any:
        """`Turn.run_tool`."""
        call = effect_call(tool, arguments, call_id)
        return await self._through_ledger(tool, lambda now, ticket: e.EffectWanted(now, attempt, ticket, call))

    async def _inner_step(self, key: CallKey, tool: Tool, call: Call) -> Any:
        return await self._through_ledger(tool, lambda now, ticket: e.InnerCallWanted(now, key, ticket, call))

    async def _through_ledger(self, tool: Tool, wanted: Callable[[float, int], e.Event]) -> Any:
        ticket = next(self._tickets)
        effect = _Effect(tool)
        self._effects[ticket] = effect
        try:
            self._flush()
            self._host.handle(wanted(self._host.process.now(), ticket))
            await effect.settled.wait()
        finally:
            del self._effects[ticket]
        assert effect.result
        if effect.result.kind == "ok":
            return as_json(effect.result.output)  # a copy, so that the caller cannot change the ledger
        raise (OutcomeUnknown if effect.result.kind == "unknown" else ToolError)(effect.result.error)

    # Commands

    def settle(self, command: c.SettleEffect) -> None:
        effect = self._effects.get(command.ticket)
        if effect:
            effect.result = command.result
            effect.settled.set()

    def start(self, command: c.RunTool) -> None:
        effect = self._effects.get(command.ticket or 0)
        scope = anyio.CancelScope()
        self._scopes[command.key] = scope
        # A side effect outlives the attempt that asked for it, but sees the same context variables.
        context = effect.context if effect else contextvars.copy_context()
        context.run(self._host.spawn, "tool", self._run, command, effect, scope)

    def cancel(self, key: CallKey) -> None:
        if key in self._scopes:
            self._scopes[key].cancel()

    # Running

    async def _run(self, command: c.RunTool, effect: _Effect | None, scope: anyio.CancelScope) -> None:
        report: Report | Wait = Report("cancelled")
        try:
            with self._host.spans.tool(command).current() as work:
                with scope:
                    await anyio.lowlevel.checkpoint_if_cancelled()
                    report = await self._report(command, effect)
                if isinstance(report, Report):
                    work.reported(report)
        finally:
            if self._scopes.get(command.key) is scope:
                del self._scopes[command.key]
        now = self._host.process.now()
        if isinstance(report, Wait):
            self._host.handle(
                e.ToolDeferred(
                    now, command.key, report.timeout, report.child, report.task, report.harmless, work.traceparent
                )
            )
        else:
            self._host.handle(e.ToolEnded(now, command.key, report))

    async def _report(self, command: c.RunTool, effect: _Effect | None) -> Report | Wait:
        was_called = False
        try:
            tool = effect.tool if effect else await self._tool_for(command)
            function = self._bound(command, tool)
            was_called = True
            with anyio.move_on_after(tool.timeout):
                output = await invoke(self._host, command.key, function, tool.timeout)
                return self._report_of(command, output)
            return Report("timeout")
        except _Refused as refusal:
            return Report("refused", error=str(refusal))
        except RaisedInThread as raised:
            return self._failure(command, raised.__cause__ or raised, was_called=True)
        except BaseException as error:
            if not is_fault(error):
                raise
            return self._failure(command, error, was_called=was_called)

    def _report_of(self, command: c.RunTool, output: Any) -> Report | Wait:
        if isinstance(output, Report):  # an exactly-once tool's `reconcile`, which can also prove a failure
            return output
        if not isinstance(output, Wait):
            return Report("missing") if command.reconcile and output is None else Report("ok", as_json(output))
        if output.child and not self._host.serves(output.child):
            raise ToolError("Not run: a sub-agent must be among the `tools` of an agent, so that every node has it.")
        if command.ticket is None:
            return output
        if output.child:
            raise ToolError("Not run: a sub-agent is a model's tool, and cannot be run with run_tool.")
        return Report("unknown", detail="A tool that is run with run_tool cannot wait.")

    async def _tool_for(self, command: c.RunTool) -> Tool:
        if command.ticket is not None:
            raise _Refused(INTERRUPTED)  # the producer stopped waiting before the start was committed
        tool = (await self._settings.tools(command.turn)).get(command.call.name)
        if command.inherited or tool is None:
            objection = terms.objection(command, await self._terms(tool, command.call, command.turn))
            if objection:
                raise _Refused(objection)
        assert tool
        return tool

    def _bound(self, command: c.RunTool, tool: Tool) -> "partial[Any]":
        function = tool.reconcile if command.reconcile else tool.function
        assert function
        running = RunningCall(self._host, command.key, partial(self._inner_step, command.key))
        context = evolve(self._context(command.turn, command.call, command.idempotency_key), call=running)
        return partial(function, **bind(function, tool.validate(command.call.arguments), context))

    def _failure(self, command: c.RunTool, raised: BaseException, *, was_called: bool) -> Report:
        error = root_of(raised)
        answer_was_lost = not command.call.idempotent and may_have_taken_effect(raised)
        detail = mend(f"{type(error).__name__}: {error}")
        if not isinstance(error, ToolError):
            log_exception("tool failed", error, **named(self._host, command.key.turn), tool=command.call.name)
        tells_outcome = terms.failure_is_the_outcome(command, was_called=was_called)
        if not tells_outcome or answer_was_lost or isinstance(error, OutcomeUnknown):
            return Report("unknown", detail=detail)
        if isinstance(error, ToolError):
            return Report("error", error=mend(str(error)))
        shown = wrong_loop(error, "The tool") or f"The tool failed with {type(error).__name__}."
        return Report("error", error=shown, detail=detail)

    def _context(self, turn: Submitted, call: Call, idempotency_key: str) -> ToolContext:
        resources = self._host.process.resources.get(self._host.agent.name)
        return ToolContext(idempotency_key, *self._host.key, turn.turn, call.id, turn.caller, turn.fields, resources)
