"""The user's side of a node: a real `Agent`, whose model, producer and hooks wait for the world's steps.

Each finds its process in `loop.machine`, and tells the oracles what it was given and what it did.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from attrs import evolve

from perdure.adapters import Agent, Interruption, Recovery, ToolError, Turn, TurnResult
from perdure.adapters.models.model import ContinuationRefused, ModelError, ModelRequest
from perdure.core.model import Finish, ModelEvent, Strategy
from perdure.core.text import Json, dumps
from tests.simulation import writers
from tests.simulation.children import SUB_AGENTS
from tests.simulation.loop import machine
from tests.simulation.oracles.requests import check_all_on_record
from tests.simulation.oracles.tape import Violation
from tests.simulation.pauses import Injected
from tests.simulation.scenario import AGENT, CHILDREN, Release, Scenario
from tests.simulation.tools import TOOL_SETS

WINDOW_BYTES = 1200
_RECOVERIES = {"keep": Recovery(persist=True), "drop": Recovery(persist=False), "give up": Recovery(resume=False)}
_RECOVERIES["drop and give up"] = Recovery(persist=False, resume=False)


def agent_for(scenario: Scenario, release: Release) -> Agent:
    policy = release.policy
    if policy.source == "model":
        source = {"model": _Model(policy.continuation), "tools": [*TOOL_SETS[release.tools].values()]}
        if any(name in CHILDREN for step in scenario.script for name in step):
            source["tools"] += SUB_AGENTS
    else:
        source = {"producer": _producer, "continuation": policy.continuation}
    agent = Agent(
        AGENT,
        **source,
        vocabulary=policy.codec,
        tool_call_concurrency=scenario.limit,
        on_tool_error=policy.on_tool_error,
        overlap=policy.overlap,
        persist=policy.persist,
        budget=policy.budget,
        max_queued=policy.max_queued,
        wait_timeout=scenario.wait_timeout,
        on_recovery=_on_recovery if policy.asks_on_recovery else None,
        on_turn_end=_on_turn_end if policy.delivers_turn_ends else None,
    )
    agent.policy = evolve(
        agent.policy, checkpoint_turns=policy.checkpoint_turns, checkpoint_bytes=policy.checkpoint_bytes
    )
    return agent


# Attempts


class _Model:
    def __init__(self, continuation: Strategy) -> None:
        self.continuation = continuation

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        process = machine.get()
        _send_a_request()
        if request.instructions:  # only a request for a summary has any
            if await process.pauses.wait("summarise", [("fail", "transient")]) != ("summarise",):
                raise ModelError("the provider failed.", transient=True)
            yield "They said hello."
            yield Finish()
            return
        history = request.messages[: len(request.messages) - len(request.reply) - bool(request.anchor)]
        conversation = history[-1]["id"].partition("-")[0]
        parts = [part for message in request.reply for part in message["parts"]]
        brief = _brief(conversation, history, parts, request.prefix, request.anchor, request.cursor)
        events, calls = writers.model(brief)
        afresh = writers.model(brief, afresh=True)[0] if request.prefix else None
        with _attempt(conversation) as paced:
            async for event in paced(events, afresh):
                yield event
        for call in calls:
            yield call
        yield Finish()


async def _producer(turn: Turn) -> AsyncGenerator[Json, None]:
    end_request = await turn.begin_request("the producer's model")
    _send_a_request()
    brief = _brief(turn.conversation, turn.model_messages, turn.reply["parts"], turn.prefix, turn.anchor, None)
    items = writers.producer(brief, turn.codec, turn.id)
    afresh = writers.producer(brief, turn.codec, turn.id, afresh=True) if turn.prefix else None
    with _attempt(turn.conversation) as paced:
        async for item in paced(items, afresh):
            chunks = await _side_effect(turn, item) if isinstance(item, writers.Effect) else item
            for chunk in chunks:
                yield chunk
    end_request(Finish())


def _send_a_request() -> None:
    process = machine.get()
    with process.watched():
        process.counts["request: sent"] += 1
        check_all_on_record(process.counts)


async def _side_effect(turn: Turn, effect: writers.Effect) -> list[Json]:
    name = "gated" if effect.tool == "approved" else effect.tool
    try:
        tools = TOOL_SETS[machine.get().release.tools]
        output = await turn.run_tool(tools[effect.tool], effect.arguments, call_id=effect.id)
    except ToolError as error:
        return turn.codec.output_error(effect.id, name, str(error))
    return turn.codec.output(effect.id, name, output)


def _brief(conversation: str, history: Any, parts: Any, prefix: str, anchor: str, cursor: Any) -> writers.Brief:
    process = machine.get()
    audit = process.audits[conversation]
    with process.watched():
        wording = audit.attempt_started(process.name, history, whole=not process.scenario.refuses)
    if _is_refused(process.scenario, history[:-1], audit.users[0]):
        raise ModelError("the provider refused the request.", refusal=process.scenario.refuses)
    return writers.Brief(process.scenario, process.release, wording, parts, prefix, anchor, cursor)


def _is_refused(scenario: Scenario, earlier: list[Json], first_message: str) -> bool:
    if scenario.refuses == "too-long":
        return len(dumps(earlier)) > WINDOW_BYTES
    return scenario.refuses == "content" and any(message["id"] == first_message for message in earlier)


class _Paced:
    """Gives out an attempt's items as the world's steps allow, or fails."""

    def __init__(self, conversation: str, items: list[Any], afresh: list[Any] | None) -> None:
        self._conversation = conversation
        self._items = items
        self._afresh = afresh
        """What it would yield if it ignored the request to continue. None once it has begun."""
        self._allowed = 0
        self._begun = False

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        while not (self._allowed and self._items):
            await self._next_step()
            if not self._items:
                raise StopAsyncIteration
        self._allowed -= 1
        item = self._items.pop(0)
        if isinstance(item, writers.Effect):
            self._allowed = 0
        return item

    async def _next_step(self) -> None:
        process = machine.get()
        faults = [("fail", "transient")] * 3 + [("fail", "misfit" if self._afresh else "permanent")]
        order = await process.pauses.wait("produce", faults + [("stray",)] * 3 * bool(self._afresh))
        with process.watched():
            if process.attempts.count(self._conversation) > 1:
                raise Violation(2, f"two attempts run at once in {self._conversation}")
        match order:
            case "fail", "misfit":
                raise ContinuationRefused("the provider will not continue.")
            case "fail", "permanent":
                process.audits[self._conversation].doom(process.name)
                raise ModelError("the provider failed.")
            case "produce", *count if not (self._begun and process.scenario.broken):
                self._allowed = count[0] if count and not process.scenario.broken else 1
                self._begun = True
            case ("stray",):
                self._items = self._afresh
            case _:
                raise ModelError("the provider failed.", transient=True)
        self._afresh = None


@contextmanager
def _attempt(conversation: str) -> Iterator[Any]:
    attempts = machine.get().attempts
    attempts.append(conversation)
    try:
        yield partial(_Paced, conversation)
    finally:
        attempts.remove(conversation)


# Hooks


async def _on_recovery(interruption: Interruption) -> Recovery | None:
    process = machine.get()
    _, *choice = await process.pauses.wait("choose", [("choose", name) for name in _RECOVERIES])
    recovery = _RECOVERIES[choice[0]] if choice else None
    if recovery and not recovery.resume:
        process.audits[interruption.conversation].doom(process.name)
    return recovery


async def _on_turn_end(result: TurnResult) -> None:
    process = machine.get()
    audit = process.audits[result.conversation]
    with process.watched():
        process.counts["hook: run again"] += audit.hook_started(result)
    order = await process.pauses.wait("deliver", [("raise",)] * 4)
    if order == ("raise",) or process.scenario.hook_is_down:
        raise Injected("the hook failed")
    audit.outbox.hook_returned(result.turn)
