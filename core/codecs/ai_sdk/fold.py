"""AI SDK chunks into a draft, with the result that the `ai` package's client gets.

`_FOLDERS`, at the end, names the function for each type of chunk. The result differs from the client's in two ways: a
call never goes back to an earlier state, and input that is still streaming is raw text.

A chunk about a call's input finds that call only within the current step, and otherwise begins a new one. A chunk about
its output or approval finds the latest call with that id, in any step.

Few chunks have an optional field, so a folder looks for those only if `len(chunk)` shows that some are unread.
"""

from collections.abc import Iterable

from perdure.core.codecs.draft import Draft, Folder, fold_with, ignore, parsed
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


def fold(draft: Draft, chunks: Iterable[Json]) -> None:
    fold_with(_FOLDERS, _data_part, draft, chunks)


def _carry(chunk: Json, part: Json, *fields: str) -> None:
    """Copy to the part those of the fields that the chunk has."""
    for field in fields:
        if chunk.get(field) is not None:
            part[field] = chunk[field]


def _prose(kind: str) -> dict[str, Folder]:
    """The folders for text or for reasoning."""
    end_fields = ("providerMetadata", "citations") if kind == "text" else ("providerMetadata",)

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
            _carry(chunk, part, *end_fields)

    return {f"{kind}-start": start, f"{kind}-delta": delta, f"{kind}-end": end}


def _describe(chunk: Json, part: Json, provider_field: str, *fields: str) -> None:
    """Copy a chunk's optional fields to its call. The call keeps the provider's metadata under `provider_field`."""
    _carry(chunk, part, "providerExecuted", "toolMetadata", *fields)
    if chunk.get("providerMetadata") is not None:
        part[provider_field] = chunk["providerMetadata"]


def _input(draft: Draft, chunk: Json, state: str) -> Json | None:
    """The call that an input chunk is for, moved to `state`. None if the call is already past that state."""
    id = chunk["toolCallId"]
    name = chunk["toolName"]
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
    part = _input(draft, chunk, "input-available")
    if part:
        part["input"] = chunk.get("input")
        if len(chunk) > 4:
            _describe(chunk, part, "callProviderMetadata", "title")


def _input_error(draft: Draft, chunk: Json) -> None:
    error = chunk["errorText"]
    part = _input(draft, chunk, "output-error")
    if part:
        part["input"] = chunk.get("input")
        part["errorText"] = error
        _describe(chunk, part, "resultProviderMetadata")


def _output_available(draft: Draft, chunk: Json) -> None:
    part = draft.call(chunk["toolCallId"])
    if part is None:
        return
    was_streaming = part["state"] == "input-streaming"
    if not draft.advance(part, "output-available", preliminary=chunk.get("preliminary") is True):
        return
    part["output"] = chunk.get("output")
    if was_streaming:
        _parse_cut_input(part)
    if len(chunk) > 3:
        _describe(chunk, part, "resultProviderMetadata", "preliminary")


def _output_error(draft: Draft, chunk: Json) -> None:
    error = chunk["errorText"]
    part = draft.call(chunk["toolCallId"])
    if part is None:
        return
    was_streaming = part["state"] == "input-streaming"
    draft.advance(part, "output-error")
    part["errorText"] = error
    if was_streaming:
        raw = _parse_cut_input(part)
        is_dynamic = "toolName" in part
        if raw and not is_dynamic:
            part["rawInput"] = raw
    if len(chunk) > 3:
        _describe(chunk, part, "resultProviderMetadata")


def _parse_cut_input(part: Json) -> str:
    """Give a call whose result came before the end of its input what had streamed of it. Returns that raw text."""
    raw: str = part.pop("input")
    encoding = part.pop("inputEncoding", None)
    if raw:
        part["input"] = raw if encoding == "text" else parsed(raw)
    return raw


def _output_denied(draft: Draft, chunk: Json) -> None:
    part = draft.call(chunk["toolCallId"])
    if part:
        draft.advance(part, "output-denied")


def _approval_request(draft: Draft, chunk: Json) -> None:
    approval = {"id": chunk["approvalId"]}
    _carry(chunk, approval, "signature")
    for source, field in (("approvalDescriptor", "descriptor"), ("reason", "requestReason")):
        if chunk.get(source) is not None:
            approval[field] = chunk[source]
    if "inputSchemaInput" in chunk:
        approval["inputSchemaInput"] = chunk["inputSchemaInput"]
    if chunk.get("isAutomatic") is True:
        approval["isAutomatic"] = True
    draft.ask(chunk["toolCallId"], approval)


def _approval_response(draft: Draft, chunk: Json) -> None:
    part = draft.decide(chunk["approvalId"], chunk["approved"], chunk.get("reason"))
    if part:
        _describe(chunk, part, "callProviderMetadata")


def _finish_step(draft: Draft, chunk: Json) -> None:
    if len(chunk) == 1:
        return
    for result in chunk.get("runningToolResults", ()):
        step = draft.step_part(result["toolCallId"])
        if step:
            step["runningToolResults"] = [*step.get("runningToolResults", ()), result]
    step = draft.step_part()
    if step and "lateToolCallIds" in chunk:
        step["lateToolCallIds"] = [*step.get("lateToolCallIds", ()), *chunk["lateToolCallIds"]]


def _whole_part(draft: Draft, chunk: Json) -> None:
    part = {"type": chunk["type"]}
    _carry(chunk, part, *_WHOLE_PARTS[chunk["type"]])
    draft.add(part)


def _metadata(draft: Draft, chunk: Json) -> None:
    draft.add_metadata(chunk.get("messageMetadata"))


def _data_part(draft: Draft, chunk: Json) -> None:
    """A `data-*` chunk adds a part, or replaces the data of the part with its type and id."""
    if chunk["type"].startswith("data-"):
        draft.add_whole(chunk)


_FOLDERS: dict[str, Folder] = {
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
