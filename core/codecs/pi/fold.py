"""pi's agent events into a draft, whether raw or adopted.

pi names a block by its `contentIndex`, which starts again in each message. Adopted and written events also carry an
`id`: the call's for a tool, and otherwise one that ends in `:{contentIndex}`. Only raw events restate content.
"""

from collections.abc import Iterable
from typing import Any

from perdure.core.codecs.draft import Draft, Folder, fold_with, ignore, is_settled, parsed
from perdure.core.text import Json, dumps

KINDS = {"text": "text", "thinking": "reasoning", "toolcall": "tool"}
"""The kind of lane for each prefix of an update's type."""


def result_of(form: str, value: Any) -> Json:
    """A pi tool result that `form` (`text`, `json`, `error` or `denied`) lets the fold read back."""
    text = dumps(value).decode() if form == "json" else value
    return {"content": [{"type": "text", "text": text}], "details": {"perdure": form}}


def block_of(update: Json) -> Json:
    """The block that a raw update is about, from the whole message that it repeats."""
    try:
        block = update["partial"]["content"][update["contentIndex"]]
    except (LookupError, TypeError):
        return {}
    return block if isinstance(block, dict) else {}


def signatures(block: Json) -> Json | None:
    """What a provider needs to see again of a block, as provider metadata."""
    found = {key: value for key, value in block.items() if value and (key.endswith("Signature") or key == "redacted")}
    return {"pi": found} if found else None


def fold(draft: Draft, events: Iterable[Json]) -> None:
    draft.notes.setdefault("blocks", {})  # the current message's parts, by lane
    # Updates are unwrapped here because they are most of a log, and a second dispatch for each would show.
    fold_with(_FOLDERS, ignore, draft, [event.get("assistantMessageEvent") or event for event in events])


def _prose(prefix: str) -> dict[str, Folder]:
    kind = KINDS[prefix]

    def start(draft: Draft, update: Json) -> Json:
        lane = (kind, update.get("id") or update["contentIndex"])
        part = {"type": kind, "text": "", "state": "streaming"}
        draft.open(lane, part)
        if "step_ended" in draft.notes:
            _start_step(draft)
        draft.add(part)
        draft.notes["blocks"][lane] = part
        return part

    def delta(draft: Draft, update: Json) -> None:
        lane, text = (kind, update.get("id") or update["contentIndex"]), update["delta"]
        try:
            draft.append(lane, text)
        except KeyError:
            if lane not in draft.notes["blocks"]:
                start(draft, update)
                draft.append(lane, text)

    def end(draft: Draft, update: Json) -> None:
        lane = (kind, update.get("id") or update["contentIndex"])
        if isinstance(update.get("content"), str):
            part = draft.notes["blocks"].get(lane) or start(draft, update)
            if draft.is_open(lane):
                draft.close(lane)
            part["text"] = update["content"]
        else:
            part = draft.close(lane)
        part["state"] = "done"
        if data := update.get("providerMetadata") or ("partial" in update and signatures(block_of(update))):
            part["providerMetadata"] = data

    return {f"{prefix}_start": start, f"{prefix}_delta": delta, f"{prefix}_end": end}


def _start_step(draft: Draft) -> None:
    draft.notes.pop("step_ended", None)
    draft.start_step()


def _call(draft: Draft, id: str, name: str) -> Json:
    if "step_ended" in draft.notes:
        _start_step(draft)
    return draft.step_call(id) or draft.add_call(id, name)


def _call_start(draft: Draft, update: Json) -> None:
    block = update if "id" in update else block_of(update)
    if id := block["id"]:
        part = _call(draft, id, update.get("toolName") or block["name"])
        if "contentIndex" in update:
            draft.notes["blocks"]["tool", update["contentIndex"]] = part


def _call_delta(draft: Draft, update: Json) -> None:
    id = update.get("id") or draft.notes["blocks"]["tool", update["contentIndex"]]["toolCallId"]
    draft.append(("tool", id), update["delta"])


def _call_end(draft: Draft, update: Json) -> None:
    call = update["toolCall"]
    part = _call(draft, call["id"], call["name"])
    if draft.advance(part, "input-available"):
        part["input"] = call.get("arguments", {})
        if data := update.get("providerMetadata") or (len(call) > 4 and signatures(call)):
            part["callProviderMetadata"] = data
        if update.get("providerExecuted"):
            part["providerExecuted"] = True


