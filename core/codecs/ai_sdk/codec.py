"""The AI SDK's UI message chunks, which `useChat` and `useAgentChat` read."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from perdure.core.codecs.ai_sdk.fold import FOLDERS, fold_data
from perdure.core.codecs.codec import NO_LANE, NO_SENSE, Chunk, Codec, Ending, Role, RunIds, Sense, given
from perdure.core.codecs.draft import Draft, Lane, fold_with
from perdure.core.codecs.lines import LineReader
from perdure.core.codecs.shapes import AI_SDK
from perdure.core.text import Json

_DELTAS = {
    "text-delta": ("text", "id", "delta"),
    "reasoning-delta": ("reasoning", "id", "delta"),
    "tool-input-delta": ("tool", "toolCallId", "inputTextDelta"),
}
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
_FINISH_REASONS = ("stop", "length", "content-filter", "tool-calls", "error", "interrupted", "other")


class AISDKCodec(Codec):
    name = "ai-sdk"
    watchers_retract = False
    reader = LineReader(
        '{"type":"text-delta","id":ID,"delta":TEXT}',
        '{"type":"reasoning-delta","id":ID,"delta":TEXT}',
        '{"type":"tool-input-delta","toolCallId":ID,"inputTextDelta":TEXT}',
    )

    def sense(self, chunk: Chunk) -> Sense:
        type = chunk["type"]
        if delta := _DELTAS.get(type):
            kind, id, text = delta
            return Role.DELTA if len(chunk) == 3 else Role.RICH_DELTA, (kind, chunk[id]), chunk[text]
        if (event := _LANE_EVENTS.get(type)) and event[2] in chunk:
            role, kind, id = event
            return Role.TOOL if chunk.get("preliminary") else role, (kind, chunk[id]), ""
        if type == "error":
            return Role.ERROR, NO_LANE, chunk["errorText"]
        return _STEPS.get(type, NO_SENSE)

    def fold(self, draft: Draft, chunks: Iterable[Chunk]) -> None:
        fold_with(FOLDERS, fold_data, draft, chunks)

    def adopter(self) -> Callable[[Chunk], Sequence[Chunk]]:
        asked: dict[str, str] = {}
        prose: dict[Lane, None] = {}

        def adopt(chunk: Chunk) -> Sequence[Chunk]:
            chunk = AI_SDK.checked(chunk)
            match chunk["type"]:
                case "finish" if chunk.get("finishReason") == "error":
                    return ({"type": "error", "errorText": "The producer finished with an error."},)
                case "start" | "finish":
                    return self.metadata(chunk["messageMetadata"]) if "messageMetadata" in chunk else ()
                case "done":  # Pydantic AI's name for the `[DONE]` that ends an HTTP body
                    return ()
                case "abort":
                    return ({"type": "error", "errorText": chunk.get("reason") or "The producer aborted."},)
                case "text-start" | "reasoning-start":
                    prose[self.sense(chunk)[1]] = None
                case "text-end" | "reasoning-end":
                    prose.pop(self.sense(chunk)[1], None)
                case "reset-step":  # the client forgets open lanes here, and would refuse to close them later
                    ends = [end for lane in prose for end in self.close(lane)]
                    prose.clear()
                    return (*ends, chunk)
                case "tool-approval-request":
                    asked[chunk["approvalId"]] = chunk["toolCallId"]
                case "tool-approval-response" if chunk["approvalId"] in asked:
                    return ({**chunk, "toolCallId": asked[chunk["approvalId"]]},)
            return (chunk,)

        return adopt

    def finish_reason(self, chunk: Chunk) -> str | None:
        reason = chunk.get("finishReason") if chunk.get("type") == "finish" else None
        return reason if isinstance(reason, str) else None

    def lane(self, kind: str, stem: str, index: int) -> Lane:
        return kind, f"{stem}-{index}"

    def step_start(self) -> list[Chunk]:
        return [{"type": "start-step"}]

    def step_end(self) -> list[Chunk]:
        return [{"type": "finish-step"}]

    def open(self, lane: Lane) -> list[Chunk]:
        return [{"type": f"{lane[0]}-start", "id": lane[1]}]

    def delta(self, lane: Lane, text: str) -> Chunk:
        kind, id = lane
        if kind == "tool":
            return {"type": "tool-input-delta", "toolCallId": id, "inputTextDelta": text}
        return {"type": "text-delta" if kind == "text" else "reasoning-delta", "id": id, "delta": text}

    def close(self, lane: Lane, data: Json | None = None) -> list[Chunk]:
        return [given(type=f"{lane[0]}-end", id=lane[1], providerMetadata=data or None)]

    def call_start(self, id: str, name: str, parent: str) -> list[Chunk]:
        return [{"type": "tool-input-start", "toolCallId": id, "toolName": name}]

    def call_end(
        self, id: str, name: str, input: Any, data: Json | None = None, *, provider_executed: bool = False
    ) -> list[Chunk]:
        extra = given(providerMetadata=data or None, providerExecuted=provider_executed or None)
        return [{"type": "tool-input-available", "toolCallId": id, "toolName": name, "input": input, **extra}]

    def call_rejected(self, id: str, name: str, input: Any, error: str, data: Json | None = None) -> list[Chunk]:
        return [{**self.call_end(id, name, input, data)[0], "type": "tool-input-error", "errorText": error}]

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

    def begin(self, run: RunIds) -> list[Chunk]:
        return [{"type": "start", "messageId": run.message}]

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
        step = next((at + 1 for at in range(len(kept) - 1, -1, -1) if kept[at]["type"] == "start-step"), 0)
        chunks = [{"type": "reset-step"}, *(chunk for chunk in kept[step:] if not chunk.get("transient"))]
        # `reset-step` cannot undo a new step, metadata or a change to an earlier step's part, and it closes lanes
        # that an earlier step left open. Trying it out catches all of those.
        wanted, reached = Draft(), Draft()
        self.fold(wanted, kept)
        self.fold(reached, (*kept, *withdrawn, *chunks))
        return chunks if (wanted.message(""), wanted.lanes()) == (reached.message(""), reached.lanes()) else None
