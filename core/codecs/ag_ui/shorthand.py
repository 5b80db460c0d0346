"""AG-UI's `*_CHUNK` events, which leave the opening and closing of a lane unsaid.

The agent and each of its subagents has at most one such lane open. A chunk with a new id or type opens a lane, and a
chunk with the same id or with none continues it. Any other event of that agent closes it, except for `_ASIDES`. An
event about the whole run closes them all.
"""

from typing import NamedTuple

from perdure.core.text import Json


class _Spelling(NamedTuple):
    """The events that one type of shorthand stands for."""

    id_field: str
    start: str
    delta: str
    end: str
    start_fields: tuple[str, ...]
    """What the start takes from the first chunk."""
    start_defaults: Json


_SPELLINGS = {
    "TEXT_MESSAGE_CHUNK": _Spelling(
        id_field="messageId",
        start="TEXT_MESSAGE_START",
        delta="TEXT_MESSAGE_CONTENT",
        end="TEXT_MESSAGE_END",
        start_fields=("role", "name"),
        start_defaults={"role": "assistant"},
    ),
    "REASONING_MESSAGE_CHUNK": _Spelling(
        id_field="messageId",
        start="REASONING_MESSAGE_START",
        delta="REASONING_MESSAGE_CONTENT",
        end="REASONING_MESSAGE_END",
        start_fields=(),
        start_defaults={"role": "reasoning"},
    ),
    "TOOL_CALL_CHUNK": _Spelling(
        id_field="toolCallId",
        start="TOOL_CALL_START",
        delta="TOOL_CALL_ARGS",
        end="TOOL_CALL_END",
        start_fields=("toolCallName", "parentMessageId"),
        start_defaults={},
    ),
}
_ASIDES = ("RAW", "ACTIVITY_SNAPSHOT", "ACTIVITY_DELTA", "REASONING_ENCRYPTED_VALUE", "SUBAGENT_STARTED")
_RUN_EVENTS = ("RUN_STARTED", "RUN_FINISHED", "RUN_ERROR", "MESSAGES_SNAPSHOT")


class Shorthand:
    """Spells shorthand out."""

    def __init__(self) -> None:
        self._open: dict[str | None, tuple[str, str]] = {}
        """The type and id of each open lane, by subagent. None is the agent itself."""

    def expand(self, event: Json) -> list[Json]:
        """Raises `ValueError` for a chunk that neither opens a lane nor continues one."""
        type = event["type"]
        if type in _SPELLINGS:
            return self._spell(event)
        if not self._open or type in _ASIDES:
            return [event]
        owners = list(self._open) if type in _RUN_EVENTS else [event.get("subagentRunId")]
        ends = [end for owner in owners for end in self._close(owner)]
        return [*ends, event]

    def _spell(self, event: Json) -> list[Json]:
        type = event["type"]
        owner = event.get("subagentRunId")
        spelling = _SPELLINGS[type]
        open_type, open_id = self._open.get(owner, (None, None))
        id = event.get(spelling.id_field, open_id if open_type == type else None)
        if id is None:
            raise ValueError(f"the first {type} of a message or call needs a `{spelling.id_field}`")
        shared = _picked(event, ("subagentRunId", "metadata"))
        events: list[Json] = []
        if type != open_type or id != open_id:
            if type == "TOOL_CALL_CHUNK" and "toolCallName" not in event:
                raise ValueError("the first TOOL_CALL_CHUNK of a call needs a `toolCallName`")
            fields = spelling.start_defaults | _picked(event, spelling.start_fields)
            events += self._close(owner)
            events.append({"type": spelling.start, spelling.id_field: id, **fields, **shared})
            self._open[owner] = (type, id)
        if event.get("delta") or "metadata" in event:
            events.append({"type": spelling.delta, spelling.id_field: id, "delta": event.get("delta", ""), **shared})
        return events

    def _close(self, owner: str | None) -> list[Json]:
        if owner not in self._open:
            return []
        type, id = self._open.pop(owner)
        spelling = _SPELLINGS[type]
        return [{"type": spelling.end, spelling.id_field: id}]


def _picked(event: Json, fields: tuple[str, ...]) -> Json:
    return {field: event[field] for field in fields if field in event}
