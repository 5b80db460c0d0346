"""A pi producer's events, as a log that says each thing once.

pi streams a message as blocks (text, thinking or a call), and says most things several times. Every update carries the
whole message so far, a block's end restates its content, and `message_end` restates all the blocks. The adopter

- strips the repeated message from each update;
- gives each text and thinking block an id, `{message}:{contentIndex}`, since the index starts again in each message;
- turns restated content into a delta only if the block streamed none. A continued reply is joined from deltas, and a
  restatement would overwrite the join;
- adds a `block_signature` update for a signature that only the whole message has;
- ends the text and thinking blocks that are still open when the next message begins.
"""

from perdure.core.codecs.codec import Chunk, given
from perdure.core.codecs.pi.fold import KINDS, checksum, signatures
from perdure.core.codecs.pi.shapes import PI, PI_UPDATE
from perdure.core.codecs.vetting import vetted
from perdure.core.text import Json

_NO_INDEX = -1
"""Stands for the `contentIndex` of a call that has none, as in the events that we write."""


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
                block = _block_of(update)
                lean |= given(id=block.get("id"), toolName=block.get("name"))
            elif type in ("text_end", "thinking_end"):
                lean |= given(providerMetadata=signatures(_block_of(update)))
            return update_event(lean)
        case {"type": "turn_end" | "agent_end" as type}:
            return {"type": type}
    return event


class PiAdopter:
    def __init__(self) -> None:
        self._message = 0
        """How many earlier messages had blocks."""
        self._open: dict[int, tuple[str, str]] = {}
        """The prefix and id of each open block of the current message, by `contentIndex`."""
        self._streamed: set[int] = set()
        """The blocks of the current message that have had a delta."""
        self._ended: set[int] = set()
        self._signed: dict[int, Json | None] = {}
        """The signatures that each ended block has in the log."""
        self._settled_calls: set[str] = set()

    def adopt(self, event: Chunk) -> list[Chunk]:
        event = stripped(vetted(event, PI))
        type = event["type"]
        if type == "message_update":
            update = vetted(event["assistantMessageEvent"], PI_UPDATE)
            return list(map(update_event, self._update(update)))
        if "assistantMessageEvent" in event:
            raise ValueError(f"only a 'message_update' has an `assistantMessageEvent`, not {type!r}")
        match type:
            case "message_end":
                return self._message_end(event["message"])
            case "message_start" | "agent_start" | "agent_end":
                return self._next_message()
            case "turn_start" | "turn_end":
                return [*self._next_message(), event]
            case "tool_execution_end":
                self._settled_calls.add(event["toolCallId"])
            case "tool_approval_request" | "tool_approval_response" if not isinstance(event.get("toolCallId"), str):
                raise ValueError(f"`toolCallId` of the pi chunk {type!r} must be a string")
            case _ if _is_an_update(type):
                raise ValueError(f"the pi update {type!r} belongs in a 'message_update', as `assistantMessageEvent`")
        return [event]

    def _update(self, update: Json) -> list[Json]:
        prefix, _, phase = update["type"].partition("_")
        if prefix in ("text", "thinking") and phase in ("start", "delta", "end"):
            return self._prose(prefix, phase, update)
        match prefix:
            case "toolcall":
                return self._call(phase, update)
            case "start":
                return []
            case "done":
                return self._restate(update.get("message", {}))
            case "error":
                return [_failure(update.get("error", {}))]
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
        content_is_news = phase != "delta" and index not in self._streamed
        text = update.get("content" if content_is_news else "delta")
        if text:
            self._streamed.add(index)
            updates.append({"type": f"{prefix}_delta", **place, "delta": text})
        if phase == "end":
            del self._open[index]
            self._ended.add(index)
            self._signed[index] = update.get("providerMetadata")
            updates.append(given(type=f"{prefix}_end", **place, providerMetadata=update.get("providerMetadata")))
        return updates

    def _call(self, phase: str, update: Json) -> list[Json]:
        index = update.get("contentIndex", _NO_INDEX)
        if phase == "start" and update.get("id") and update.get("toolName"):
            self._open[index] = ("toolcall", update["id"])
            return [update]
        if phase == "delta" and index in self._open:
            _, id = self._open[index]
            return [{"type": "toolcall_delta", "id": update.get("id", id), "delta": update["delta"]}]
        if phase == "end":
            return self._call_end(index, update)
        return []  # a call that has no id yet has no lane, and its end will give all of it

    def _call_end(self, index: int, update: Json) -> list[Json]:
        call = update["toolCall"]
        if not (isinstance(call.get("id"), str) and isinstance(call.get("name"), str)):
            raise ValueError("`toolCall` of the pi chunk 'toolcall_end' needs a string `id` and `name`")
        if index in self._ended:
            return []
        self._open.pop(index, None)
        if index != _NO_INDEX:
            self._ended.add(index)
            self._signed[index] = signatures(call)
        return [update]

    def _restate(self, message: Json) -> list[Json]:
        """The updates for whatever a whole message says that has not been said yet."""
        content = message.get("content")
        if not isinstance(content, list):
            return []
        updates = []
        for index, block in enumerate(content):
            end = _block_end(index, block)
            if end and index in self._ended:
                updates += self._late_signature(index, vetted(end, PI_UPDATE), signatures(block))
            elif end:
                updates += self._update(vetted(end, PI_UPDATE))
        return updates

    def _late_signature(self, index: int, end: Json, data: Json | None) -> list[Json]:
        if data is None or data == self._signed.get(index):
            return []
        self._signed[index] = data
        update = {"type": "block_signature", "providerMetadata": data}
        if "toolCall" in end:
            return [{**update, "toolCallId": end["toolCall"].get("id")}]
        return [{**update, "id": f"{self._message}:{index}", "checksum": checksum(end.get("content", ""))}]

    def _message_end(self, message: Json) -> list[Chunk]:
        if message.get("role") == "toolResult":
            end = vetted(_execution_end(message), PI)
            return [] if end["toolCallId"] in self._settled_calls else self.adopt(end)
        if message.get("role") != "assistant":
            return []
        if message.get("stopReason") in ("error", "aborted"):
            # It is not restated: it holds a guess at a cut call's arguments, which must not pass for the whole input.
            return [update_event(_failure(message))]
        summary = {key: value for key, value in message.items() if key != "content"}
        updates = list(map(update_event, self._restate(message)))
        return [*updates, *self._next_message(), {"type": "message_end", "message": summary}]

    def _next_message(self) -> list[Chunk]:
        """Forget the current message's blocks, and return an end for its text and thinking that is still open."""
        ends = [
            update_event({"type": f"{prefix}_end", "contentIndex": index, "id": id})
            for index, (prefix, id) in self._open.items()
            if prefix != "toolcall"
        ]
        if self._open or self._ended:
            self._message += 1
        self._open.clear()
        self._streamed.clear()
        self._ended.clear()
        self._signed.clear()
        return ends


