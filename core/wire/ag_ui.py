"""AG-UI's `RunAgentInput`, as an input. Of the history that a client resends, only its end is read."""

from typing import Any, Literal

from msgspec import Raw, Struct

from perdure.core.codecs.ag_ui.fold import read_result
from perdure.core.codecs.ag_ui.messages import CLIENT_CALL, user_message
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
from perdure.core.wire.previous import Glance, glance, last_in_ag_ui
from perdure.core.wire.sizes import fitted
from perdure.core.wire.values import OUTPUT_TOO_MANY, Allowance, members, objects, smallest_first


class _Resume(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Marks(Struct):
    tanstack: Json | None = None


class _ToolMessage(Struct):
    metadata: _Marks | None = None


class _Call(Struct, rename="camel"):
    tool_call_id: str


class _Address(Struct, rename="camel"):
    thread_id: str | None = None


class _RunAgentInput(Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: Raw
    tools: list[DeclaredTool] | None = None
    resume: list[_Resume] | None = None
    state: Any = None
    context: Any = None
    forwarded_props: Any = None


def thread_named(body: bytes) -> str:
    """The thread that a `RunAgentInput` names. Nothing else is built, since the caller is not known yet."""
    thread = parse(body, _Address, "RunAgentInput").thread_id
    if thread is None:
        _check_vocabulary(members(body, "request body"))
    return check_id(convert(thread, str, "`threadId`"), "threadId")


def _check_vocabulary(body: dict[str, Raw]) -> None:
    if "trigger" in body and "threadId" not in body:
        raise BadRequest("This is an AI SDK request, and this route speaks AG-UI's vocabulary.")


def ag_ui_request(body: bytes | Raw, id: str, caller: Any, *, tanstack: bool = False) -> tuple[str, Submit | Respond]:
    """The thread that a `RunAgentInput` names, and its input. One that brings nothing new follows a run.

    TanStack ends on an answered message only to regenerate. Any other client does so when it has fallen behind.
    """
    thread, input = _read(body, id, caller, tanstack)
    return thread, fitted(input, len(body))


def _read(body: bytes | Raw, id: str, caller: Any, tanstack: bool) -> tuple[str, Submit | Respond]:
    allowance = Allowance(body)
    unparsed = members(body, "request body")
    _check_vocabulary(unparsed)
    for name in unparsed.keys() - {"messages"}:
        allowance.spend(unparsed[name])
    run = parse(body, _RunAgentInput, "RunAgentInput")
    thread = check_id(run.thread_id, "threadId")
    request = check_id(run.run_id, "runId")
    messages = objects(run.messages, "`messages`")
    last = glance(messages[-1]) if messages else Glance()
    if last.role in ("system", "developer"):
        raise BadRequest(f"Only a user message can be sent, not a {last.role} message.")
    resumed = [_resume_answer(resume) for resume in run.resume or ()]
    if last.role != "user":
        return thread, Respond(id, _answers_since_user(messages, allowance) + resumed, request=request, caller=caller)
    sent = _sent(allowance.parse(messages[-1], dict[str, Any], "message"))
    answers = _answers_since_user(messages[:-1], allowance) + resumed
    fields = shallow(given(state=run.state, context=run.context, forwardedProps=run.forwarded_props), "request body")
    tools = client_tools(run.tools or [])
    asks_to_regenerate = isinstance(run.forwarded_props, dict) and run.forwarded_props.get("regenerate") is True
    rerun = tanstack or asks_to_regenerate
    submit = Submit(id, request, sent, rerun=rerun, answers=answers, fields=fields, caller=caller, client_tools=tools)
    submit.after = last_in_ag_ui(messages[:-1])
    return thread, submit


def _sent(message: Json) -> Json:
    """The user's message as it is stored. Its `agUi` holds what it takes to give it back as it came."""
    try:
        converted = user_message(shallow(message, "message"))
    except ValueError as error:
        raise BadRequest(str(error)) from None
    return sent_message(converted) | given(agUi=converted.get("agUi"))


def _answers_since_user(messages: list[Raw], allowance: Allowance) -> list[Answer]:
    """The answers in the tool messages that follow the last user message, newest first."""
    results = []
    for raw in reversed(messages):
        role = glance(raw).role
        if role == "user":
            break
        if role == "tool":
            results.append(raw)
    answers = {index: _tool_answers(results[index], allowance) for index in smallest_first(results)}
    return [answer for index in range(len(results)) for answer in answers[index]]


def _tool_answers(raw: Raw, allowance: Allowance) -> list[Answer]:
    call = parse(raw, _Call, "tool message").tool_call_id
    if not allowance.covers(raw):
        return [Answer(call, error=OUTPUT_TOO_MANY)]
    message = parse(raw, dict[str, Any], "message")
    convert(message, _ToolMessage, "tool message")
    content = message.get("content")
    is_json_in_a_string = isinstance(content, str) and content.lstrip().startswith(("[", "{"))
    if is_json_in_a_string and not allowance.covers(message["content"]):
        return [Answer(call, error=OUTPUT_TOO_MANY)]
    state, value = read_result({"content": None} | message)
    if state == "output-error":
        return [Answer(call, error=value)]
    # TanStack also writes each approval as a tool message, which is no output.
    is_decision = state == "output-denied" or (isinstance(value, dict) and value.get("pendingExecution") is True)
    if is_decision or not is_shallow_output(value):
        return []
    return [Answer(call, output=value)]


def _resume_answer(resume: _Resume) -> Answer:
    id = resume.interrupt_id
    payload = shallow(resume.payload, "resume payload")
    cancelled = resume.status == "cancelled"
    if id.startswith(CLIENT_CALL):
        call = id.removeprefix(CLIENT_CALL)
        return Answer(call, error="The client did not run this tool.") if cancelled else Answer(call, output=payload)
    if cancelled:
        return Answer(id, approved=False)
    match payload:
        case None:
            return Answer(id, approved=True)
        case {"approved": bool(approved), "reason": str(reason)}:
            return Answer(id, approved=approved, reason=reason)
        case {"approved": bool(approved)} | bool(approved):
            return Answer(id, approved=approved)
    raise BadRequest('An approval\'s `payload` must be true, false or {"approved": true or false}.')


def ticket(request: str, conversation: str) -> str:
    """A join names only a run, so the run id that we give a client names its conversation too."""
    return f"{request}~{conversation.encode().hex()}"


def read_ticket(run_id: str, conversation: str | None) -> tuple[str | None, str]:
    """The conversation and the request that a client means. Its run id may be a `ticket`."""
    request, tilde, suffix = run_id.rpartition("~")
    try:
        named = bytes.fromhex(suffix).decode()
    except ValueError:
        return conversation, run_id
    if tilde and conversation in (None, named):
        return named, request
    return conversation, run_id
