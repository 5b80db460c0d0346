"""`perdure inspect`: what the log says, without the text of any message."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

import msgspec

from perdure.core.codecs import codec_for
from perdure.core.log import Row
from perdure.core.model import ProviderDetail
from perdure.core.state import records as r
from perdure.core.state.fold import State
from perdure.core.state.turn import Turn
from perdure.core.text import Json, dumps
from perdure.storage import Overview, Store, open_store

PAGE_SIZE = 1000


async def report(
    url: str, agent: str | None, conversation: str | None, turn: str | None, as_json: bool, show: Callable[[str], None]
) -> None:
    async with open_store(url, observer=True) as store:
        if agent is None or conversation is None:
            await _list(store, agent, as_json, show)
            return
        rows = await store.read_kept((agent, conversation))
    if not rows:
        raise LookupError(f"The agent {agent!r} has no conversation {conversation!r} in this store.")
    events = list(timeline(rows))
    if turn is not None:
        turns = {turn, *(event["turn"] for event in events if event.get("request") == turn)}
        events = [event for event in events if event.get("turn") in turns]
        if not events:
            raise LookupError(f"That conversation has no turn or request {turn!r}.")
    shown_turn = None
    for event in events:
        if as_json:
            show(dumps(event).decode())
            continue
        if event.get("turn", shown_turn) != shown_turn:
            shown_turn = event["turn"]
            show(f"turn {shown_turn}")
        details = " ".join(f"{name}={value!r}" for name, value in event.items() if name not in ("at", "turn", "event"))
        show(f"  {_time(event['at'])}  {event['event']:<14} {details}".rstrip())


async def _list(store: Store, agent: str | None, as_json: bool, show: Callable[[str], None]) -> None:
    page = await store.conversations(agent, limit=PAGE_SIZE)
    while page:
        for one in page:
            show(_overview_line(one, as_json))
        page = await store.conversations(agent, after=(page[-1].agent, page[-1].name), limit=PAGE_SIZE)


def _overview_line(one: Overview, as_json: bool) -> str:
    if as_json:
        line = {"agent": one.agent, "conversation": one.name, "status": one.status, "updated_at": one.updated_at}
        return dumps(line).decode()
    return f"{_time(one.updated_at)}  {one.status:<8} {one.agent}  {one.name}"


def timeline(rows: Iterable[Row]) -> Iterator[Json]:
    """The attempts, joins, tool calls and deliveries of each turn, in the order in which they were stored."""
    state = State(codec_for("ai-sdk"))
    at = 0.0
    for row in rows:
        record, _ = r.parse_row(row.body)
        at = getattr(record, "at", at)
        event = _event(state, record)
        state.fold(row, record)
        if event:
            yield {"at": at} | {name: value for name, value in event.items() if value != ""}


def _event(state: State, record: r.Record | r.Foreign) -> Json | None:
    """`state` is as it was before the record."""
    match record:
        case r.Submitted():
            return {"turn": record.turn, "event": "submitted", "request": record.request}
        case r.Passed():
            return {"turn": record.turn, "event": "ended", "outcome": record.outcome}
        case r.Began():
            return {"turn": record.turn, "event": "began"}
        case r.Rewritten():
            return {"event": "history", "kept": record.keep, "added": len(record.tail)}
        case r.Foreign():
            return {"event": "newer record"}
        case r.Tried() | r.Done() if record.id in state.debts.open:
            debt = state.debts.open[record.id]
            return {"turn": debt.turn} | _delivery_event(debt, record) if debt.turn else None
        case r.CallStarted() | r.CallSettled() | r.Decided() if record.key.turn in state.turns:
            entry = state.turns[record.key.turn].ledger.entries[record.key]
            event = {"turn": record.key.turn, "tool": entry.call.name, "call": entry.call.id} | _call_event(record)
            is_late = isinstance(record, r.CallSettled) and entry.result is not None
            return event | {"event": "late result"} if is_late else event
    if state.active is None:
        return None
    details = _turn_event(state.active, record)
    return {"turn": state.active.id} | details if details else None


def _turn_event(turn: Turn, record: r.Record) -> Json | None:
    match record:
        case r.Attempted(action="step"):
            return {"event": "attempt", "action": record.action}
        case r.Attempted():
            join = record.strategy or "restart"
            return {"event": "attempt", "action": record.action, "join": join, "kept_chars": record.kept_chars}
        case r.Interrupted():
            return {"event": "interrupted", "cause": record.cause, "reason": record.reason} | _provider(record.detail)
        case r.Withdrawn():
            return {"event": "replaced"}
        case r.Planned():
            return {"event": "planned", "step": turn.ledger.steps + 1, "tools": [call.name for call in record.calls]}
        case r.Deferred() if record.key in turn.ledger.entries:
            entry = turn.ledger.entries[record.key]
            child = {"agent": record.child, "conversation": entry.idempotency_key} if record.child else {}
            return {"event": "child started" if child else "tool waits", "tool": entry.call.name} | child
        case r.Paused():
            return {"event": "waiting"}
        case r.Resumed():
            return {"event": "resumed", "request": record.request}
        case r.Ended():
            return {"event": "ended", "outcome": record.outcome, "reason": record.reason} | _provider(record.detail)
        case r.Metered() if record.outcome != "unsent":
            request = {"event": "request", "purpose": record.purpose, "model": record.model, "outcome": record.outcome}
            return request | record.usage | ({"estimated": True} if record.estimated else {})
        case r.Summarised():
            return {
                "event": "left out" if record.summary.is_stopgap else "summarised",
                "chars": len(record.summary.text),
            }
        case r.Trimmed():
            return {"event": "trimmed", "kinds": sorted({trim.kind for trim in record.trims})}
    return None


def _provider(detail: ProviderDetail | None) -> Json:
    return {f"provider_{name}": value for name, value in msgspec.to_builtins(detail).items()} if detail else {}


def _delivery_event(debt: r.Owed, record: r.Tried | r.Done) -> Json:
    if isinstance(record, r.Tried):
        return {"event": "hook called", "try": debt.tries + 1}
    return {"event": "hook given up" if record.given_up else "hook returned"}


def _call_event(record: r.CallStarted | r.CallSettled | r.Decided) -> Json:
    if isinstance(record, r.CallStarted):
        return {"event": "tool reconciling" if record.reconciling else "tool started"}
    if isinstance(record, r.Decided):
        return {"event": "tool approved" if record.approved else "tool denied"}
    result = record.result
    error = result.detail or (result.error if result.kind == "error" else "")
    return {"event": "tool settled", "result": result.kind, "error": error}


def _time(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
