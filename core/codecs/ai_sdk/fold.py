"""AI SDK chunks into a draft, with the result that the `ai` package's client gets.

It differs in two ways: a call never goes back to an earlier state, and input that is still streaming is raw text.
"""

from perdure.core.codecs.draft import Draft, Folder, ignore, parsed
from perdure.core.text import Json

# For each chunk that becomes a part as it is: the fields that the part keeps.
_WHOLE_PARTS = {
    "source-url": ("sourceId", "url", "title", "providerMetadata"),
    "source-document": ("sourceId", "mediaType", "title", "filename", "providerMetadata"),
    "file": ("mediaType", "url", "filename", "providerMetadata"),
    "reasoning-file": ("mediaType", "url", "providerMetadata"),
    "custom": ("kind", "providerMetadata"),
    "steering-message": ("id", "parts"),
}


def _carry(chunk: Json, part: Json, *fields: str) -> Json:
    for field in fields:
        if chunk.get(field) is not None:
            part[field] = chunk[field]
    return part


def _prose(kind: str) -> dict[str, Folder]:
    def start(draft: Draft, chunk: Json) -> None:
        part = {"type": kind, "text": "", "state": "streaming"}
        if kind == "reasoning":
            part["id"] = chunk["id"]
        if len(chunk) > 2:
            _carry(chunk, part, "providerMetadata")
        draft.open((kind, chunk["id"]), part)
        draft.add(part)

    def delta(draft: Draft, chunk: Json) -> None:
        part = draft.append((kind, chunk["id"]), chunk["delta"])
        if len(chunk) > 3:
            _carry(chunk, part, "providerMetadata")

    def end(draft: Draft, chunk: Json) -> None:
        part = draft.close((kind, chunk["id"]))
        part["state"] = "done"
        if len(chunk) > 2:
            _carry(chunk, part, "providerMetadata", *(("citations",) if kind == "text" else ()))

    return {f"{kind}-start": start, f"{kind}-delta": delta, f"{kind}-end": end}


def _describe(chunk: Json, part: Json, provider_field: str, *fields: str) -> None:
    _carry(chunk, part, "providerExecuted", "toolMetadata", *fields)
    if chunk.get("providerMetadata") is not None:
        part[provider_field] = chunk["providerMetadata"]


def _input(draft: Draft, chunk: Json, state: str) -> Json | None:
    """The part that an input chunk is for, moved to `state`. Such chunks find a call only within the step."""
    id, name = chunk["toolCallId"], chunk["toolName"]
    part = draft.step_call(id) or draft.add_call(id, name, dynamic=chunk.get("dynamic", False))
    if not draft.advance(part, state):
        return None
    if "toolName" in part:
        part["toolName"] = name
    else:
        part["type"] = "tool-" + name
    if "inputEncoding" in part:
        del part["inputEncoding"]
    return part


def _input_start(draft: Draft, chunk: Json) -> None:
    id = chunk["toolCallId"]
    part = draft.step_call(id)
    if part is None:
        part = draft.add_call(id, chunk["toolName"], dynamic=chunk.get("dynamic", False))
    elif _input(draft, chunk, "input-streaming"):
        draft.open(("tool", id), part, "input")
        part["input"] = ""
    else:
        return
    if len(chunk) > 3:
        _describe(chunk, part, "callProviderMetadata", "title", "inputEncoding")


def _input_delta(draft: Draft, chunk: Json) -> None:
    draft.append(("tool", chunk["toolCallId"]), chunk["inputTextDelta"])


def _input_available(draft: Draft, chunk: Json) -> None:
    if part := _input(draft, chunk, "input-available"):
        part["input"] = chunk.get("input")
        if len(chunk) > 4:
            _describe(chunk, part, "callProviderMetadata", "title")


def _input_error(draft: Draft, chunk: Json) -> None:
    error = chunk["errorText"]
    if part := _input(draft, chunk, "output-error"):
        part["input"], part["errorText"] = chunk.get("input"), error
        _describe(chunk, part, "resultProviderMetadata")


