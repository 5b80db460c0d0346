"""AG-UI events into a draft.

`_FOLDERS`, at the end, names the function for each type of event. AG-UI does not mark where a model response begins, so
a new step starts with the first text, reasoning or call after a tool's result.

A reply is one UI message here and several messages in AG-UI, so parts keep what it takes to give those back:

| Part | Field | Holds |
|---|---|---|
| text, reasoning | `messageId` | its message's id |
| tool | `parentMessageId`, `arguments` | its assistant message's id, and the input's text |
| tool | `agUiResult` | its tool message, without the `content` if the output gives that back |
| any | `agUi` | other fields of its message or call: `metadata`, `name`, `encryptedValue` and so on |

Few events have an optional field, so a folder looks for those only if `len(event)` shows that some are unread.
"""

from collections.abc import Iterable
from typing import Any

from perdure.core.codecs.ag_ui.json_patch import patched
from perdure.core.codecs.draft import Draft, Folder, fold_with, ignore, is_call, parsed
from perdure.core.text import Json, dumps

# AG-UI has no events for these, so they travel as CUSTOM events, which leave a client's messages as they are.
METADATA = "perdure.metadata"
PART = "perdure.part"
APPROVAL_REQUEST = "perdure.approval-request"
APPROVAL_RESPONSE = "perdure.approval-response"
PRELIMINARY_OUTPUT = "perdure.preliminary-output"
CALL_NEWS = (APPROVAL_REQUEST, APPROVAL_RESPONSE, PRELIMINARY_OUTPUT)
"""The CUSTOM events whose `value` has a `toolCallId`."""

_USUAL_ROLES = ("assistant", "reasoning")
_FROM_A_MODEL = ("file", "data-provider-item")
"""Like text, these parts show that a new response has begun."""


def result_fields(state: str, value: Any) -> Json:
    """The `content` and `metadata` that carry an output or an error, in TanStack AI's convention."""
    if state == "output-denied":
        return {
            "content": '{"error":"The call was denied."}',
            "metadata": {"tanstack": {"toolResultOutcome": "denied"}},
        }
    if state == "output-error":
        return {"content": dumps({"error": value}).decode(), "metadata": {"tanstack": {"state": "output-error"}}}
    if isinstance(value, str):
        return {"content": value, "metadata": {"tanstack": {"toolResultKind": "text"}}}
    return {"content": dumps(value).decode()}


def read_result(result: Json) -> tuple[str, Any]:
    """The state that a `TOOL_CALL_RESULT` or a tool message gives its call, with the output or the error's text."""
    value = result["content"]
    metadata = result.get("metadata") or {}
    marks = metadata.get("tanstack") or {}
    if isinstance(value, str) and marks.get("toolResultKind") != "text":
        value = parsed(value)
    outcome = marks.get("toolResultOutcome")
    if outcome == "denied":
        return "output-denied", None
    failed = outcome == "cancelled" or marks.get("state") == "output-error" or result.get("error")
    if not failed:
        return "output-available", value
    error = result.get("error")
    if not error:
        error = value.get("error") if isinstance(value, dict) else value
    return "output-error", error if isinstance(error, str) else dumps(value).decode()


def fold(draft: Draft, events: Iterable[Json]) -> None:
    fold_with(_FOLDERS, ignore, draft, events)


def _keep(part: Json, event: Json, *fields: str) -> None:
    """Keep the event's metadata, and those of `fields` that it has, in the part's `agUi`."""
    kept = {field: event[field] for field in fields if event.get(field) is not None}
    metadata = event.get("metadata")
    if metadata is not None:
        earlier = part.get("agUi", {}).get("metadata", {})
        kept["metadata"] = {**earlier, **metadata}
        if "providerMetadata" in metadata:
            part["callProviderMetadata" if is_call(part) else "providerMetadata"] = metadata["providerMetadata"]
        if metadata.get("providerExecuted") and is_call(part):
            part["providerExecuted"] = True
    if kept:
        part["agUi"] = {**part.get("agUi", {}), **kept}


def _prose(kind: str, prefix: str) -> dict[str, Folder]:
    """The folders for text or for reasoning."""

    def start(draft: Draft, event: Json) -> None:
        id = event["messageId"]
        part = {"type": kind, "text": "", "state": "streaming", "messageId": id}
        draft.open((kind, id), part)
        if draft.step_has_result:
            draft.start_step()
        draft.add(part)
        draft.remember(id, part)
        if event.get("role") not in _USUAL_ROLES:
            _keep(part, event, "name", "subagentRunId", "role")
        elif len(event) > 3:
            _keep(part, event, "name", "subagentRunId")

    def content(draft: Draft, event: Json) -> None:
        part = draft.append((kind, event["messageId"]), event["delta"])
        if "metadata" in event:
            _keep(part, event)

    def end(draft: Draft, event: Json) -> None:
        part = draft.close((kind, event["messageId"]))
        part["state"] = "done"
        if "metadata" in event:
            _keep(part, event)

    return {f"{prefix}_START": start, f"{prefix}_CONTENT": content, f"{prefix}_END": end}


