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
    if "messages" not in members:
        raise BadRequest("The request body has no `messages`.")
    messages = parse(members.pop("messages"), list[Raw], "`messages`")
    if not messages:
        raise BadRequest("`messages` is empty, so there is nothing to answer.")
    fields = shallow({name: parse(value, object, f"`{name[:40]}`") for name, value in members.items()}, "request body")
    chat = check_id(convert(fields.pop("id", None), str, "chat `id`"), "chat id") if over_http else ""
    regenerate = fields.pop("trigger", None) == "regenerate-message"
    if over_http:
        fields.pop("messageId", None)
    tools = client_tools(convert(fields.pop("clientTools", None) or [], list[DeclaredTool], "`clientTools`"))
    *before, last = (parse(raw, dict[str, Any], "message") for raw in messages[-2:])
    if last.get("role") == "assistant" and not regenerate:
        return chat, Respond(id, _answers_in(last), request=request, caller=caller)
    from_user = last.get("role") == "user" or not regenerate
    message = checked_user_message(last) if from_user else None
    after = convert(last.get("id"), str, "message id") if regenerate else None
    answers = _answers_in(before[0]) if before else []
    return chat, Submit(id, request, message, after, answers=answers, fields=fields, caller=caller, client_tools=tools)


def _answers_in(message: Json) -> list[Answer]:
    """The decisions and outputs that a client has filled in. Only those that were asked for will count."""
    if message.get("role") != "assistant":
        return []
    answers = []
    for raw in convert(message.get("parts"), list[Json], "message parts"):
        if "toolCallId" not in raw:
            continue
        part = convert(raw, _ToolPart, "tool part")
        if part.approval and part.approval.approved is not None:
            answers.append(Answer(part.approval.id, part.approval.approved, part.approval.reason))
        if part.state == "output-error":
            answers.append(Answer(part.tool_call_id, error=part.error_text))
        elif part.state == "output-available" and is_shallow_output(part.output):
            answers.append(Answer(part.tool_call_id, output=part.output))
    return answers
