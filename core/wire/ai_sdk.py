"""The AI SDK's request body, as an input. Of the history that a client resends, only its end is read."""

from typing import Any

from msgspec import Raw, Struct

from perdure.core.codecs.codec import given
from perdure.core.inputs import Answer, Respond, Submit
from perdure.core.text import Json
from perdure.core.wire.checks import (
    BadRequest,
    DeclaredTool,
    check_id,
    client_tools,
    convert,
    is_shallow_output,
    parse,
    sent_message,
    shallow,
)
from perdure.core.wire.previous import Glance, glance, id_of
from perdure.core.wire.sizes import fitted
from perdure.core.wire.values import OUTPUT_TOO_MANY, Allowance, members, objects, smallest_first


class _Approval(Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Address(Struct):
    id: str | None = None


class _Part(Struct, rename="camel"):
    tool_call_id: Raw = Raw()


class _ToolPart(Struct, rename="camel"):
    tool_call_id: str
    state: str
    output: Raw = Raw(b"null")
    error_text: str = ""
    approval: _Approval | None = None


class _Attachment(Struct, rename="camel"):
    url: str
    content_type: str
    name: str | None = None


class _OlderFields(Struct):
    """Where AI SDK 4 has a message's text and files."""

    content: Any = None
    parts: list[Json] = []
    experimental_attachments: list[_Attachment] | None = None


def chat_named(body: bytes) -> str:
    """The chat that an HTTP body names. Nothing else is built, since the caller is not known yet."""
    id = parse(body, _Address, "request body").id
    if id is None:
        _check_vocabulary(members(body, "request body"))
    return _chat_id(id)


def ai_sdk_request(
    body: bytes | str, id: str, request: str, caller: Any, *, over_http: bool = False
) -> tuple[str, Submit | Respond]:
    """The chat that the body names (over HTTP only), and its input."""
    chat, input = _read(body, id, request, caller, over_http)
    return chat, fitted(input, len(body))


def _read(body: bytes | str, id: str, request: str, caller: Any, over_http: bool) -> tuple[str, Submit | Respond]:
    allowance = Allowance(body)
    unparsed = members(body, "request body")
    _check_vocabulary(unparsed)
    messages = _take_messages(unparsed)
    # What is left of these once our own members are taken out is the app's.
    fields = {name: allowance.parse(value, object, f"`{name[:40]}`") for name, value in unparsed.items()}
    shallow(fields, "request body")
    chat = ""
    if over_http:
        chat = _chat_id(fields.pop("id", None))
        fields.pop("messageId", None)
    regenerate = fields.pop("trigger", None) == "regenerate-message"
    declared = fields.pop("clientTools", None)
    tools = client_tools(convert(declared, list[DeclaredTool], "`clientTools`")) if declared else []

    previous = glance(messages[-2]) if len(messages) > 1 else Glance()
    last = glance(messages[-1])
    if last.role == "assistant" and not regenerate:
        return chat, Respond(id, _answers_in(last, allowance), request=request, caller=caller)
    # A regenerate may end on a message of any role. Otherwise the last message must be the user's.
    message = None
    if last.role == "user" or not regenerate:
        message = sent_message(_with_parts(allowance.parse(messages[-1], dict[str, Any], "message")))
    after = convert(last.id, str, "message id") if regenerate else None
    answers = _answers_in(previous, allowance)
    submit = Submit(id, request, message, after, answers=answers, fields=fields, caller=caller, client_tools=tools)
    submit.after = id_of(previous)
    return chat, submit


def _check_vocabulary(body: dict[str, Raw]) -> None:
    if "threadId" in body and "runId" in body and "trigger" not in body:
        raise BadRequest("This is an AG-UI request, and this route speaks the AI SDK's vocabulary.")


def _chat_id(value: object) -> str:
    id = check_id(convert(value, str, "chat `id`"), "chat id")
    if {".", ".."} & set(id.split("/")):
        raise BadRequest(f"The chat id {id[:40]!r} could not be resumed or stopped: a URL cannot hold `.` or `..`.")
    return id


def _with_parts(message: Json) -> Json:
    """The message, with any text and files that it has outside its parts moved into them."""
    older = convert(message, _OlderFields, "message")
    parts = list(older.parts)
    if older.content and not any(part.get("type") == "text" for part in parts):
        parts.append({"type": "text", "text": convert(older.content, str, "message `content`")})
    for file in older.experimental_attachments or ():
        parts.append(given(type="file", mediaType=file.content_type, url=file.url, filename=file.name))
    return message | {"parts": parts}


def _take_messages(body: dict[str, Raw]) -> list[Raw]:
    """Remove `messages` from the body's members. They stay unparsed, since only the last two are read."""
    if "messages" not in body:
        raise BadRequest("The request body has no `messages`.")
    messages = objects(body.pop("messages"), "`messages`")
    if not messages:
        raise BadRequest("`messages` is empty, so there is nothing to answer.")
    return messages


def _answers_in(message: Glance, allowance: Allowance) -> list[Answer]:
    """The decisions and outputs that a client has filled in. Only those that were asked for will count."""
    if message.role != "assistant":
        return []
    # An answer needs only the id of its call, whatever type the client gave the part.
    calls = [raw for raw in objects(message.parts, "message parts") if parse(raw, _Part, "part").tool_call_id]
    parts = [parse(raw, _ToolPart, "tool part") for raw in calls]
    outputs = [part.output for part in parts]
    fits = {index: allowance.covers(outputs[index]) for index in smallest_first(outputs)}
    answers = []
    for index, part in enumerate(parts):
        if part.approval and part.approval.approved is not None:
            answers.append(Answer(part.approval.id, part.approval.approved, part.approval.reason))
        if part.state == "output-error":
            answers.append(Answer(part.tool_call_id, error=part.error_text))
        elif part.state == "output-available":
            answers += _output_of(part) if fits[index] else [Answer(part.tool_call_id, error=OUTPUT_TOO_MANY)]
    return answers


def _output_of(part: _ToolPart) -> list[Answer]:
    output = parse(part.output, object, "tool output")
    return [Answer(part.tool_call_id, output=output)] if is_shallow_output(output) else []
