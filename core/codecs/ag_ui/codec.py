"""AG-UI events, written so that both `HttpAgent` and TanStack AI's `ChatClient` accept them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from perdure.core.codecs.ag_ui import fold as ag_ui_fold
from perdure.core.codecs.ag_ui.fold import (
    APPROVAL_REQUEST,
    APPROVAL_RESPONSE,
    METADATA,
    PRELIMINARY_OUTPUT,
    result_fields,
)
from perdure.core.codecs.ag_ui.messages import interrupts, result_id, to_ag_ui
from perdure.core.codecs.ag_ui.shorthand import Shorthand
from perdure.core.codecs.codec import NO_LANE, NO_SENSE, Chunk, Codec, Ending, Role, RunIds, Sense, given
from perdure.core.codecs.draft import Draft, Lane
from perdure.core.codecs.lines import LineReader
from perdure.core.codecs.shapes import AG_UI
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
_LANE_EVENTS = {
    **{start: (Role.OPEN, kind, key) for kind, (key, start, _) in _LANES.items()},
    **{end: (Role.CLOSE, kind, key) for kind, (key, _, end) in _LANES.items()},
    "SUBAGENT_ERROR": (Role.CLOSE, "subagent", "subagentRunId"),
    "TOOL_CALL_RESULT": (Role.RESULT, "tool", "toolCallId"),
}
_DELTAS = {
    "TEXT_MESSAGE_CONTENT": ("text", "messageId"),
    "REASONING_MESSAGE_CONTENT": ("reasoning", "messageId"),
    "TOOL_CALL_ARGS": ("tool", "toolCallId"),
}
_DELTA_TYPES = {kind: (type, key) for type, (kind, key) in _DELTAS.items()}
_CALL_NEWS = (APPROVAL_REQUEST, APPROVAL_RESPONSE, PRELIMINARY_OUTPUT)
_STICKY = ("REASONING_MESSAGE_START", "ACTIVITY_SNAPSHOT")


class AGUICodec(Codec):
    name = "ag-ui"
    watchers_retract = True
    reader = LineReader(*(f'{{"type":"{type}","{key}":ID,"delta":TEXT}}' for type, (_, key) in _DELTAS.items()))

    def sense(self, chunk: Chunk) -> Sense:
        type = chunk["type"]
        if delta := _DELTAS.get(type):
            plain = len(chunk) == 3 or (len(chunk) == 4 and "timestamp" in chunk)
            return Role.DELTA if plain else Role.RICH_DELTA, (delta[0], chunk[delta[1]]), chunk["delta"]
        if event := _LANE_EVENTS.get(type):
            role, kind, key = event
            if kind == "step" and "subagentRunId" in chunk:  # each subagent has its own step names
                kind = f"step:{chunk['subagentRunId']}"
            return role, (kind, chunk[key]), ""
        if type == "CUSTOM" and chunk["name"] in _CALL_NEWS:
            return Role.TOOL, ("tool", chunk["value"]["toolCallId"]), ""
        if type == "RUN_ERROR":
            return Role.ERROR, NO_LANE, chunk["message"]
        return NO_SENSE

    def fold(self, draft: Draft, chunks: Iterable[Chunk]) -> None:
        ag_ui_fold.fold(draft, chunks)

    def adopter(self) -> Callable[[Chunk], Sequence[Chunk]]:
        shorthand = Shorthand()
        open_calls: set[str] = set()

        def in_order(chunks: list[Chunk]) -> Iterator[Chunk]:
            """A call ends once, and before its result: HttpAgent lets no run finish with a call open."""
            for chunk in chunks:
                type, id = chunk["type"], chunk.get("toolCallId", "")
                if type == "TOOL_CALL_START":
                    open_calls.add(id)
                elif type in ("TOOL_CALL_END", "TOOL_CALL_RESULT") and id in open_calls:
                    open_calls.remove(id)
                    if type == "TOOL_CALL_RESULT":
                        yield {"type": "TOOL_CALL_END", "toolCallId": id}
                elif type == "TOOL_CALL_END":
                    continue
                yield chunk

        def adopt(chunk: Chunk) -> Sequence[Chunk]:
            chunk = AG_UI.checked(chunk)
            chunks = shorthand.expand(chunk)
            match chunk["type"]:
                case "RUN_STARTED" | "RUN_FINISHED":
                    chunks[-1:] = self._news_of_run(chunk)
                case "MESSAGES_SNAPSHOT":
                    del chunks[-1]
                case "REASONING_MESSAGE_START":
                    chunks[-1] = {**chunk, "role": "reasoning"}
                case "CUSTOM" if chunk["name"] in _CALL_NEWS:
                    if not (isinstance(chunk["value"], dict) and isinstance(chunk["value"].get("toolCallId"), str)):
                        raise ValueError(f"the `value` of the CUSTOM event {chunk['name']!r} needs a `toolCallId`")
            return list(in_order(chunks))

        return adopt

    def _news_of_run(self, event: Chunk) -> list[Chunk]:
        """What outlasts a producer's own start or finish: its metadata, and the calls it wants approved."""
        chunks = self.metadata(event["metadata"]) if event.get("metadata") else []
        match event.get("outcome"):
            case {"type": "interrupt", "interrupts": list(waiting)}:
                for interrupt in waiting:
                    match interrupt:
                        case {"id": str(approval), "toolCallId": str(id)}:
                            chunks += self.approval_request(id, approval)
                        case _:
                            raise ValueError("an interrupt needs an `id` and a `toolCallId`: only calls can wait")
        return chunks

    def lane(self, kind: str, stem: str, index: int) -> Lane:
        return kind, f"{stem}-{index}"

    def step_start(self) -> list[Chunk]:
        return []

    def step_end(self) -> list[Chunk]:
        return []

    def open(self, lane: Lane) -> list[Chunk]:
        kind, id = lane
        return [{"type": _LANES[kind][1], "messageId": id, "role": "assistant" if kind == "text" else "reasoning"}]

    def delta(self, lane: Lane, text: str) -> Chunk:
        type, key = _DELTA_TYPES[lane[0]]
        return {"type": type, key: lane[1], "delta": text}

    def close(self, lane: Lane, data: Json | None = None) -> list[Chunk]:
        kind, _, owner = lane[0].partition(":")
        key, _, type = _LANES[kind]
        extra = given(subagentRunId=owner or None, metadata={"providerMetadata": data} if data else None)
        return [{"type": type, key: lane[1], **extra}]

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
        else:
            outcome = given(type="success", pendingToolCallIds=[p["toolCallId"] for p in ending.client_calls] or None)
        return [{"type": "RUN_FINISHED", "threadId": run.conversation, "runId": run.request, "outcome": outcome}]

    def snapshot(self, messages: Sequence[Json], shown: Iterable[Chunk] = ()) -> list[Chunk]:
        history = to_ag_ui(messages)
        # HttpAgent keeps reasoning and activity that a snapshot leaves out, so first turn those into plain messages.
        ids = {chunk["messageId"] for chunk in shown if chunk["type"] in _STICKY} - {m["id"] for m in history}
        plain = [{"id": id, "role": "assistant"} for id in sorted(ids)]
        return [_snapshot(history + plain), _snapshot(history)] if plain else [_snapshot(history)]

    def retract(
        self, kept: Sequence[Chunk], withdrawn: Sequence[Chunk], messages: Callable[[], Sequence[Json]]
    ) -> list[Chunk]:
        wanted = self._open_lanes({}, kept)
        current = self._open_lanes(dict(wanted), withdrawn)
        # A snapshot makes TanStack forget open lanes. It picks text up again at the next delta, though it would
        # overwrite the text after a start; a call it picks up only from a start, with all of its arguments.
        calls = {lane: start for lane, start in wanted.items() if lane[0] == "tool"}
        chunks = [end for lane in reversed(current) if lane in calls or lane not in wanted for end in self.close(lane)]
        chunks += [start for lane, start in wanted.items() if lane not in calls and lane not in current]
        chunks += self.snapshot(messages(), withdrawn)
        if calls:
            draft = Draft()
            self.fold(draft, kept)
            for lane, start in calls.items():
                chunks += [start, self.delta(lane, (draft.call(lane[1]) or {}).get("input", ""))]
        return chunks

    def _open_lanes(self, lanes: dict[Lane, Chunk], chunks: Iterable[Chunk]) -> dict[Lane, Chunk]:
        for chunk in chunks:
            role, lane, _ = self.sense(chunk)
            if role is Role.OPEN:
                lanes[lane] = chunk
            elif role is Role.CLOSE:
                lanes.pop(lane, None)
        return lanes


def _snapshot(messages: list[Json]) -> Chunk:
    return {"type": "MESSAGES_SNAPSHOT", "messages": messages}


def _custom(name: str, value: Json) -> list[Chunk]:
    return [{"type": "CUSTOM", "name": name, "value": value}]


def _result(id: str, state: str, value: Any) -> list[Chunk]:
    return [{"type": "TOOL_CALL_RESULT", "messageId": result_id(id), "toolCallId": id, **result_fields(state, value)}]
