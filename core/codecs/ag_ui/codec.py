"""AG-UI events, written so that both `HttpAgent` and TanStack AI's `ChatClient` accept them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from perdure.core.codecs.ag_ui import fold as ag_ui_fold
from perdure.core.codecs.ag_ui.adopter import AGUIAdopter
from perdure.core.codecs.ag_ui.fold import (
    APPROVAL_REQUEST,
    APPROVAL_RESPONSE,
    CALL_NEWS,
    METADATA,
    PART,
    PRELIMINARY_OUTPUT,
    result_fields,
)
from perdure.core.codecs.ag_ui.messages import interrupts, result_id, to_ag_ui
from perdure.core.codecs.codec import (
    DELTA,
    NO_LANE,
    NO_SENSE,
    RICH_DELTA,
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
from perdure.core.text import Json

# For each kind of lane: its id field, and the types that open and close it.
_LANES = {
    "text": ("messageId", "TEXT_MESSAGE_START", "TEXT_MESSAGE_END"),
    "reasoning": ("messageId", "REASONING_MESSAGE_START", "REASONING_MESSAGE_END"),
    "tool": ("toolCallId", "TOOL_CALL_START", "TOOL_CALL_END"),
    "span": ("messageId", "REASONING_START", "REASONING_END"),
    "step": ("stepName", "STEP_STARTED", "STEP_FINISHED"),
    "subagent": ("subagentRunId", "SUBAGENT_STARTED", "SUBAGENT_FINISHED"),
}
# For each type that opens, closes or settles a lane: its role, the kind of the lane, and the lane's id field.
_LANE_EVENTS = {
    **{start: (Role.OPEN, kind, id_field) for kind, (id_field, start, _) in _LANES.items()},
    **{end: (Role.CLOSE, kind, id_field) for kind, (id_field, _, end) in _LANES.items()},
    "SUBAGENT_ERROR": (Role.CLOSE, "subagent", "subagentRunId"),
    "TOOL_CALL_RESULT": (Role.RESULT, "tool", "toolCallId"),
}
# For each type of delta: the kind of its lane, and the lane's id field.
_DELTAS = {
    "TEXT_MESSAGE_CONTENT": ("text", "messageId"),
    "REASONING_MESSAGE_CONTENT": ("reasoning", "messageId"),
    "TOOL_CALL_ARGS": ("tool", "toolCallId"),
}
_DELTA_TYPES = {kind: (type, id_field) for type, (kind, id_field) in _DELTAS.items()}
_STICKY = ("REASONING_MESSAGE_START", "ACTIVITY_SNAPSHOT")
"""These begin a message that `HttpAgent` keeps even when a snapshot leaves it out."""


class AGUICodec(Codec):
    name = "ag-ui"
    watchers_retract = True
    reader = LineReader(
        '{"type":"TEXT_MESSAGE_CONTENT","messageId":ID,"delta":TEXT}',
        '{"type":"REASONING_MESSAGE_CONTENT","messageId":ID,"delta":TEXT}',
        '{"type":"TOOL_CALL_ARGS","toolCallId":ID,"delta":TEXT}',
    )

    def sense(self, chunk: Chunk) -> Sense:
        type = chunk["type"]
        if type in _DELTAS:
            kind, id_field = _DELTAS[type]
            is_plain = len(chunk) == 3 or (len(chunk) == 4 and "timestamp" in chunk)
            role = DELTA if is_plain else RICH_DELTA
            return role, (kind, chunk[id_field]), chunk["delta"]
        if type in _LANE_EVENTS:
            role, kind, id_field = _LANE_EVENTS[type]
            if kind == "step" and "subagentRunId" in chunk:  # each subagent has its own step names
                kind = f"step:{chunk['subagentRunId']}"
            return role, (kind, chunk[id_field]), ""
        if type == "CUSTOM" and chunk["name"] in CALL_NEWS:
            return Role.TOOL, ("tool", chunk["value"]["toolCallId"]), ""
        if type == "RUN_ERROR":
            return Role.ERROR, NO_LANE, chunk["message"]
        return NO_SENSE

    def fold(self, draft: Draft, chunks: Iterable[Chunk]) -> None:
        ag_ui_fold.fold(draft, chunks)

    def adopter(self) -> Callable[[Chunk], Sequence[Chunk]]:
        return AGUIAdopter(self).adopt

    def part_in(self, chunk: Chunk) -> Json | None:
        is_a_part = chunk["type"] == "CUSTOM" and chunk["name"] == PART
        return chunk["value"] if is_a_part and stands_alone(chunk["value"]) else None

    def part_after(self, draft: Draft, chunk: Chunk) -> Json | None:
        if chunk["type"] in ("ACTIVITY_SNAPSHOT", "ACTIVITY_DELTA"):
            return draft.recall(("activity", chunk["messageId"]))
        return self.part_in(chunk)

    def version_of(self, chunk: Chunk) -> Hashable | None:
        match chunk["type"]:
            case "CUSTOM" if chunk["name"] == PRELIMINARY_OUTPUT:
                return "tool", chunk["value"]["toolCallId"]
            case "STATE_SNAPSHOT":
                return "state", chunk.get("subagentRunId")
            case "ACTIVITY_SNAPSHOT" if chunk.get("replace", True) and "metadata" not in chunk:
                return "activity", chunk["messageId"], chunk.get("subagentRunId")
        return super().version_of(chunk)

    def needs_earlier_versions(self, chunk: Chunk) -> bool:
        return chunk["type"] in ("STATE_DELTA", "ACTIVITY_DELTA")

    def lane(self, kind: str, stem: str, index: int) -> Lane:
        return kind, f"{stem}-{index}"

    def step_start(self) -> list[Chunk]:
        return []

    def step_end(self) -> list[Chunk]:
        return []

    def open(self, lane: Lane) -> list[Chunk]:
        kind, id = lane
        _, type, _ = _LANES[kind]
        return [{"type": type, "messageId": id, "role": "assistant" if kind == "text" else "reasoning"}]

    def delta(self, lane: Lane, text: str) -> Chunk:
        kind, id = lane
        type, id_field = _DELTA_TYPES[kind]
        return {"type": type, id_field: id, "delta": text}

    def close(self, lane: Lane, data: Json | None = None) -> list[Chunk]:
        kind, id = lane
        kind, _, subagent = kind.partition(":")
        id_field, _, type = _LANES[kind]
        metadata = {"providerMetadata": data} if data else None
        return [{"type": type, id_field: id, **given(subagentRunId=subagent or None, metadata=metadata)}]

    def call_start(self, id: str, name: str, parent: str) -> list[Chunk]:
        return [{"type": "TOOL_CALL_START", "toolCallId": id, "toolCallName": name, "parentMessageId": parent}]

    def call_end(
        self, id: str, name: str, input: Any, data: Json | None = None, *, provider_executed: bool = False
    ) -> list[Chunk]:
        metadata = given(providerMetadata=data or None, providerExecuted=provider_executed or None)
        return [given(type="TOOL_CALL_END", toolCallId=id, metadata=metadata or None)]

    def approval_request(self, id: str, approval: str) -> list[Chunk]:
        return _custom(APPROVAL_REQUEST, {"toolCallId": id, "approvalId": approval})

    def approval_response(self, id: str, approval: str, approved: bool, reason: str | None) -> list[Chunk]:
        return _custom(APPROVAL_RESPONSE, given(toolCallId=id, approvalId=approval, approved=approved, reason=reason))

    def output(self, id: str, name: str, output: Any, *, preliminary: bool = False) -> list[Chunk]:
        if preliminary:
            return _custom(PRELIMINARY_OUTPUT, {"toolCallId": id, "output": output})
        return _result(id, "output-available", output)

    def output_error(self, id: str, name: str, error: str) -> list[Chunk]:
        return _result(id, "output-error", error)

    def output_denied(self, id: str, name: str) -> list[Chunk]:
        return _result(id, "output-denied", None)

    def metadata(self, metadata: Json) -> list[Chunk]:
        return _custom(METADATA, metadata)

    def part(self, part: Json) -> list[Chunk]:
        return _custom(PART, part)

    def begin(self, run: RunIds) -> list[Chunk]:
        return [{"type": "RUN_STARTED", "threadId": run.conversation, "runId": run.request}]

    def end(self, run: RunIds, ending: Ending) -> list[Chunk]:
        outcome: Json
        if ending.outcome == "failed":
            return [{"type": "RUN_ERROR", "message": ending.reason}]
        if ending.outcome in ("stopped", "skipped"):
            outcome = {"type": "cancelled"}
        elif ending.approvals:
            outcome = {"type": "interrupt", "interrupts": interrupts(ending, run.request)}
        elif ending.runs_elsewhere and not ending.client_calls:
            outcome = {"type": "cancelled"}  # after a success that names no call, TanStack runs them all
        else:
            pending = [part["toolCallId"] for part in ending.client_calls]
            outcome = given(type="success", pendingToolCallIds=pending or None)
        return [{"type": "RUN_FINISHED", "threadId": run.conversation, "runId": run.request, "outcome": outcome}]

    def snapshot(self, messages: Sequence[Json], shown: Iterable[Chunk] = ()) -> list[Chunk]:
        history = to_ag_ui(messages)
        sticky = {chunk["messageId"] for chunk in shown if chunk["type"] in _STICKY}
        left_out = sticky - {message["id"] for message in history}
        if not left_out:
            return [_snapshot(history)]
        # A first snapshot turns those into plain messages, which the second can then remove.
        plain = [{"id": id, "role": "assistant"} for id in sorted(left_out)]
        return [_snapshot(history + plain), _snapshot(history)]

    def retract(
        self, kept: Sequence[Chunk], withdrawn: Sequence[Chunk], messages: Callable[[], Sequence[Json]]
    ) -> list[Chunk]:
        """A snapshot sets the messages, and the events around it set the lanes.

        A snapshot makes TanStack forget its open lanes. It picks text up again at the next delta, but a start would
        overwrite that text, so text opens before the snapshot. It picks a call up only from a start, so an open call
        ends before the snapshot and begins again after it.
        """
        wanted = self._open_lanes({}, kept)
        current = self._open_lanes(wanted, withdrawn)
        open_calls = {lane: start for lane, start in wanted.items() if lane[0] == "tool"}
        chunks: list[Chunk] = []
        for lane in reversed(current):
            if lane in open_calls or lane not in wanted:
                chunks += self.close(lane)
        for lane, start in wanted.items():
            if lane not in open_calls and lane not in current:
                chunks.append(start)
        chunks += self.snapshot(messages(), withdrawn)
        if open_calls:
            chunks += self._begin_again(open_calls, kept)
        return chunks

    def _open_lanes(self, before: dict[Lane, Chunk], chunks: Iterable[Chunk]) -> dict[Lane, Chunk]:
        """The lanes that are open after `chunks`, each with the event that opened it."""
        lanes = dict(before)
        for chunk in chunks:
            role, lane, _ = self.sense(chunk)
            if role is Role.OPEN:
                lanes[lane] = chunk
            elif role is Role.CLOSE:
                lanes.pop(lane, None)
        return lanes

    def _begin_again(self, calls: dict[Lane, Chunk], kept: Sequence[Chunk]) -> list[Chunk]:
        """Each call's start, and the arguments that `kept` gives it."""
        draft = Draft()
        self.fold(draft, kept)
        chunks: list[Chunk] = []
        for lane, start in calls.items():
            part = draft.call(lane[1]) or {}
            chunks += [start, self.delta(lane, part.get("input", ""))]
        return chunks


def _snapshot(messages: list[Json]) -> Chunk:
    return {"type": "MESSAGES_SNAPSHOT", "messages": messages}


def _custom(name: str, value: Json) -> list[Chunk]:
    return [{"type": "CUSTOM", "name": name, "value": value}]


def _result(id: str, state: str, value: Any) -> list[Chunk]:
    return [{"type": "TOOL_CALL_RESULT", "messageId": result_id(id), "toolCallId": id, **result_fields(state, value)}]
