"""LangGraph's interrupts as waits for a person.

Those of LangChain's `HumanInTheLoopMiddleware` become approvals. Any other is shown as a call of the client tool
`interrupt`, whose output is what `interrupt()` returns.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from langgraph.types import Interrupt

from perdure.adapters.frameworks.history import denial
from perdure.adapters.frameworks.recorder import OpenCall, Recorder
from perdure.adapters.models.model import ModelError
from perdure.adapters.runtime.invocation import as_json
from perdure.core.codecs.draft import parsed
from perdure.core.model import ToolCall
from perdure.core.state.ledger import signature
from perdure.core.text import Json, dumps
from perdure.core.turn.terms import ANY_TAB


def ask(recorder: Recorder, interrupts: Sequence[Interrupt]) -> None:
    approvals: dict[OpenCall, str] = {}
    questions: list[ToolCall] = []
    for interrupt in interrupts:
        actions = _actions(interrupt)
        for index, action in enumerate(actions):
            wanted = signature(action["name"], as_json(action["args"]))
            same = (c for c in recorder.open if c not in approvals and signature(c.name, parsed(c.arguments)) == wanted)
            call = next(same, None)
            if call is None:
                raise ModelError("The graph asked for approval of a call that its model did not make whole.")
            approvals[call] = f"{interrupt.id}-{index}"
        if not actions:
            arguments = dumps({"value": as_json(interrupt.value)}).decode()
            questions.append(ToolCall(len(questions), interrupt.id, "interrupt", arguments, data={ANY_TAB: {}}))
    recorder.wait_for_person(approvals, recorder.end_response(questions))


def answers_to(reply: Json, interrupts: Sequence[Interrupt], framework_ids: Mapping[str, str]) -> Json | None:
    """What to resume the graph with, if a person has answered each interrupt and nothing has come of that yet."""
    calls = [part for part in reply["parts"] if "toolCallId" in part]
    by_id = {_question_id(part, framework_ids): part for part in calls}
    resume: dict[str, Any] = {}
    for interrupt in interrupts:
        actions = _actions(interrupt)
        if actions:
            decided = [by_id.get(f"{interrupt.id}-{index}", {}) for index in range(len(actions))]
            if any(part.get("state") not in ("approval-responded", "output-denied") for part in decided):
                return None
            resume[interrupt.id] = {"decisions": [_decision(part) for part in decided]}
        elif by_id.get(interrupt.id, {}).get("state") == "output-available":
            resume[interrupt.id] = by_id[interrupt.id].get("output")
        else:
            return None
    return resume or None


def _question_id(part: Json, framework_ids: Mapping[str, str]) -> str:
    shown: str = part["toolCallId"]
    return part.get("approval", {}).get("id") or framework_ids.get(shown, shown)


def _actions(interrupt: Interrupt) -> list[Json]:
    return list(interrupt.value.get("action_requests", ())) if isinstance(interrupt.value, dict) else []


def _decision(part: Json) -> Json:
    return {"type": "reject", "message": denial(part)} if part["state"] == "output-denied" else {"type": "approve"}
