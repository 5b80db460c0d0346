"""AG-UI's `*_CHUNK` events, which leave the opening and closing of a lane unsaid."""

from perdure.core.text import Json

# The id field, the delta's type, and what the opening event takes from the first chunk.
SHORTHAND = {
    "TEXT_MESSAGE_CHUNK": ("messageId", "TEXT_MESSAGE_CONTENT", ("role", "name")),
    "REASONING_MESSAGE_CHUNK": ("messageId", "REASONING_MESSAGE_CONTENT", ()),
    "TOOL_CALL_CHUNK": ("toolCallId", "TOOL_CALL_ARGS", ("toolCallName", "parentMessageId")),
}
_ROLES = {"TEXT_MESSAGE_CHUNK": {"role": "assistant"}, "REASONING_MESSAGE_CHUNK": {"role": "reasoning"}}
_ASIDES = ("RAW", "ACTIVITY_SNAPSHOT", "ACTIVITY_DELTA", "REASONING_ENCRYPTED_VALUE", "SUBAGENT_STARTED")
_RUN_EVENTS = ("RUN_STARTED", "RUN_FINISHED", "RUN_ERROR", "MESSAGES_SNAPSHOT")


class Shorthand:
    """Spells shorthand out. The agent and each subagent has one such lane, which its next other event closes."""

    def __init__(self) -> None:
        self._open: dict[str | None, tuple[str, str]] = {}

    def expand(self, event: Json) -> list[Json]:
        """Raises `ValueError` for a chunk that neither opens a lane nor continues one."""
        type, owner = event["type"], event.get("subagentRunId")
        if type in SHORTHAND:
            return self._spell(type, owner, event)
        if not self._open or type in _ASIDES:
            return [event]
        owners = list(self._open) if type in _RUN_EVENTS else [owner]
        return [*(end for owner in owners for end in self._close(owner)), event]

    def _spell(self, type: str, owner: str | None, event: Json) -> list[Json]:
        key, delta, opening = SHORTHAND[type]
        current = self._open.get(owner)
        id = event.get(key, current[1] if current and current[0] == type else None)
        if id is None:
            raise ValueError(f"the first {type} of a message or call needs a `{key}`")
        events: list[Json] = []
        shared: Json = {field: event[field] for field in ("subagentRunId", "metadata") if field in event}
        if current != (type, id):
            if type == "TOOL_CALL_CHUNK" and "toolCallName" not in event:
                raise ValueError("the first TOOL_CALL_CHUNK of a call needs a `toolCallName`")
            fields = _ROLES.get(type, {}) | {field: event[field] for field in opening if field in event}
            events = [*self._close(owner), {"type": type.replace("CHUNK", "START"), key: id, **fields, **shared}]
            self._open[owner] = (type, id)
        if event.get("delta") or "metadata" in event:
            events.append({"type": delta, key: id, "delta": event.get("delta", ""), **shared})
        return events

    def _close(self, owner: str | None) -> list[Json]:
        if owner not in self._open:
            return []
        type, id = self._open.pop(owner)
        return [{"type": type.replace("CHUNK", "END"), SHORTHAND[type][0]: id}]
