"""What the model or the producer means to yield, worked out from what it was handed.

Each fresh answer has a wording of its own, so text spliced from two answers matches none.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from perdure.core import model as m
from perdure.core.codecs.codec import Codec
from perdure.core.text import Json, dumps
from perdure.core.turn.from_model import whole_call
from perdure.core.turn.from_producer import INTERRUPTED
from tests.simulation.oracles.tape import is_settled
from tests.simulation.scenario import CHILDREN, Release, Scenario

_WORDING = re.compile(r"is v(\d+)")


class Brief(NamedTuple):
    """What an attempt is handed."""

    scenario: Scenario
    release: Release
    wording: int
    """For the text that it begins afresh."""
    parts: Sequence[Json]
    """What stands of the reply."""
    prefix: str = ""
    anchor: str = ""
    cursor: Json | None = None


class Effect(NamedTuple):
    """The producer waits here for a side effect, and then writes its result."""

    id: str
    tool: str
    arguments: Json


def answer(step: int, wording: int, terse: bool = False) -> list[str]:
    pieces = [f"Step {step} of ", f"the reply is v{wording}a. ", f"And then v{wording}b ", f"and last v{wording}c."]
    return ["".join(pieces[:2]), "".join(pieces[2:])] if terse else pieces


def step_of(text: str, whole: bool) -> int | None:
    """The step that a text answers, or None if no single answer reads so. A cut text need only begin one."""
    step = int(text[5]) if text[5:6].isdigit() else 0
    full = "".join(answer(step, _wording(text, 0)))
    return step if (text == full if whole else full.startswith(text)) else None


def model(brief: Brief, *, afresh: bool = False) -> tuple[list[Any], list[m.ToolCall]]:
    """The events and the calls. With `afresh` it ignores a request to continue."""
    scenario = brief.scenario
    done = [(_job_of(part), part) for part in _calls(brief) if is_settled(part)]
    jobs = [job for job, _ in done]
    failed = [(job, part) for job, part in done if part["state"] == "output-error" and jobs.count(job) == 1]
    has_begun_the_next_step = brief.prefix or brief.cursor is not None
    if scenario.insists and failed and not has_begun_the_next_step:
        calls = _tool_calls(brief, [job for job, _ in failed])
        return [m.Reasoning("Once more."), *_call_events(scenario, calls)], calls
    step = max([int(job[0]) + 1 for job in jobs], default=0)
    tools = scenario.script[step] if step < len(scenario.script) else ()
    calls = _tool_calls(brief, [f"{step}.{position}" for position in range(len(tools))])
    events: list[Any] = _text(brief, step, afresh)
    if brief.release.policy.continuation == "reattach":
        cursor = brief.cursor or {"wording": brief.wording, "at": 0}
        pieces = enumerate(answer(step, cursor["wording"], scenario.terse), 1)
        events = [m.Checkpoint(cursor | {"at": end}, [piece]) for end, piece in pieces if end > cursor["at"]]
    return events + _call_events(scenario, calls), calls


def producer(brief: Brief, codec: Codec, turn: str, *, afresh: bool = False) -> list[Any]:
    """Lists of chunks, and effects."""
    scenario = brief.scenario
    attempt = f"{turn}-{brief.wording}"
    items: list[Any] = []
    parts = [] if scenario.naive else [part for part in _calls(brief) if part.get("errorText") != INTERRUPTED]
    known = {_job_of(part): part for part in parts}
    for step, tools in enumerate((*scenario.script, ())):
        lane = codec.lane("text", attempt, step)
        if f"{step}.0" not in known:
            first, *rest = ([codec.delta(lane, piece)] for piece in _text(brief, step, afresh or bool(items)))
            items += [[*codec.step_start(), *codec.open(lane), *first], *rest]
            items[-1] += codec.close(lane)
        for position, tool in enumerate(tools):
            job = f"{step}.{position}"
            name, arguments = _call_for(brief, job)
            id = f"{turn if scenario.naive else attempt}-{step}-{position}"
            part = known.get(job)
            if part:
                id = part["toolCallId"]
            else:
                items.append(whole_call(codec, id, name, arguments, lane[1]))
                if tool in ("gated", "client"):
                    items[-1] += codec.approval_request(id, f"approve-{id}") if tool == "gated" else []
                    return items
            if not part or not is_settled(part):
                items.append(Effect(id, "approved" if tool == "gated" else name, arguments))
    return items


def _call_for(brief: Brief, job: str) -> tuple[str, Json]:
    """The tool and the arguments. A job is a place in the script, and stays the same when it is asked for again."""
    step, position = map(int, job.split("."))
    tool = brief.scenario.script[step][position]
    if tool in CHILDREN:
        return tool, {"task": job}
    if tool == "idempotent" and brief.release.tools == "name":
        return "renamed", {"job": job}
    if tool == "idempotent" and brief.release.tools == "parameters":
        return tool, {"job": job, "size": 1}
    return tool, {"job": job}


def _tool_calls(brief: Brief, jobs: list[str]) -> list[m.ToolCall]:
    calls = [_call_for(brief, job) for job in jobs]
    return [m.ToolCall(at, "call", tool, dumps(arguments).decode()) for at, (tool, arguments) in enumerate(calls)]


def _job_of(part: Json) -> str:
    return part["input"].get("job") or part["input"]["task"]


def _calls(brief: Brief) -> list[Json]:
    return [part for part in brief.parts if isinstance(part.get("input"), dict) and part["input"]]


def _call_events(scenario: Scenario, calls: list[m.ToolCall]) -> list[m.ToolInput]:
    return [] if scenario.terse else [m.ToolInput(call.index, call.id, call.name, call.arguments[:5]) for call in calls]


def _wording(text: str, default: int) -> int:
    found = _WORDING.search(text)
    return int(found[1]) if found else default


def _text(brief: Brief, step: int, afresh: bool) -> list[str]:
    terse = brief.scenario.terse
    if afresh or not brief.prefix:
        return answer(step, brief.wording, terse)
    skip = len(brief.prefix)
    rest = []
    for piece in answer(step, _wording(brief.prefix, brief.wording), terse):
        rest += [piece[skip:]] if skip < len(piece) else []
        skip = max(0, skip - len(piece))
    return [brief.anchor + "".join(rest[:1]), *rest[1:]]