def _output(draft: Draft, chunk: Json, state: str, field: str, value: object) -> None:
    part = draft.call(chunk["toolCallId"])
    if part is None:
        return
    was_streaming = part["state"] == "input-streaming"
    if not draft.advance(part, state, preliminary=chunk.get("preliminary") is True and field == "output"):
        return
    part[field] = value
    if was_streaming:
        raw, encoding = part.pop("input"), part.pop("inputEncoding", None)
        if raw:
            part["input"] = raw if encoding == "text" else parsed(raw)
            if field == "errorText" and "toolName" not in part:
                part["rawInput"] = raw
    if len(chunk) > 3:
        _describe(chunk, part, "resultProviderMetadata", *(("preliminary",) if field == "output" else ()))


def _output_available(draft: Draft, chunk: Json) -> None:
    _output(draft, chunk, "output-available", "output", chunk.get("output"))


def _output_error(draft: Draft, chunk: Json) -> None:
    _output(draft, chunk, "output-error", "errorText", chunk["errorText"])


def _output_denied(draft: Draft, chunk: Json) -> None:
    if part := draft.call(chunk["toolCallId"]):
        draft.advance(part, "output-denied")


def _approval_request(draft: Draft, chunk: Json) -> None:
    approval = _carry(chunk, {"id": chunk["approvalId"]}, "signature")
    for source, field in (("approvalDescriptor", "descriptor"), ("reason", "requestReason")):
        if chunk.get(source) is not None:
            approval[field] = chunk[source]
    if "inputSchemaInput" in chunk:
        approval["inputSchemaInput"] = chunk["inputSchemaInput"]
    if chunk.get("isAutomatic") is True:
        approval["isAutomatic"] = True
    draft.ask(chunk["toolCallId"], approval)


def _approval_response(draft: Draft, chunk: Json) -> None:
    if part := draft.decide(chunk["approvalId"], chunk["approved"], chunk.get("reason")):
        _describe(chunk, part, "callProviderMetadata")


def _finish_step(draft: Draft, chunk: Json) -> None:
    if len(chunk) == 1:
        return
    for result in chunk.get("runningToolResults", ()):
        if step := draft.step_part(result["toolCallId"]):
            step["runningToolResults"] = [*step.get("runningToolResults", ()), result]
    if "lateToolCallIds" in chunk and (step := draft.step_part()):
        step["lateToolCallIds"] = [*step.get("lateToolCallIds", ()), *chunk["lateToolCallIds"]]


def _whole_part(draft: Draft, chunk: Json) -> None:
    draft.add(_carry(chunk, {"type": chunk["type"]}, *_WHOLE_PARTS[chunk["type"]]))


def _metadata(draft: Draft, chunk: Json) -> None:
    draft.add_metadata(chunk.get("messageMetadata"))


def fold_data(draft: Draft, chunk: Json) -> None:
    if not chunk["type"].startswith("data-") or chunk.get("transient"):
        return
    name = (chunk["type"], chunk.get("id"))
    if name[1] is not None and (part := draft.recall(name)):
        part["data"] = chunk["data"]
    else:
        part = dict(chunk)
        part.pop("toolCallId", None)  # that field is what marks a part as a call
        draft.remember(name, part)
        draft.add(part)


FOLDERS: dict[str, Folder] = {
    **_prose("text"),
    **_prose("reasoning"),
    **dict.fromkeys(_WHOLE_PARTS, _whole_part),
    **dict.fromkeys(("start", "finish", "message-metadata"), _metadata),
    **dict.fromkeys(("abort", "error"), ignore),
    "start-step": lambda draft, _: draft.start_step(),
    "finish-step": _finish_step,
    "reset-step": lambda draft, _: draft.reset_step(),
    "tool-input-start": _input_start,
    "tool-input-delta": _input_delta,
    "tool-input-available": _input_available,
    "tool-input-error": _input_error,
    "tool-approval-request": _approval_request,
    "tool-approval-response": _approval_response,
    "tool-output-available": _output_available,
    "tool-output-error": _output_error,
    "tool-output-denied": _output_denied,
}