def block_end(index: int, block: Json) -> Json | None:
    """The update that would have ended a block of a whole message."""
    match block:
        case {"type": "text", "text": content} | {"type": "thinking", "thinking": content}:
            update = {"type": f"{block['type']}_end", "contentIndex": index, "content": content}
            return update | ({"providerMetadata": data} if (data := signatures(block)) else {})
        case {"type": "toolCall"}:
            return {"type": "toolcall_end", "contentIndex": index, "toolCall": block}
    return None


def _restate(draft: Draft, message: Json) -> None:
    ends = (block_end(index, block) for index, block in enumerate(message.get("content", ())))
    # A failed message holds a guess at the arguments of a cut call, which must not pass for the whole input.
    failed = message.get("stopReason") in ("error", "aborted")
    fold_with(_FOLDERS, ignore, draft, (end for end in ends if end and not (failed and "toolCall" in end)))


def _new_message(draft: Draft) -> None:
    for lane in draft.notes["blocks"]:
        if type(lane[1]) is int and draft.is_open(lane):  # the next message will reuse the index
            draft.close(lane)["state"] = "done"
    draft.notes["blocks"] = {}


def _message_end(draft: Draft, event: Json) -> None:
    message = event["message"]
    if message["role"] == "assistant":
        if "content" in message:
            _restate(draft, message)
            draft.notes["step_ended"] = True  # a log of message events alone has no `turn_start`
        _new_message(draft)
    elif message["role"] == "toolResult" and not is_settled(draft.call(message["toolCallId"]) or {}):
        _execution_end(draft, execution_end(message))


def execution_end(message: Json) -> Json:
    """The event that says what a `toolResult` message says."""
    result = {key: message[key] for key in ("content", "details") if key in message}
    call: Json = {key: message[key] for key in ("toolCallId", "toolName", "isError") if key in message}
    return {"type": "tool_execution_end", **call, "result": result}


def _turn_start(draft: Draft, event: Json) -> None:
    _new_message(draft)
    _start_step(draft)


def _executed(draft: Draft, event: Json) -> Json:
    """The part of the call that an execution event is about, with its input complete."""
    id = event["toolCallId"]
    part = draft.call(id) or draft.add_call(id, event["toolName"])
    if part["state"] == "input-streaming":
        draft.advance(part, "input-available")
        part["input"] = event["args"] if "args" in event else parsed(part["input"] or "{}")
    return part


def _text_of(result: Any) -> str:
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "".join([block["text"] for block in result["content"] if block.get("type") == "text"])
    return result if isinstance(result, str) else dumps(result).decode()


def _form_of(result: Any) -> Any:
    details = result.get("details") if isinstance(result, dict) else None
    return details.get("perdure") if isinstance(details, dict) else None


def _output_of(result: Any) -> Any:
    form = _form_of(result)
    if form not in ("json", "text"):
        return result
    text = result["content"][0]["text"]
    return parsed(text) if form == "json" else text


def _execution_update(draft: Draft, event: Json) -> None:
    output, part = _output_of(event["partialResult"]), _executed(draft, event)
    if draft.advance(part, "output-available", preliminary=True):
        part["output"] = output


def _execution_end(draft: Draft, event: Json) -> None:
    result = event["result"]
    if not event.get("isError"):
        state, fields = "output-available", {"output": _output_of(result)}
    elif _form_of(result) == "denied":
        state, fields = "output-denied", {}
    else:
        state, fields = "output-error", {"errorText": _text_of(result)}
    part = _executed(draft, event)
    draft.advance(part, state)
    part.update(fields)


_FOLDERS: dict[str, Folder] = {
    **_prose("text"),
    **_prose("thinking"),
    "toolcall_start": _call_start,
    "toolcall_delta": _call_delta,
    "toolcall_end": _call_end,
    "start": lambda draft, _: _new_message(draft),
    "done": lambda draft, update: _restate(draft, update["message"]),
    "turn_start": _turn_start,
    "message_start": lambda draft, _: _new_message(draft),
    "message_end": _message_end,
    "tool_execution_start": _executed,
    "tool_execution_update": _execution_update,
    "tool_execution_end": _execution_end,
    # pi has no events for these three.
    "tool_approval_request": lambda draft, event: draft.ask(event["toolCallId"], {"id": event["approvalId"]}),
    "tool_approval_response": lambda draft, e: draft.decide(e["approvalId"], e["approved"], e.get("reason")),
    "message_metadata": lambda draft, event: draft.add_metadata(event["metadata"]),
}