def _call_start(draft: Draft, event: Json) -> None:
    id = event["toolCallId"]
    name = event["toolCallName"]
    parent = event.get("parentMessageId")
    known = draft.step_call(id)
    # A known id is a new call only if it comes under another parent and after a result.
    if known and (known.get("parentMessageId") == parent or not draft.step_has_result):
        return
    if draft.step_has_result:
        draft.start_step()
    part = draft.add_call(id, name)
    fields_read = 3
    if parent is not None:
        part["parentMessageId"] = parent
        fields_read = 4
    if len(event) > fields_read:
        _keep(part, event, "subagentRunId")


def _call_args(draft: Draft, event: Json) -> None:
    part = draft.append(("tool", event["toolCallId"]), event["delta"])
    if "metadata" in event:
        _keep(part, event)


def _call_end(draft: Draft, event: Json) -> None:
    part = _whole_call(draft, event["toolCallId"])
    if "metadata" in event:
        _keep(part, event)


def _whole_call(draft: Draft, id: str) -> Json:
    """The call's part, with its input complete."""
    part, was_streaming = draft.complete_input(id)
    if was_streaming:
        raw = part["input"]
        part["arguments"] = raw
        part["input"] = parsed(raw) if raw else {}
    return part


def _call_result(draft: Draft, event: Json) -> None:
    message = {"id": event["messageId"]}
    state, value = read_result(event)
    part = _whole_call(draft, event["toolCallId"])
    draft.advance(part, state)
    if state == "output-available":
        part["output"] = value
    elif state == "output-error":
        part["errorText"] = value
    if event["content"] != result_fields(state, value)["content"]:
        message["content"] = event["content"]
    if len(event) > 4:
        message |= {field: event[field] for field in ("metadata", "subagentRunId") if field in event}
    part["agUiResult"] = message


def _encrypted_value(draft: Draft, event: Json) -> None:
    id = event["entityId"]
    part = draft.call(id) if event["subtype"] == "tool-call" else draft.recall(id)
    if part:
        _keep(part, {"encryptedValue": event["encryptedValue"]}, "encryptedValue")


def _activity(draft: Draft, event: Json) -> None:
    """An activity is a data part, which later events patch or replace."""
    id = event["messageId"]
    type = "data-" + event["activityType"]
    part = draft.recall(("activity", id))
    if part is None:
        part = {"type": type, "id": id, "data": event["content"]}
        draft.remember(("activity", id), part)
        draft.add(part)
    elif event["type"] == "ACTIVITY_DELTA":
        part.update(type=type, data=patched(part["data"], event["patch"]))
    elif event.get("replace", True):
        part.update(type=type, data=event["content"])
    _keep(part, {**event, "role": "activity"}, "role", "subagentRunId")


def _custom(draft: Draft, event: Json) -> None:
    name = event["name"]
    value = event["value"]
    if name == METADATA:
        draft.add_metadata(value)
    elif name == PART:
        if draft.step_has_result and value["type"] in _FROM_A_MODEL:
            draft.start_step()
        draft.add_whole(value)
    elif name == APPROVAL_REQUEST:
        _whole_call(draft, value["toolCallId"])
        draft.ask(value["toolCallId"], {"id": value["approvalId"]})
    elif name == APPROVAL_RESPONSE:
        draft.decide(value["approvalId"], value["approved"], value.get("reason"))
    elif name == PRELIMINARY_OUTPUT:
        part = _whole_call(draft, value["toolCallId"])
        if draft.advance(part, "output-available", preliminary=True):
            part["output"] = value.get("output")


_FOLDERS: dict[str, Folder] = {
    **_prose("text", "TEXT_MESSAGE"),
    **_prose("reasoning", "REASONING_MESSAGE"),
    "TOOL_CALL_START": _call_start,
    "TOOL_CALL_ARGS": _call_args,
    "TOOL_CALL_END": _call_end,
    "TOOL_CALL_RESULT": _call_result,
    "REASONING_ENCRYPTED_VALUE": _encrypted_value,
    "ACTIVITY_SNAPSHOT": _activity,
    "ACTIVITY_DELTA": _activity,
    "CUSTOM": _custom,
}
