"""The model and the producer: what an attempt will yield, worked out from what the core handed it.

Each fresh answer is worded after its attempt, so text spliced from two answers matches none.
"""

import re
from typing import Any, NamedTuple

from perdure.core import model as m
from perdure.core.commands import StartAttempt
from perdure.core.state.records import Call
from perdure.core.text import Json, dumps
from perdure.core.turn.from_model import whole_call
from perdure.core.turn.from_producer import INTERRUPTED
from tests.simulation.scenario import Scenario
from tests.simulation.tape import is_settled

_WORDING = re.compile(r"is v(\d+)")


class Effect(NamedTuple):
    """The producer waits here for a side effect, and then writes its result."""

    call: Call


def answer(step: int, wording: int, terse: bool = False) -> list[str]:
    pieces = [f"Step {step} of ", f"the reply is v{wording}a ", f"and then v{wording}b ", f"and last v{wording}c."]
    return ["".join(pieces[:2]), "".join(pieces[2:])] if terse else pieces


def step_of(text: str, whole: bool) -> int | None:
    """The step that a text answers, or None if no single answer reads so. A cut text need only begin one."""
    step = int(text[5]) if text[5:6].isdigit() else 0
    full = "".join(answer(step, _wording(text, 0)))
    return step if (text == full if whole else full.startswith(text)) else None


def terms(id: str, tool: str, job: str) -> Call:
    """`job` names what the call is meant to do. It stays the same when the model asks again."""
    call = Call(id, tool, dumps({"job": job}).decode(), "client" if tool == "client" else "server")
    call.idempotent, call.reconcilable = tool == "idempotent", tool == "reconciled"
    call.approval = "needed" if tool == "gated" else ""
    return call


def model(scenario: Scenario, start: StartAttempt, afresh: bool) -> tuple[list[Any], list[Call]]:
    """The events and the calls. With `afresh` it ignores a request to continue."""
    done = [(part["input"]["job"], part) for part in _calls(start) if is_settled(part)]
    step = max([int(job[0]) + 1 for job, _ in done], default=0)
    jobs = [job for job, _ in done]
    failed = [(job, part) for job, part in done if part["state"] == "output-error" and jobs.count(job) == 1]
    if scenario.insists and failed and start.cursor is None:
        calls = [terms("call", part["type"].removeprefix("tool-"), job) for job, part in failed]
        return [m.Reasoning("Once more."), *_call_events(scenario, calls)], calls
    tools = scenario.script[step] if step < len(scenario.script) else ()
    calls = [terms("call", tool, f"{step}.{position}") for position, tool in enumerate(tools)]
    events: list[Any] = _text(scenario, start, step, afresh)
    if scenario.policy.continuation == "reattach":
        wording, at = (start.cursor["wording"], start.cursor["at"]) if start.cursor else (start.number, 0)
        pieces = enumerate(answer(step, wording, scenario.terse), 1)
        events = [m.Checkpoint({"wording": wording, "at": end}, [piece]) for end, piece in pieces if end > at]
    return events + _call_events(scenario, calls), calls


def producer(scenario: Scenario, start: StartAttempt, afresh: bool) -> list[Any]:
    """Lists of chunks, and effects."""
    codec, items = scenario.policy.codec, list[Any]()
    parts = [] if scenario.naive else [part for part in _calls(start) if part.get("errorText") != INTERRUPTED]
    known = {part["input"]["job"]: part for part in parts}
    for step, tools in enumerate((*scenario.script, ())):
        lane = codec.lane("text", start.attempt, step)
        if f"{step}.0" not in known:
            first, *rest = ([codec.delta(lane, piece)] for piece in _text(scenario, start, step, afresh or bool(items)))
            items += [[*codec.step_start(), *codec.open(lane), *first], *rest]
            items[-1] += codec.close(lane)
        for position, tool in enumerate(tools):
            job = f"{step}.{position}"
            id = f"{start.turn.turn if scenario.naive else start.attempt}-{step}-{position}"
            if part := known.get(job):
                id = part["toolCallId"]
            else:
                items.append(whole_call(codec, id, tool, {"job": job}, lane[1]))
                if tool in ("gated", "client"):
                    items[-1] += codec.approval_request(id, f"approve-{id}") if tool == "gated" else []
                    return items
            if not part or not is_settled(part):
                items.append(Effect(terms(id, "plain" if tool == "gated" else tool, job)))
    return items


def _calls(start: StartAttempt) -> list[Json]:
    return [part for part in start.reply["parts"] if isinstance(part.get("input"), dict) and part["input"]]


def _call_events(scenario: Scenario, calls: list[Call]) -> list[m.ToolInput]:
    return [] if scenario.terse else [m.ToolInput(at, c.id, c.name, c.arguments[:5]) for at, c in enumerate(calls)]


def _wording(text: str, default: int) -> int:
    found = _WORDING.search(text)
    return int(found[1]) if found else default


def _text(scenario: Scenario, start: StartAttempt, step: int, afresh: bool) -> list[str]:
    if afresh or not start.prefix:
        return answer(step, start.number, scenario.terse)
    seen = start.prefix.rstrip() if scenario.policy.source == "model" else start.prefix
    skip, rest = len(seen), []
    for piece in answer(step, _wording(seen, start.number), scenario.terse):
        rest += [piece[skip:]] if skip < len(piece) else []
        skip = max(0, skip - len(piece))
    return [start.anchor + "".join(rest[:1]), *rest[1:]]
