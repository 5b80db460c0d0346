"""The agent events of pi, without the whole message that each of its updates repeats."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from perdure.core.codecs.codec import DELTA, NO_LANE, NO_SENSE, Chunk, Codec, Ending, Role, RunIds, Sense, given
from perdure.core.codecs.draft import Draft, Lane, stands_alone
from perdure.core.codecs.lines import LineReader
from perdure.core.codecs.pi import fold as pi_fold
from perdure.core.codecs.pi.adopter import PiAdopter, stripped, update_event
from perdure.core.codecs.pi.fold import KINDS, result_of
from perdure.core.text import Json

_PREFIXES = {kind: prefix for prefix, kind in KINDS.items()}
# For each type of update: its role, and the kind of its lane.
_UPDATES = {
    f"{prefix}_{phase}": (role, kind)
    for prefix, kind in KINDS.items()
    for phase, role in (("start", Role.OPEN), ("delta", Role.DELTA), ("end", Role.CLOSE))
}
_CALL_EVENTS = {
    "tool_execution_start": Role.TOOL,
    "tool_execution_update": Role.TOOL,
    "tool_execution_end": Role.RESULT,
    "tool_approval_request": Role.TOOL,
    "tool_approval_response": Role.TOOL,
}
_STEPS: dict[str, Sense] = {"turn_start": (Role.STEP_START, NO_LANE, ""), "turn_end": (Role.STEP_END, NO_LANE, "")}
_REASONS = {"stop": "stop", "length": "length", "toolUse": "tool-calls"}
_COUNTS = {
    "input": "input_tokens",
    "output": "output_tokens",
    "cacheRead": "cached_tokens",
    "cacheWrite": "cache_write_tokens",
}
# How a delta names its block: as a producer yields it, as adopted text or thinking, and as an adopted call.
_PLACES = ('"contentIndex":INDEX', '"contentIndex":INDEX,"id":ID', '"id":ID')


class PiCodec(Codec):
    name = "pi"
    watchers_retract = False
    reader = LineReader(
        *(
            f'{{"type":"message_update","assistantMessageEvent":{{"type":"{prefix}_delta",{place},"delta":TEXT}}}}'
            for prefix in KINDS
            for place in _PLACES
        )
    )

    def encode(self, chunk: Chunk) -> bytes:
        return super().encode(stripped(chunk))

    def sense(self, chunk: Chunk) -> Sense:
        type = chunk["type"]
        if type == "message_update":
            update = chunk["assistantMessageEvent"]
            update_type = update["type"]
            if update_type in _UPDATES:
                role, kind = _UPDATES[update_type]
                if role is DELTA:
                    return role, (kind, update["id"]), update["delta"]
                id = update["toolCall"]["id"] if update_type == "toolcall_end" else update["id"]
                return role, (kind, id), ""
            if update_type == "error":
                return Role.ERROR, NO_LANE, update["error"]["errorMessage"]
        elif type in _CALL_EVENTS:
            return _CALL_EVENTS[type], ("tool", chunk["toolCallId"]), ""
        return _STEPS.get(type, NO_SENSE)

    def fold(self, draft: Draft, chunks: Iterable[Chunk]) -> None:
        pi_fold.fold(draft, chunks)

    def adopter(self) -> Callable[[Chunk], Sequence[Chunk]]:
        return PiAdopter().adopt

    def finish_reason(self, chunk: Chunk) -> str | None:
        return _REASONS.get(str(_ended_message(chunk).get("stopReason")))

    def usage(self, chunk: Chunk) -> dict[str, int] | None:
        usage = _ended_message(chunk).get("usage")
        if not isinstance(usage, dict):
            return None
        counts = {ours: usage[theirs] for theirs, ours in _COUNTS.items() if isinstance(usage.get(theirs), int)}
        if "input_tokens" in counts:  # pi counts cached input apart
            counts["input_tokens"] += counts.get("cached_tokens", 0) + counts.get("cache_write_tokens", 0)
        return counts

    def part_in(self, chunk: Chunk) -> Json | None:
        part = chunk.get("part")
        return part if chunk["type"] == "message_part" and stands_alone(part) else None

    def version_of(self, chunk: Chunk) -> Hashable | None:
        if chunk["type"] == "tool_execution_update":
            return "tool", chunk["toolCallId"]
        return super().version_of(chunk)

    def lane(self, kind: str, stem: str, index: int) -> Lane:
        return kind, f"{stem}:{index}"

    def step_start(self) -> list[Chunk]:
        return [{"type": "turn_start"}]

    def step_end(self) -> list[Chunk]:
        return [{"type": "turn_end"}]

    def open(self, lane: Lane) -> list[Chunk]:
        return [_update(lane, "start")]

    def delta(self, lane: Lane, text: str) -> Chunk:
        kind, id = lane
        if kind == "tool":
            return update_event({"type": "toolcall_delta", "id": id, "delta": text})
        type = "text_delta" if kind == "text" else "thinking_delta"
        return update_event({"type": type, "contentIndex": _index_in(id), "id": id, "delta": text})

    def close(self, lane: Lane, data: Json | None = None) -> list[Chunk]:
        return [_update(lane, "end", **given(providerMetadata=data or None))]

    def call_start(self, id: str, name: str, parent: str) -> list[Chunk]:
        return [_update(("tool", id), "start", toolName=name)]

    def call_end(
        self, id: str, name: str, input: Any, data: Json | None = None, *, provider_executed: bool = False
    ) -> list[Chunk]:
        call = {"type": "toolCall", "id": id, "name": name, "arguments": input}
        extra = given(providerMetadata=data or None, providerExecuted=provider_executed or None)
        return [update_event({"type": "toolcall_end", "toolCall": call, **extra})]

    def approval_request(self, id: str, approval: str) -> list[Chunk]:
        return [{"type": "tool_approval_request", "toolCallId": id, "approvalId": approval}]

    def approval_response(self, id: str, approval: str, approved: bool, reason: str | None) -> list[Chunk]:
        return [
            given(type="tool_approval_response", toolCallId=id, approvalId=approval, approved=approved, reason=reason)
        ]

    def output(self, id: str, name: str, output: Any, *, preliminary: bool = False) -> list[Chunk]:
        result = result_of("text" if isinstance(output, str) else "json", output)
        if preliminary:
            return [{"type": "tool_execution_update", "toolCallId": id, "toolName": name, "partialResult": result}]
        return _execution_end(id, name, result, failed=False)

    def output_error(self, id: str, name: str, error: str) -> list[Chunk]:
        return _execution_end(id, name, result_of("error", error), failed=True)

    def output_denied(self, id: str, name: str) -> list[Chunk]:
        return _execution_end(id, name, result_of("denied", "The call was denied."), failed=True)

    def metadata(self, metadata: Json) -> list[Chunk]:
        return [{"type": "message_metadata", "metadata": metadata}]

    def part(self, part: Json) -> list[Chunk]:
        return [{"type": "message_part", "part": part}]

    def begin(self, run: RunIds) -> list[Chunk]:
        return [{"type": "agent_start"}]

    def end(self, run: RunIds, ending: Ending) -> list[Chunk]:
        chunks = [{"type": "agent_end", "messages": []}]
        if ending.outcome in ("failed", "stopped"):
            reason = "error" if ending.outcome == "failed" else "aborted"
            error = {"role": "assistant", "stopReason": reason, "errorMessage": ending.reason}
            return [update_event({"type": "error", "reason": reason, "error": error}), *chunks]
        return chunks

    def snapshot(self, messages: Sequence[Json], shown: Iterable[Chunk] = ()) -> None:
        return None

    def retract(
        self, kept: Sequence[Chunk], withdrawn: Sequence[Chunk], messages: Callable[[], Sequence[Json]]
    ) -> None:
        return None


def _ended_message(chunk: Chunk) -> Json:
    """The assistant's whole message, from the agent's `message_end` or from a bare model stream's `done`."""
    match chunk:
        case {"type": "message_end", "message": {"role": "assistant"} as message}:
            return dict(message)
        case {"assistantMessageEvent": {"type": "done", "message": dict(message)}}:
            return message
    return {}


def _update(lane: Lane, phase: str, **fields: Any) -> Chunk:
    kind, id = lane
    place = {} if kind == "tool" else {"contentIndex": _index_in(id)}
    return update_event({"type": f"{_PREFIXES[kind]}_{phase}", **place, "id": id, **fields})


def _index_in(id: str) -> int:
    return int(id.rpartition(":")[2])


def _execution_end(id: str, name: str, result: Json, *, failed: bool) -> list[Chunk]:
    return [{"type": "tool_execution_end", "toolCallId": id, "toolName": name, "result": result, "isError": failed}]
