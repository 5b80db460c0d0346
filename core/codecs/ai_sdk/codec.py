"""The AI SDK's UI message chunks, which `useChat` and `useAgentChat` read."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from perdure.core.codecs.ai_sdk import fold as ai_sdk_fold
from perdure.core.codecs.ai_sdk.adopter import AISDKAdopter
from perdure.core.codecs.codec import (
    DELTA,
    NO_LANE,
    NO_SENSE,
    RESULT,
    RICH_DELTA,
    TOOL,
    Chunk,
    Codec,
    Ending,
    Role,
    RunIds,
    Sense,
    given,
)
from perdure.core.codecs.draft import Draft, Lane, stands_alone
from perdure.core.codecs.lines import LineReader
from perdure.core.text import Json, dumps

# For each type of delta: the kind of its lane, and the fields that hold the lane's id and the text.
_DELTAS = {
    "text-delta": ("text", "id", "delta"),
    "reasoning-delta": ("reasoning", "id", "delta"),
    "tool-input-delta": ("tool", "toolCallId", "inputTextDelta"),
}
# For each other type that has a lane: its role, the kind of the lane, and the field that holds the lane's id.
_LANE_EVENTS = {
    "text-start": (Role.OPEN, "text", "id"),
    "text-end": (Role.CLOSE, "text", "id"),
    "reasoning-start": (Role.OPEN, "reasoning", "id"),
    "reasoning-end": (Role.CLOSE, "reasoning", "id"),
    "tool-input-start": (Role.OPEN, "tool", "toolCallId"),
    "tool-input-available": (Role.CLOSE, "tool", "toolCallId"),
    "tool-input-error": (Role.RESULT, "tool", "toolCallId"),
    "tool-approval-request": (Role.TOOL, "tool", "toolCallId"),
    "tool-approval-response": (Role.TOOL, "tool", "toolCallId"),
    "tool-output-available": (Role.RESULT, "tool", "toolCallId"),
    "tool-output-error": (Role.RESULT, "tool", "toolCallId"),
    "tool-output-denied": (Role.RESULT, "tool", "toolCallId"),
}
_STEPS: dict[str, Sense] = {"start-step": (Role.STEP_START, NO_LANE, ""), "finish-step": (Role.STEP_END, NO_LANE, "")}
_STAY_WITH_A_CALL = ("providerExecuted", "providerMetadata", "toolMetadata")
"""A later output leaves these fields of an earlier one in place."""
_FINISH_REASONS = ("stop", "length", "content-filter", "tool-calls", "error", "interrupted", "other")


class AISDKCodec(Codec):
    name = "ai-sdk"
    watchers_retract = False
    clients_run_whole_calls = True
    reader = LineReader(
        '{"type":"text-delta","id":ID,"delta":TEXT}',
        '{"type":"reasoning-delta","id":ID,"delta":TEXT}',
        '{"type":"tool-input-delta","toolCallId":ID,"inputTextDelta":TEXT}',
    )

    def sense(self, chunk: Chunk) -> Sense:
        type = chunk["type"]
        if type in _LANE_EVENTS:
            role, kind, id_field = _LANE_EVENTS[type]
            if id_field not in chunk:  # an answer to an approval that this attempt did not ask for
                return NO_SENSE
            if role is RESULT and chunk.get("preliminary"):
                role = TOOL
            return role, (kind, chunk[id_field]), ""
        if type in _DELTAS:
            kind, id_field, text_field = _DELTAS[type]
            role = DELTA if len(chunk) == 3 else RICH_DELTA  # a plain delta has its type and those two
            return role, (kind, chunk[id_field]), chunk[text_field]
        if type == "error":
            return Role.ERROR, NO_LANE, chunk["errorText"]
        return _STEPS.get(type, NO_SENSE)

    def fold(self, draft: Draft, chunks: Iterable[Chunk]) -> None:
        ai_sdk_fold.fold(draft, chunks)

    def adopter(self) -> Callable[[Chunk], Sequence[Chunk]]:
        return AISDKAdopter(self).adopt

    def finish_reason(self, chunk: Chunk) -> str | None:
        reason = chunk.get("finishReason") if chunk.get("type") == "finish" else None
        return reason if isinstance(reason, str) else None

    def part_in(self, chunk: Chunk) -> Json | None:
        return chunk if stands_alone(chunk) else None

    def version_of(self, chunk: Chunk) -> Hashable | None:
        if chunk["type"] == "tool-output-available" and chunk.get("preliminary"):
            return ("tool", chunk["toolCallId"]) if chunk.keys().isdisjoint(_STAY_WITH_A_CALL) else None
        return super().version_of(chunk)

    def needs_earlier_versions(self, chunk: Chunk) -> bool:
        return bool(chunk["type"] == "reset-step")  # it removes parts, and their next version takes a new place

    def lane(self, kind: str, stem: str, index: int) -> Lane:
        return kind, f"{stem}-{index}"

    def step_start(self) -> list[Chunk]:
        return [{"type": "start-step"}]

    def step_end(self) -> list[Chunk]:
        return [{"type": "finish-step"}]

    def open(self, lane: Lane) -> list[Chunk]:
        kind, id = lane
        return [{"type": f"{kind}-start", "id": id}]

    def delta(self, lane: Lane, text: str) -> Chunk:
        kind, id = lane
        if kind == "tool":
            return {"type": "tool-input-delta", "toolCallId": id, "inputTextDelta": text}
        return {"type": "text-delta" if kind == "text" else "reasoning-delta", "id": id, "delta": text}

    def close(self, lane: Lane, data: Json | None = None) -> list[Chunk]:
        kind, id = lane
        return [given(type=f"{kind}-end", id=id, providerMetadata=data or None)]

    def call_start(self, id: str, name: str, parent: str) -> list[Chunk]:
        return [{"type": "tool-input-start", "toolCallId": id, "toolName": name}]

    def call_end(
        self, id: str, name: str, input: Any, data: Json | None = None, *, provider_executed: bool = False
    ) -> list[Chunk]:
        extra = given(providerMetadata=data or None, providerExecuted=provider_executed or None)
        return [{"type": "tool-input-available", "toolCallId": id, "toolName": name, "input": input, **extra}]

    def call_rejected(self, id: str, name: str, input: Any, error: str, data: Json | None = None) -> list[Chunk]:
        [end] = self.call_end(id, name, input, data)
        return [{**end, "type": "tool-input-error", "errorText": error}]

    def approval_request(self, id: str, approval: str) -> list[Chunk]:
        return [{"type": "tool-approval-request", "approvalId": approval, "toolCallId": id}]

    def approval_response(self, id: str, approval: str, approved: bool, reason: str | None) -> list[Chunk]:
        # Clients ignore `toolCallId` here. It gives the chunk its lane.
        return [
            given(type="tool-approval-response", approvalId=approval, toolCallId=id, approved=approved, reason=reason)
        ]

    def output(self, id: str, name: str, output: Any, *, preliminary: bool = False) -> list[Chunk]:
        extra = given(preliminary=preliminary or None)
        return [{"type": "tool-output-available", "toolCallId": id, "output": output, **extra}]

    def output_error(self, id: str, name: str, error: str) -> list[Chunk]:
        return [{"type": "tool-output-error", "toolCallId": id, "errorText": error}]

    def output_denied(self, id: str, name: str) -> list[Chunk]:
        return [{"type": "tool-output-denied", "toolCallId": id}]

    def metadata(self, metadata: Json) -> list[Chunk]:
        return [{"type": "message-metadata", "messageMetadata": metadata}]

    def part(self, part: Json) -> list[Chunk]:
        return [part]

    def begin(self, run: RunIds) -> list[Chunk]:
        return [{"type": "start", "messageId": run.message}]

    def unfinished(self, call_end: Chunk) -> list[Chunk]:
        # A second start makes a client forget the deltas that it has had, if there were any.
        start = {name: value for name, value in call_end.items() if name != "input"} | {"type": "tool-input-start"}
        return [start, self.delta(("tool", call_end["toolCallId"]), dumps(call_end.get("input")).decode())]

    def end(self, run: RunIds, ending: Ending) -> list[Chunk]:
        match ending.outcome:
            case "failed":
                return [{"type": "error", "errorText": ending.reason}]
            case "stopped" | "skipped":
                return [{"type": "abort"}]
            case "waiting":
                return [{"type": "finish", "finishReason": "tool-calls"}]
            case "completed":
                reason = ending.reason.replace("_", "-") or "stop"
                return [{"type": "finish", "finishReason": reason if reason in _FINISH_REASONS else "other"}]

    def snapshot(self, messages: Sequence[Json], shown: Iterable[Chunk] = ()) -> None:
        return None

    def retract(
        self, kept: Sequence[Chunk], withdrawn: Sequence[Chunk], messages: Callable[[], Sequence[Json]]
    ) -> list[Chunk] | None:
        # `reset-step` removes the whole of the client's last step, so what is kept of that step is sent again.
        again = [chunk for chunk in _last_step(kept) if not chunk.get("transient")]
        chunks = [{"type": "reset-step"}, *again]
        # It cannot undo a new step, metadata or a change to an earlier step's part, and it closes lanes that an
        # earlier step left open. Trying it out catches all of those.
        works = self._client_state([*kept, *withdrawn, *chunks]) == self._client_state(kept)
        return chunks if works else None

    def _client_state(self, chunks: Iterable[Chunk]) -> tuple[Json, list[Lane]]:
        """The message and the open lanes of a client that has applied `chunks`."""
        draft = Draft()
        self.fold(draft, chunks)
        return draft.message(""), draft.lanes()


def _last_step(chunks: Sequence[Chunk]) -> Sequence[Chunk]:
    """The chunks after the last `start-step`."""
    for index in reversed(range(len(chunks))):
        if chunks[index]["type"] == "start-step":
            return chunks[index + 1 :]
    return chunks
