"""Clients' request bodies, as inputs. Of the history that a client resends, only its end is read."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct

from perdure.core.codecs.ag_ui_fold import read_result
from perdure.core.codecs.ag_ui_messages import CLIENT_CALL, user_message
from perdure.core.inputs import Answer, Respond, Submit
from perdure.core.policy import MAX_ID_LENGTH, MAX_NESTING
from perdure.core.text import Json, loads

T = TypeVar("T")


class BadRequest(ValueError):
    """What a client sent cannot be used. The message is for the client."""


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


class _Message(Struct):
    id: str
    role: Literal["user", "assistant", "system"]
    parts: list[Json]
    metadata: Any = None


class _Tool(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Resume(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Marks(Struct):
    tanstack: Json | None = None


class _ToolMessage(Struct, rename="camel"):
    tool_call_id: str
    metadata: _Marks | None = None


class _RunAgentInput(Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[Raw]
    tools: list[_Tool] | None = None
    resume: list[_Resume] | None = None
    state: Any = None
    context: Any = None
    forwarded_props: Any = None


def parse(data: bytes | str | Raw, shape: type[T], what: str) -> T:
    try:
        value: T = loads(data, shape)
    except msgspec.DecodeError as error:
        raise BadRequest(f"Invalid {what}: {error}") from None
    return value


def convert(value: object, shape: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise BadRequest(f"Invalid {what}: {error}") from None


def check_id(id: str, what: str) -> str:
    if not 0 < len(id) <= MAX_ID_LENGTH or not id.isprintable():
        raise BadRequest(f"The {what} must be 1 to {MAX_ID_LENGTH} printable characters, not {id[:40]!r}.")
    return id


def shallow(value: T, what: str) -> T:
    """`value`, if it nests no deeper than the limit."""
    level: list[Any] = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return value
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise BadRequest(f"The {what} nests more than {MAX_NESTING} levels deep.")


def checked_message(value: object) -> Json:
    """A UI message of any role, with only the fields that are stored."""
    message = convert(shallow(value, "message"), _Message, "message")
    for part in message.parts:
        kind = part.get("type")
        if not isinstance(kind, str):
            raise BadRequest("Each part of a message needs a `type`.")
        needed = {"text": ("text",), "reasoning": ("text",), "file": ("url", "mediaType")}.get(kind, ())
        if kind.startswith("tool-") or kind == "dynamic-tool" or "toolCallId" in part:
            needed = ("toolCallId", "state")
        if missing := [name for name in needed if not isinstance(part.get(name), str)]:
            raise BadRequest(f"A {kind[:40]!r} part needs the string field `{missing[0]}`.")
    checked = {"id": check_id(message.id, "message id"), "role": message.role, "parts": message.parts}
    return checked if message.metadata is None else checked | {"metadata": message.metadata}


def checked_user_message(value: object) -> Json:
    message = checked_message(value)
    if message["role"] != "user":
        raise BadRequest(f"Only a user message can be sent, not a {message['role']} message.")
    for part in message["parts"]:
        if "toolCallId" in part or not (part["type"] in ("text", "file") or part["type"].startswith("data-")):
            raise BadRequest(f"A user message holds text, file and data parts, not {part['type'][:40]!r}.")
    return message


def text_message(id: str, text: str) -> Json:
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}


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
    tools = _client_tools(convert(fields.pop("clientTools", None) or [], list[_Tool], "`clientTools`"))
    *before, last = (parse(raw, dict[str, Any], "message") for raw in messages[-2:])
    if last.get("role") == "assistant" and not regenerate:
        return chat, Respond(id, _answers_in(last), request=request, caller=caller)
    from_user = last.get("role") == "user" or not regenerate
    message = checked_user_message(last) if from_user else None
    after = convert(last.get("id"), str, "message id") if regenerate else None
    answers = _answers_in(before[0]) if before else []
    return chat, Submit(id, request, message, after, answers=answers, fields=fields, caller=caller, client_tools=tools)


def ag_ui_request(body: bytes | Raw, id: str, caller: Any, *, tanstack: bool = False) -> tuple[str, Submit | Respond]:
    """The thread that a `RunAgentInput` names, and its input. One that brings nothing new follows a run.

    TanStack ends on an answered message only to regenerate. Any other client does so when it has fallen behind.
    """
    if "trigger" in (members := parse(body, dict[str, Raw], "request body")) and "threadId" not in members:
        raise BadRequest("This is an AI SDK request, and this route speaks AG-UI's vocabulary.")
    run = parse(body, _RunAgentInput, "RunAgentInput")
    thread, request = check_id(run.thread_id, "threadId"), check_id(run.run_id, "runId")
    answers: list[Answer] = []
    last = parse(run.messages[-1], dict[str, Any], "message") if run.messages else {}
    from_user = last.get("role") == "user"
    for raw in reversed(run.messages[:-1] if from_user else run.messages):
        message = parse(raw, dict[str, Any], "message")
        if message.get("role") == "tool":
            answers += _tool_answers(message)
        elif message.get("role") == "user":
            break
    answers += map(_resume_answer, run.resume or ())
    if not from_user:
        if last.get("role") in ("system", "developer"):
            raise BadRequest(f"Only a user message can be sent, not a {last['role']} message.")
        return thread, Respond(id, answers, request=request, caller=caller)
    try:
        sent = checked_user_message(user_message(shallow(last, "message")))
    except ValueError as error:
        raise BadRequest(str(error)) from None
    given = {"state": run.state, "context": run.context, "forwardedProps": run.forwarded_props}
    fields = shallow({name: value for name, value in given.items() if value is not None}, "request body")
    tools = _client_tools(run.tools or [])
    rerun = tanstack or (isinstance(run.forwarded_props, dict) and run.forwarded_props.get("regenerate") is True)
    return thread, Submit(
        id, request, sent, rerun=rerun, answers=answers, fields=fields, caller=caller, client_tools=tools
    )


def _client_tools(tools: Sequence[_Tool]) -> list[Json]:
    no_arguments = {"type": "object", "properties": {}}
    listed = [
        {
            "name": check_id(t.name, "tool name"),
            "description": t.description or "",
            "parameters": t.parameters or no_arguments,
        }
        for t in tools
    ]
    return shallow(listed, "list of tools")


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
        elif part.state == "output-available" and _fits(part.output):
            answers.append(Answer(part.tool_call_id, output=part.output))
    return answers


def _fits(output: object) -> bool:
    """A server tool's output comes back with the history, and may be deeper than a client's is allowed to be."""
    try:
        shallow(output, "tool output")
    except BadRequest:
        return False
    return True


def _tool_answers(message: Json) -> list[Answer]:
    call = convert(message, _ToolMessage, "tool message").tool_call_id
    state, value = read_result({"content": None} | message)
    if state == "output-error":
        return [Answer(call, error=value)]
    # TanStack also writes each approval as a tool message, which is no output.
    decision = state == "output-denied" or (isinstance(value, dict) and value.get("pendingExecution") is True)
    return [] if decision or not _fits(value) else [Answer(call, output=value)]


def _resume_answer(resume: _Resume) -> Answer:
    id, payload = resume.interrupt_id, shallow(resume.payload, "resume payload")
    cancelled = resume.status == "cancelled"
    if id.startswith(CLIENT_CALL):
        call = id.removeprefix(CLIENT_CALL)
        return Answer(call, error="The client did not run this tool.") if cancelled else Answer(call, output=payload)
    if cancelled:
        return Answer(id, approved=False)
    decision = payload.get("approved") if isinstance(payload, dict) else True if payload is None else payload
    if not isinstance(decision, bool):
        raise BadRequest('An approval\'s `payload` must be true, false or {"approved": true or false}.')
    reason = payload.get("reason") if isinstance(payload, dict) else None
    return Answer(id, decision, reason if isinstance(reason, str) else None)
