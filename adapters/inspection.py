"""`perdure inspect`: what the log says, without the text of any message."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from perdure.core.log import Row
from perdure.core.state import records as r
from perdure.core.text import Json, dumps
from perdure.storage import Key, Store, open_store


async def report(
    url: str, agent: str | None, conversation: str | None, turn: str | None, as_json: bool, show: Callable[[str], None]
) -> None:
    async with open_store(url, observer=True) as store:
        if agent is None or conversation is None:
            await _list(store, agent, as_json, show)
            return
        key = (agent, conversation)
        if not (rows := (await store.read({key: 0})).get(key)):
            raise LookupError(f"The agent {agent!r} has no conversation {conversation!r} in this store.")
    events = list(timeline(rows))
    if turn is not None:
        turns = {turn, *(event["turn"] for event in events if event.get("request") == turn)}
        if not (events := [event for event in events if event.get("turn") in turns]):
            raise LookupError(f"That conversation has no turn or request {turn!r}.")
    shown_turn = None
    for event in events:
        if as_json:
            show(dumps(event).decode())
            continue
        if event.get("turn", shown_turn) != shown_turn:
            show(f"turn {(shown_turn := event['turn'])}")
        details = " ".join(f"{name}={value!r}" for name, value in event.items() if name not in ("at", "turn", "event"))
        show(f"  {_time(event['at'])}  {event['event']:<14} {details}".rstrip())


async def _list(store: Store, agent: str | None, as_json: bool, show: Callable[[str], None]) -> None:
    after: Key | None = None
    while page := await store.conversations(agent, after=after, limit=1000):
        for one in page:
            line = {"agent": one.agent, "conversation": one.name, "status": one.status, "updated_at": one.updated_at}
            show(
                dumps(line).decode() if as_json else f"{_time(one.updated_at)}  {one.status:<8} {one.agent}  {one.name}"
            )
        after = (page[-1].agent, page[-1].name)


def timeline(rows: list[Row]) -> Iterator[Json]:
    """The attempts, joins and tool calls of each turn, in the order in which they were stored."""
    turn, at, steps, entries = "", 0.0, 0, 0
    calls: dict[r.CallKey, r.Call] = {}
    settled: set[r.CallKey] = set()
    for row in rows:
        record, _ = r.parse_row(row.body) if row.kept else (None, b"")
        at = getattr(record, "at", at)
        details: Json
        match record:
            case r.Submitted():
                yield {"at": at, "turn": record.turn, "event": "submitted", "request": record.request}
                continue
            case r.Passed():
                yield {"at": at, "turn": record.turn, "event": "ended", "outcome": record.outcome}
                continue
            case r.Rewritten():
                yield {"at": at, "event": "history", "kept": record.keep, "added": len(record.tail)}
                continue
            case r.Began():
                turn, steps, entries, details = record.turn, 0, 0, {"event": "began"}
            case r.Attempted():
                details = {"event": "attempt", "action": record.action}
                if record.action != "step":
                    details |= {"join": record.strategy or "restart", "kept_chars": record.kept_chars}
            case r.Interrupted():
                details = {"event": "interrupted", "cause": record.cause, "reason": record.reason}
            case r.Withdrawn():
                details = {"event": "replaced"}
            case r.Planned():
                steps, entries = steps + 1, entries + len(record.calls)
                calls |= {r.CallKey(turn, steps, position): call for position, call in enumerate(record.calls)}
                details = {"event": "planned", "step": steps, "tools": [call.name for call in record.calls]}
            case r.EffectRequested():
                calls[r.CallKey(turn, 0, entries)] = record.call
                entries += 1
                continue
            case r.CallStarted() | r.CallSettled() | r.Decided():
                call = calls[record.key]
                details = {"turn": record.key.turn, "tool": call.name, "call": call.id} | _call_event(record)
                if isinstance(record, r.CallSettled):
                    details["event"] = "late result" if record.key in settled else details["event"]
                    settled.add(record.key)
            case r.Paused():
                details = {"event": "waiting"}
            case r.Resumed():
                details = {"event": "resumed", "request": record.request}
            case r.Ended():
                details = {"event": "ended", "outcome": record.outcome, "reason": record.reason}
            case _:
                continue
        yield {"at": at, "turn": turn} | {name: value for name, value in details.items() if value != ""}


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
