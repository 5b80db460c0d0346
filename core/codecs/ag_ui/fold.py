"""AG-UI events into a draft.

A reply is one UI message here and several messages in AG-UI, so parts keep what it takes to give those back:

| Part | Field | Holds |
|---|---|---|
| text, reasoning | `messageId` | its message's id |
| tool | `parentMessageId`, `arguments` | its assistant message's id, and the input's text |
| tool | `agUiResult` | its tool message, without the `content` if the output gives that back |
| any | `agUi` | other fields of its message or call: `metadata`, `name`, `encryptedValue` and so on |
"""

from collections.abc import Iterable
from typing import Any

from perdure.core.codecs.ag_ui.json_patch import patched
from perdure.core.codecs.ag_ui.shorthand import SHORTHAND, Shorthand
from perdure.core.codecs.draft import Draft, Folder, fold_with, ignore, parsed
from perdure.core.text import Json, dumps

# AG-UI has no events for these, so they travel as CUSTOM events, which leave a client's messages as they are.
METADATA = "perdure.metadata"
APPROVAL_REQUEST = "perdure.approval-request"
APPROVAL_RESPONSE = "perdure.approval-response"
PRELIMINARY_OUTPUT = "perdure.preliminary-output"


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
    value, marks = result["content"], (result.get("metadata") or {}).get("tanstack") or {}
    if isinstance(value, str) and marks.get("toolResultKind") != "text":
        value = parsed(value)
    outcome = marks.get("toolResultOutcome")
    if outcome == "denied":
        return "output-denied", None
    if outcome == "cancelled" or marks.get("state") == "output-error" or result.get("error"):
        error = result.get("error") or (value.get("error") if isinstance(value, dict) else value)
        return "output-error", error if isinstance(error, str) else dumps(value).decode()
    return "output-available", value


def fold(draft: Draft, events: Iterable[Json]) -> None:
    fold_with(_FOLDERS, ignore, draft, events)


def _keep(part: Json, event: Json, *fields: str) -> None:
    kept = {field: event[field] for field in fields if event.get(field) is not None}
    if (metadata := event.get("metadata")) is not None:
        kept["metadata"] = {**part.get("agUi", {}).get("metadata", {}), **metadata}
        if "providerMetadata" in metadata:
            part["callProviderMetadata" if "toolCallId" in part else "providerMetadata"] = metadata["providerMetadata"]
        if "toolCallId" in part and metadata.get("providerExecuted"):
            part["providerExecuted"] = True
    if kept:
        part["agUi"] = {**part.get("agUi", {}), **kept}


def _prose(kind: str, prefix: str) -> dict[str, Folder]:
    def start(draft: Draft, event: Json) -> None:
        id = event["messageId"]
        part = {"type": kind, "text": "", "state": "streaming", "messageId": id}
        draft.open((kind, id), part)
        if draft.step_has_result:
            draft.start_step()
        draft.add(part)
        draft.remember(id, part)
        role = event.get("role")
        if len(event) > 2 + (role in ("assistant", "reasoning")):
            _keep(part, event, "name", "subagentRunId", *(() if role in ("assistant", "reasoning") else ("role",)))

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
    id, name, parent = event["toolCallId"], event["toolCallName"], event.get("parentMessageId")
    known = draft.step_call(id)
    if known and (known.get("parentMessageId") == parent or not draft.step_has_result):
        return
    if draft.step_has_result:
        draft.start_step()
    part = draft.add_call(id, name)
    if parent is not None:
        part["parentMessageId"] = parent
    if len(event) > 3 + (parent is not None):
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
        raw = part["arguments"] = part["input"]
        part["input"] = parsed(raw) if raw else {}
    return part


def _call_result(draft: Draft, event: Json) -> None:
    message = {"id": event["messageId"]}
    state, value = read_result(event)
    part = _whole_call(draft, event["toolCallId"])
    draft.advance(part, state)
    if state != "output-denied":
        part["output" if state == "output-available" else "errorText"] = value
    if event["content"] != result_fields(state, value)["content"]:
        message["content"] = event["content"]
    if len(event) > 4:
        message |= {field: event[field] for field in ("metadata", "subagentRunId") if field in event}
    part["agUiResult"] = message


def _encrypted_value(draft: Draft, event: Json) -> None:
    id = event["entityId"]
    if part := draft.call(id) if event["subtype"] == "tool-call" else draft.recall(id):
        _keep(part, {"encryptedValue": event["encryptedValue"]}, "encryptedValue")


def _activity(draft: Draft, event: Json) -> None:
    id, type = event["messageId"], "data-" + event["activityType"]
    part = draft.recall(("activity", id))
    if part is None:
        part = {"type": type, "id": id, "data": event["content"]}
        draft.remember(("activity", id), part)
        draft.add(part)
    elif event["type"] == "ACTIVITY_DELTA":
        part["type"], part["data"] = type, patched(part["data"], event["patch"])
    elif event.get("replace", True):
        part["type"], part["data"] = type, event["content"]
    _keep(part, {**event, "role": "activity"}, "role", "subagentRunId")


def _custom(draft: Draft, event: Json) -> None:
    name, value = event["name"], event["value"]
    if name == METADATA:
        draft.add_metadata(value)
    elif name == APPROVAL_REQUEST:
        _whole_call(draft, value["toolCallId"])
        draft.ask(value["toolCallId"], {"id": value["approvalId"]})
    elif name == APPROVAL_RESPONSE:
        draft.decide(value["approvalId"], value["approved"], value.get("reason"))
    elif name == PRELIMINARY_OUTPUT:
        part = _whole_call(draft, value["toolCallId"])
        if draft.advance(part, "output-available", preliminary=True):
            part["output"] = value.get("output")


def _shorthand(draft: Draft, event: Json) -> None:
    """Adopted logs hold no shorthand, but a recording of another server's stream may."""
    try:
        events = draft.notes.setdefault("shorthand", Shorthand()).expand(event)
    except ValueError:
        return
    fold(draft, (expanded for expanded in events if expanded is not event))


_FOLDERS: dict[str, Folder] = {
    **_prose("text", "TEXT_MESSAGE"),
    **_prose("reasoning", "REASONING_MESSAGE"),
    **dict.fromkeys(SHORTHAND, _shorthand),
    "RUN_FINISHED": _shorthand,
    "TOOL_CALL_START": _call_start,
    "TOOL_CALL_ARGS": _call_args,
    "TOOL_CALL_END": _call_end,
    "TOOL_CALL_RESULT": _call_result,
    "REASONING_ENCRYPTED_VALUE": _encrypted_value,
    "ACTIVITY_SNAPSHOT": _activity,
    "ACTIVITY_DELTA": _activity,
    "CUSTOM": _custom,
}
