"""What a turn and its sub-agents say to each other.

A sub-agent works in a conversation of its own, the *child*, with one turn. Parent and child share nothing but inputs,
which each sends through its outbox, so either can crash or move to another node at any time:

    parent to child   the task; a person's answers; a stop; a clear
    child to parent   that it waits, and for what; how it ended

What a child waits for is *relayed*: the parent shows it as a call of its own, which its model never sees.
"""

from typing import Literal

from msgspec.structs import replace

from perdure.core import inputs as i
from perdure.core.codecs.draft import is_settled, tool_name
from perdure.core.prompt import steps, text_of
from perdure.core.state import records as r
from perdure.core.state.ledger import Entry
from perdure.core.state.turn import Turn
from perdure.core.text import Json
from perdure.core.turn.from_model import approval_id, own_call_id
from perdure.core.wire.checks import text_message

MAX_DEPTH = 4
MAX_CHILDREN = 1000
"""For one turn."""
PROGRESS_CHARS = 1000
PROGRESS_CALLS = 10


# The parent's side


def objection(turn: Turn) -> str | None:
    """Why the turn may not start another child, if it may not."""
    parent = turn.submitted.parent
    if parent and parent.depth >= MAX_DEPTH:
        return f"Not run: sub-agents nest at most {MAX_DEPTH} deep. Do the task yourself."
    if turn.ledger.children >= MAX_CHILDREN:
        return f"Not run: a turn starts at most {MAX_CHILDREN} sub-agents."
    return None


def address(entry: Entry) -> r.Address:
    """A child is named after the call that started it, so starting it again finds the same one."""
    assert entry.child
    return entry.child, entry.idempotency_key


def start(own: r.Address, turn: Turn, entry: Entry, task: str, trace: str) -> i.Submit:
    submitted = turn.submitted
    id = entry.idempotency_key
    depth = submitted.parent.depth + 1 if submitted.parent else 1
    return i.Submit(
        id,
        request=id,
        message=text_message(f"{id}-task", task),
        fields=submitted.fields,
        caller=submitted.caller,
        trace=trace,
        parent=r.Parent(own, entry.key, depth),
    )


def stop(entry: Entry) -> i.Dismiss:
    return i.Dismiss(f"{entry.idempotency_key}-stop", task=entry.idempotency_key)


def erase(entry: Entry) -> i.Dismiss:
    return i.Dismiss(f"{entry.idempotency_key}-erase", task=entry.idempotency_key, erase=True)


def relayed(entry: Entry, asked: r.Call) -> r.Call:
    """A call that a child waits on, as its parent shows it."""
    id = own_call_id(f"{entry.idempotency_key}:{asked.id}")
    return r.Call(
        id,
        asked.name,
        asked.arguments,
        runner="child" if asked.approval else "client",
        approval=approval_id(id) if asked.approval else "",
        idempotent=asked.idempotent and not asked.approval,
        relay=r.Relay(entry.key, asked.id),
    )


def passed_on(relay: Entry, answer: i.Answer, caller: object) -> i.Respond:
    assert relay.call.relay
    return i.Respond(f"{relay.idempotency_key}-answer", [replace(answer, to=relay.call.relay.id)], caller=caller)


# The child's side


def news(turn: Turn) -> i.ChildNews:
    """For a child's turn that has just paused or ended."""
    parent = turn.submitted.parent
    assert parent
    number = 2 * len(turn.runs) + (turn.phase == "ended")
    awaited = [entry for entry in turn.ledger.open.values() if entry.awaits_a_person]
    return i.ChildNews(
        f"{turn.id}-news-{number}",
        key=parent.key,
        number=number,
        asks=[entry.call if entry.awaits_decision else replace(entry.call, approval="") for entry in awaited],
        results=_results_of_questions(turn),
        report=_report(turn) if turn.phase == "ended" else None,
        requests=turn.requests if turn.phase == "ended" else [],
    )


def _results_of_questions(turn: Turn) -> dict[str, r.Result]:
    """What became of the calls that a person was asked about."""
    draft = turn.reply.draft()
    results = {}
    for entry in turn.ledger.entries.values():
        was_asked = entry.call.approval or entry.call.runner == "client"
        part = draft.call(entry.call.id) if was_asked else None
        if part and is_settled(part):
            as_shown: Literal["ok", "error"] = "ok" if "output" in part else "error"
            kind = entry.result.kind if entry.result else as_shown
            results[entry.call.id] = r.Result(kind, part.get("output"), part.get("errorText", ""))
    return results


def _report(turn: Turn) -> i.Report:
    ending = turn.run.ending
    assert ending
    # Asking for the same task again would start a new child, which knows nothing of this one's side effects.
    effects = [entry for entry in turn.ledger.entries.values() if entry.may_have_had_effect]
    if ending.outcome == "completed":
        if any(entry.outcome and entry.outcome.kind == "unknown" for entry in effects):
            return i.Report("unknown", error=f"The sub-agent answered: {_answer(turn)}")
        return i.Report("ok", _answer(turn))
    why = f"The sub-agent failed: {ending.reason}" if ending.outcome == "failed" else "The sub-agent was stopped."
    if effects:
        return i.Report("unknown", detail=why)
    return i.Report("error", error=why)


def _answer(turn: Turn) -> str:
    """The text of its last step. What came before was only the way there."""
    message = turn.message()
    responses = steps(message) if message else []
    return text_of({"parts": responses[-1]}) if responses else ""


def progress(turn: Turn) -> Json:
    """A child's work so far, small enough to be sent again and again."""
    parts = turn.reply.draft().partial().parts
    calls = [{"name": tool_name(part), "state": part["state"]} for part in parts if "toolCallId" in part]
    text = "\n\n".join(part["text"] for part in parts if part["type"] == "text")
    return {"text": text[-PROGRESS_CHARS:], "calls": calls[-PROGRESS_CALLS:]}
