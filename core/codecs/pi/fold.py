"""pi's agent events into a draft.

`_FOLDERS`, at the end, names the function for each type of event, and for each type of the updates that a
`message_update` wraps. The adopter has already given every block an `id`, so a lane is named by that alone.

A pi tool result is a list of content blocks. One that we wrote says in `details.perdure` which form of value its text
holds, so that the fold can give that value back. A producer's own result becomes the output as it is.
"""

from collections.abc import Iterable
from typing import Any
from zlib import crc32

from perdure.core.codecs.draft import Draft, Folder, fold_with, ignore, parsed
from perdure.core.text import Json, as_text, dumps

KINDS = {"text": "text", "thinking": "reasoning", "toolcall": "tool"}
"""The kind of lane for each prefix of an update's type."""


def result_of(form: str, value: Any) -> Json:
    """A pi tool result that `form` (`text`, `json`, `error` or `denied`) lets the fold read back."""
    text = dumps(value).decode() if form == "json" else value
    return {"content": [{"type": "text", "text": text}], "details": {"perdure": form}}


def signatures(block: Json) -> Json | None:
    """What a provider needs to see again of a block, as provider metadata."""
    found = {key: value for key, value in block.items() if value and (key.endswith("Signature") or key == "redacted")}
    return {"pi": found} if found else None


def checksum(text: str) -> int:
    return crc32(dumps(text))


def fold(draft: Draft, events: Iterable[Json]) -> None:
    # Updates are unwrapped here because they are most of a log, and a second dispatch for each would show.
    unwrapped = [event.get("assistantMessageEvent") or event for event in events]
    fold_with(_FOLDERS, ignore, draft, unwrapped)


def _prose(prefix: str) -> dict[str, Folder]:
    """The folders for text or for thinking."""
    kind = KINDS[prefix]

    def start(draft: Draft, update: Json) -> None:
        part = {"type": kind, "text": "", "state": "streaming"}
        draft.open((kind, update["id"]), part)
        draft.add(part)
        draft.remember(update["id"], part)

    def delta(draft: Draft, update: Json) -> None:
        draft.append((kind, update["id"]), update["delta"])

    def end(draft: Draft, update: Json) -> None:
        part = draft.close((kind, update["id"]))
        part["state"] = "done"
        if update.get("providerMetadata"):
            part["providerMetadata"] = update["providerMetadata"]

    return {f"{prefix}_start": start, f"{prefix}_delta": delta, f"{prefix}_end": end}


def _block_signature(draft: Draft, update: Json) -> None:
    """After a join, a block's id may name other text than was signed. That part is left as it is."""
    if "toolCallId" in update:
        call = draft.call(update["toolCallId"])
        if call:
            call["callProviderMetadata"] = update["providerMetadata"]
        return
    part = draft.recall(update["id"])
    if part and checksum(part["text"]) == update["checksum"]:
        part["providerMetadata"] = update["providerMetadata"]


def _call(draft: Draft, id: str, name: str) -> Json:
    return draft.step_call(id) or draft.add_call(id, name)


def _call_start(draft: Draft, update: Json) -> None:
    _call(draft, update["id"], update["toolName"])


def _call_delta(draft: Draft, update: Json) -> None:
    draft.append(("tool", update["id"]), update["delta"])


def _call_end(draft: Draft, update: Json) -> None:
    call = update["toolCall"]
    part = _call(draft, call["id"], call["name"])
    if not draft.advance(part, "input-available"):
        return
    part["input"] = call.get("arguments", {})
    data = update.get("providerMetadata")
    if not data and len(call) > 4:  # it has more than a type, an id, a name and arguments
        data = signatures(call)
    if data:
        part["callProviderMetadata"] = data
    if update.get("providerExecuted"):
        part["providerExecuted"] = True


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
    return as_text(result)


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
    output = _output_of(event["partialResult"])
    part = _executed(draft, event)
    if draft.advance(part, "output-available", preliminary=True):
        part["output"] = output


def _execution_end(draft: Draft, event: Json) -> None:
    result = event["result"]
    if not event.get("isError"):
        outcome = {"state": "output-available", "output": _output_of(result)}
    elif _form_of(result) == "denied":
        outcome = {"state": "output-denied"}
    else:
        outcome = {"state": "output-error", "errorText": _text_of(result)}
    part = _executed(draft, event)
    draft.advance(part, outcome["state"])
    part.update(outcome)


def _approval_request(draft: Draft, event: Json) -> None:
    draft.ask(event["toolCallId"], {"id": event["approvalId"]})


def _approval_response(draft: Draft, event: Json) -> None:
    draft.decide(event["approvalId"], event["approved"], event.get("reason"))


_FOLDERS: dict[str, Folder] = {
    **_prose("text"),
    **_prose("thinking"),
    "toolcall_start": _call_start,
    "toolcall_delta": _call_delta,
    "toolcall_end": _call_end,
    "turn_start": lambda draft, _: draft.start_step(),
    "tool_execution_start": _executed,
    "tool_execution_update": _execution_update,
    "tool_execution_end": _execution_end,
    # pi has no events for these, so they are our own.
    "block_signature": _block_signature,
    "tool_approval_request": _approval_request,
    "tool_approval_response": _approval_response,
    "message_part": lambda draft, event: draft.add_whole(event["part"]),
    "message_metadata": lambda draft, event: draft.add_metadata(event["metadata"]),
}