def _is_an_update(type: str) -> bool:
    prefix, _, _ = type.partition("_")
    return type in ("done", "start") or prefix in KINDS


def _block_of(update: Json) -> Json:
    """The block that an update is about, from the whole message that it repeats."""
    try:
        block = update["partial"]["content"][update["contentIndex"]]
    except (LookupError, TypeError):
        return {}
    return block if isinstance(block, dict) else {}


def _block_end(index: int, block: object) -> Json | None:
    """The update that would have ended a block of a whole message."""
    if not isinstance(block, dict):
        return None
    match block:
        case {"type": "text", "text": content} | {"type": "thinking", "thinking": content}:
            update = {"type": f"{block['type']}_end", "contentIndex": index, "content": content}
            return update | given(providerMetadata=signatures(block))
        case {"type": "toolCall"}:
            return {"type": "toolcall_end", "contentIndex": index, "toolCall": block}
    return None


def _execution_end(message: Json) -> Json:
    """The event that says what a `toolResult` message says."""
    result = {key: message[key] for key in ("content", "details") if key in message}
    call: Json = {key: message[key] for key in ("toolCallId", "toolName", "isError") if key in message}
    return {"type": "tool_execution_end", **call, "result": result}


def _failure(message: Json) -> Json:
    error = str(message.get("errorMessage") or "The model's reply ended in an error.")
    return {"type": "error", "reason": message.get("stopReason", "error"), "error": {"errorMessage": error}}
