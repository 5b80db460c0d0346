"""The AI SDK's request body, as an input. Of the history that a client resends, only its end is read."""

from typing import Any

from msgspec import Raw, Struct

from perdure.core.inputs import Answer, Respond, Submit
from perdure.core.text import Json
from perdure.core.wire.checks import (
    BadRequest,
    DeclaredTool,
    check_id,
    checked_user_message,
    client_tools,
    convert,
    is_shallow_output,
    parse,
    shallow,
)
from perdure.core.wire.previous import id_of


class _Approval(Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _ToolPart(Struct, rename="camel"):
    tool_call_id: str
    state: str
    output: Any = None
    error_text: str = ""
    approval: _Approval | None = None


def ai_sdk_request(
    body: bytes | str, id: str, request: str, caller: Any, *, over_http: bool = False
) -> tuple[str, Submit | Respond]:
    """The chat that the body names (over HTTP only), and its input."""
    members = parse(body, dict[str, Raw], "request body")
    if "threadId" in members and "runId" in members and "trigger" not in members:
        raise BadRequest("This is an AG-UI request, and this route speaks the AI SDK's vocabulary.")
    messages = _take_messages(members)
    # What is left of these once our own members are taken out is the app's.
    fields = {name: parse(value, object, f"`{name[:40]}`") for name, value in members.items()}
    shallow(fields, "request body")
    chat = ""
    if over_http:
        chat = check_id(convert(fields.pop("id", None), str, "chat `id`"), "chat id")
        fields.pop("messageId", None)
    regenerate = fields.pop("trigger", None) == "regenerate-message"
    declared = convert(fields.pop("clientTools", None) or [], list[DeclaredTool], "`clientTools`")
    tools = client_tools(declared)

    previous = parse(messages[-2], dict[str, Any], "message") if len(messages) > 1 else {}
    last = parse(messages[-1], dict[str, Any], "message")
    if last.get("role") == "assistant" and not regenerate:
        return chat, Respond(id, _answers_in(last), request=request, caller=caller)
    # A regenerate may end on a message of any role. Otherwise the last message must be the user's.
    brings_a_message = last.get("role") == "user" or not regenerate
    message = checked_user_message(last) if brings_a_message else None
    after = convert(last.get("id"), str, "message id") if regenerate else None
    answers = _answers_in(previous)
    submit = Submit(id, request, message, after, answers=answers, fields=fields, caller=caller, client_tools=tools)
    submit.after = id_of(previous)
    return chat, submit


def _take_messages(members: dict[str, Raw]) -> list[Raw]:
    """Remove `messages` from the body's members. They stay unparsed, since only the last two are read."""
    if "messages" not in members:
        raise BadRequest("The request body has no `messages`.")
    messages = parse(members.pop("messages"), list[Raw], "`messages`")
    if not messages:
        raise BadRequest("`messages` is empty, so there is nothing to answer.")
    return messages


def _answers_in(message: Json) -> list[Answer]:
    """The decisions and outputs that a client has filled in. Only those that were asked for will count."""
    if message.get("role") != "assistant":
        return []
    answers = []
    for raw in convert(message.get("parts"), list[Json], "message parts"):
        if "toolCallId" not in raw:  # an answer needs only the id of its call, whatever type the client gave the part
            continue
        part = convert(raw, _ToolPart, "tool part")
        if part.approval and part.approval.approved is not None:
            answers.append(Answer(part.approval.id, part.approval.approved, part.approval.reason))
        if part.state == "output-error":
            answers.append(Answer(part.tool_call_id, error=part.error_text))
        elif part.state == "output-available" and is_shallow_output(part.output):
            answers.append(Answer(part.tool_call_id, output=part.output))
    return answers
