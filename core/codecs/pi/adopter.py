"""A pi producer's events as a log that says each thing once."""

from perdure.core.codecs.codec import Chunk, given
from perdure.core.codecs.pi.fold import KINDS, block_end, block_of, execution_end, signatures
from perdure.core.codecs.shapes import PI, PI_UPDATE
from perdure.core.text import Json


def update_event(update: Json) -> Chunk:
    return {"type": "message_update", "assistantMessageEvent": update}


def stripped(event: Chunk) -> Chunk:
    """An event without the whole message that every update repeats, but with what only that message said."""
    match event:
        case {"type": "message_update", "assistantMessageEvent": {"type": str(type)} as update}:
            if "partial" not in update and "message" not in event:
                return event
            lean = {key: value for key, value in update.items() if key != "partial"}
            if type == "toolcall_start":
                block = block_of(update)
                lean = lean | given(id=block.get("id"), toolName=block.get("name"))
            elif type in ("text_end", "thinking_end"):
                lean = lean | given(providerMetadata=signatures(block_of(update)))
            return update_event(lean)
        case {"type": "turn_end" | "agent_end" as type}:
            return {"type": type}
    return event


class PiAdopter:
    """Gives each block an id, and turns restated content into deltas only where none were streamed: a continued
    reply is joined from deltas, so a restatement would overwrite the join."""

    def __init__(self) -> None:
        self._message = 0
        self._open: dict[int, tuple[str, str]] = {}  # the current message's open blocks: prefix and id, by index
        self._streamed: set[int] = set()
        self._ended: set[int] = set()
        self._settled: set[str] = set()

    def __call__(self, event: Chunk) -> list[Chunk]:
        event = stripped(PI.checked(event))
        if "assistantMessageEvent" in event and event["type"] != "message_update":
            raise ValueError(f"only a 'message_update' has an `assistantMessageEvent`, not {event['type']!r}")
        match event["type"]:
            case "message_update":
                return list(map(update_event, self._update(PI_UPDATE.checked(event["assistantMessageEvent"]))))
            case "message_end":
                return self._message_end(event["message"])
            case "message_start" | "agent_start" | "agent_end":
                return self._next_message()
            case "turn_start" | "turn_end":
                return [*self._next_message(), event]
            case "tool_execution_end":
                self._settled.add(event["toolCallId"])
            case "tool_approval_request" | "tool_approval_response" if not isinstance(event.get("toolCallId"), str):
                raise ValueError(f"`toolCallId` of the pi chunk {event['type']!r} must be a string")
            case type if type in ("done", "start") or type.partition("_")[0] in KINDS:
                raise ValueError(f"the pi update {type!r} belongs in a 'message_update', as `assistantMessageEvent`")
        return [event]

    def _update(self, update: Json) -> list[Json]:
        prefix, _, phase = update["type"].partition("_")
        if prefix == "done":
            return self._restate(update.get("message", {}))
        if prefix == "error":
            return [_failure(update.get("error", {}))]
        if prefix == "start":
            return []
        if prefix == "toolcall":
            return self._call(phase, update)
        if prefix in ("text", "thinking") and phase in ("start", "delta", "end"):
            return self._prose(prefix, phase, update)
        return [update]

    def _prose(self, prefix: str, phase: str, update: Json) -> list[Json]:
        index = update["contentIndex"]
        place = {"contentIndex": index, "id": f"{self._message}:{index}"}
        updates = []
        if index not in self._open:
            if phase == "end" and index in self._ended:
                return []
            self._open[index] = (prefix, place["id"])
            updates.append({"type": f"{prefix}_start", **place})
        text = update.get("delta") if phase == "delta" or index in self._streamed else update.get("content")
        if text:
            self._streamed.add(index)
            updates.append({"type": f"{prefix}_delta", **place, "delta": text})
        if phase == "end":
            del self._open[index]
            self._ended.add(index)
            updates.append(given(type=f"{prefix}_end", **place, providerMetadata=update.get("providerMetadata")))
        return updates

    def _call(self, phase: str, update: Json) -> list[Json]:
        index = update.get("contentIndex", -1)
        if phase == "end":
            if not all(isinstance(update["toolCall"].get(field), str) for field in ("id", "name")):
                raise ValueError("`toolCall` of the pi chunk 'toolcall_end' needs a string `id` and `name`")
            if index in self._ended:
                return []
            self._open.pop(index, None)
            self._ended |= {index} - {-1}
            return [update]
        if phase == "start" and update.get("id") and update.get("toolName"):
            self._open[index] = ("toolcall", update["id"])
            return [update]
        if phase == "delta" and index in self._open:
            return [{"type": "toolcall_delta", "id": update.get("id", self._open[index][1]), "delta": update["delta"]}]
        return []  # a call with no id yet has no lane; its end gives all of it

    def _restate(self, message: Json) -> list[Json]:
        content = message.get("content")
        ends = (block_end(index, block) for index, block in enumerate(content if isinstance(content, list) else ()))
        return [update for end in ends if end for update in self._update(PI_UPDATE.checked(end))]

    def _message_end(self, message: Json) -> list[Chunk]:
        if message.get("role") == "toolResult":
            end = PI.checked(execution_end(message))
            return [] if end["toolCallId"] in self._settled else self(end)
        if message.get("role") != "assistant":
            return []
        if message.get("stopReason") in ("error", "aborted"):
            return [update_event(_failure(message))]
        summary = {key: value for key, value in message.items() if key != "content"}
        updates = list(map(update_event, self._restate(message)))
        return [*updates, *self._next_message(), {"type": "message_end", "message": summary}]

    def _next_message(self) -> list[Chunk]:
        ends = [
            update_event({"type": f"{prefix}_end", "contentIndex": index, "id": id})
            for index, (prefix, id) in self._open.items()
            if prefix != "toolcall"
        ]
        self._message += bool(self._open or self._ended)
        self._open, self._streamed, self._ended = {}, set(), set()
        return ends


def _failure(message: Json) -> Json:
    error = str(message.get("errorMessage") or "The model's reply ended in an error.")
    return {"type": "error", "reason": message.get("stopReason", "error"), "error": {"errorMessage": error}}
