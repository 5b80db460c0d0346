"""The agent's tools, one of each kind. They wait for the world's steps, and tell the oracles what they did."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from functools import partial

import trio
from attrs import evolve

from perdure.adapters import OutcomeUnknown, Tool, ToolContext, ToolError, tool
from perdure.core.inputs import Report
from tests.simulation.loop import block_thread, machine
from tests.simulation.oracles.calls import Effect, inner_name
from tests.simulation.oracles.tape import Violation
from tests.simulation.scenario import AGENT

TOOL_TIMEOUT = 10.0


@contextmanager
def _running(context: ToolContext) -> Iterator[None]:
    process = machine.get()
    place = context.conversation, process.link.epochs.get((AGENT, context.conversation))
    process.tools.append(place)
    try:
        with process.watched():
            calls = process.audits[context.conversation].calls
            calls.tool_started(context.turn, context.call_id, context.idempotency_key)
            limit = process.scenario.limit
            if limit and place[1] and process.tools.count(place) > limit:
                raise Violation(0, f"more than {limit} tools run at once")
        yield
    finally:
        process.tools.remove(place)


async def _work(job: str, context: ToolContext, *, idempotent: bool) -> str:
    """One step takes effect, and another returns."""
    process = machine.get()
    audit = process.audits[context.conversation]
    if await process.pauses.wait("work", [("refuse",)] * 2) == ("refuse",):
        audit.calls.tool_failed(context.turn, context.call_id)
        raise ToolError("It did not work.")
    with process.watched():
        process.counts["tool: run again"] += (context.turn, job) in audit.calls.effects
        audit.calls.took_effect(context.turn, context.call_id, job, Effect(context.idempotency_key, idempotent))
    await process.pauses.wait("work")
    return "done"


def _returning(output: str, context: ToolContext) -> str:
    machine.get().returned.append((context.conversation, context.turn, context.call_id))
    return output


async def _cancellable_work(job: str, context: ToolContext, *, idempotent: bool) -> str:
    process = machine.get()
    with _running(context):
        try:
            return _returning(await _work(job, context, idempotent=idempotent), context)
        except trio.Cancelled:
            if process.scenario.slow_to_cancel:
                with trio.CancelScope(shield=True):
                    await process.pauses.wait("work")
            raise


async def _once(job: str, context: ToolContext) -> str:
    return await _cancellable_work(job, context, idempotent=False)


async def _repeatable(job: str, context: ToolContext) -> str:
    return await _cancellable_work(job, context, idempotent=True)


async def _sized(job: str, size: int, context: ToolContext) -> str:
    return await _cancellable_work(job, context, idempotent=True)


async def _outside(job: str, context: ToolContext) -> object:
    with _running(context):
        await _work(job, context, idempotent=False)
    return context.wait(timeout=30.0)


async def _streaming(job: str, context: ToolContext) -> AsyncGenerator[str, None]:
    with _running(context):
        while await machine.get().pauses.wait("work", [("report",)] * 2) == ("report",):
            yield "so far"
        output = await _work(job, context, idempotent=False)
    yield output
    _returning(output, context)


def _threaded(job: str, context: ToolContext) -> str:
    async def work() -> str:
        began = trio.current_time()
        with _running(context):
            output = await _work(job, context, idempotent=False)
        machine.get().counts["tool: thread lingered"] += trio.current_time() > began + TOOL_TIMEOUT
        return _returning(output, context)

    return block_thread(work)


async def _reconcile(job: str, context: ToolContext) -> str | None:
    process = machine.get()
    with _running(context):
        process.counts["tool: reconciled"] += 1
        await process.pauses.wait("work")
        return "found" if (context.turn, job) in process.audits[context.conversation].calls.effects else None


# Inner steps


@tool(timeout=TOOL_TIMEOUT)
async def inner(job: str, within: str, context: ToolContext) -> str:
    """It runs in its caller's slot, so it does not count towards the limit."""
    process = machine.get()
    context = evolve(context, call_id=inner_name(within, job))
    with process.watched():
        calls = process.audits[context.conversation].calls
        calls.tool_started(context.turn, context.call_id, context.idempotency_key)
    return _returning(await _work(job, context, idempotent=False), context)


async def _stepped(job: str, context: ToolContext) -> str:
    """Idempotent only through its two inner steps. It goes on past one that failed, so no call repeats the other."""
    process = machine.get()
    calls = process.audits[context.conversation].calls
    with _running(context):
        for step in (f"{job}a", f"{job}b"):
            was_done = (context.turn, step) in calls.effects
            try:
                output = await context.run_tool(inner, {"job": step, "within": context.idempotency_key})
            except OutcomeUnknown:
                raise
            except ToolError:
                continue
            with process.watched():
                calls.step_returned(context.turn, inner_name(context.idempotency_key, step), output)
            process.counts[f"inner step: {'skipped' if was_done else 'run'}"] += 1
        await process.pauses.wait("work")
    return _returning("done", context)


# Exactly once. `Calls.commits` stands for the app's database.


class _ExactlyOnce(Tool):
    has_effect = True


async def _committing(job: str, context: ToolContext) -> str:
    process = machine.get()
    calls = process.audits[context.conversation].calls
    with _running(context):
        await process.pauses.wait("work")
        if context.idempotency_key not in calls.commits:
            calls.commits[context.idempotency_key] = True
            with process.watched():
                calls.took_effect(context.turn, context.call_id, job, Effect(context.idempotency_key, idempotent=False))
        await process.pauses.wait("work")
    if not calls.commits[context.idempotency_key]:
        raise ToolError("It wrote nothing.")
    return _returning("done", context)


async def _stop_committing(context: ToolContext) -> Report:
    process = machine.get()
    calls = process.audits[context.conversation].calls
    await process.pauses.wait("work")
    stands = calls.commits.setdefault(context.idempotency_key, False)
    process.counts[f"stop: met a commit that {'stands' if stands else 'was prevented'}"] += 1
    return Report("ok", "done") if stands else Report("error", error="It wrote nothing.")


def _tools(*changed: Tool, without: str = "") -> dict[str, Tool]:
    return {tool.name: tool for tool in (*_FIRST_TOOLS, *changed) if tool.name != without}


_tool = partial(tool, timeout=TOOL_TIMEOUT)
_FIRST_TOOLS = (
    _tool(name="plain")(_once),
    _tool(name="idempotent", idempotent=True)(_repeatable),
    _tool(name="reconciled", reconcile=_reconcile)(_once),
    _tool(name="streaming")(_streaming),
    _tool(name="outside")(_outside),
    _tool(name="thread")(_threaded),
    _tool(name="stepped", idempotent=True)(_stepped),
    _ExactlyOnce(_committing, name="committing", idempotent=True, timeout=None, reconcile=_stop_committing),
    _tool(name="gated", needs_approval=True)(_once),
    _tool(name="approved")(_once),  # what a producer runs once it has the approval
    _tool(name="client", client=True)(_once),
)
TOOL_SETS = {
    "none": _tools(),
    "idempotence": _tools(_tool(name="idempotent")(_once), _tool(name="plain", idempotent=True)(_repeatable)),
    "name": _tools(_tool(name="renamed", idempotent=True)(_repeatable), without="idempotent"),
    "parameters": _tools(_tool(name="idempotent", idempotent=True)(_sized)),
}
