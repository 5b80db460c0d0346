"""AG-UI's `RunAgentInput`, as an input. Of the history that a client resends, only its end is read."""

from typing import Any, Literal

from msgspec import Raw, Struct

from perdure.core.codecs.ag_ui.fold import read_result
from perdure.core.codecs.ag_ui.messages import CLIENT_CALL, user_message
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
    tools: list[DeclaredTool] | None = None
    resume: list[_Resume] | None = None
    state: Any = None
    context: Any = None
    forwarded_props: Any = None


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
    tools = client_tools(run.tools or [])
    rerun = tanstack or (isinstance(run.forwarded_props, dict) and run.forwarded_props.get("regenerate") is True)
    return thread, Submit(
        id, request, sent, rerun=rerun, answers=answers, fields=fields, caller=caller, client_tools=tools
    )


def _tool_answers(message: Json) -> list[Answer]:
    call = convert(message, _ToolMessage, "tool message").tool_call_id
    state, value = read_result({"content": None} | message)
    if state == "output-error":
        return [Answer(call, error=value)]
    # TanStack also writes each approval as a tool message, which is no output.
    decision = state == "output-denied" or (isinstance(value, dict) and value.get("pendingExecution") is True)
    return [] if decision or not is_shallow_output(value) else [Answer(call, output=value)]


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


def read_ticket(run_id: str, conversation: str | None) -> tuple[str | None, str]:
    """The conversation and the request that a client means. A join names only a run, so ours carry both."""
    request, mark, suffix = run_id.rpartition("~")
    try:
        named = bytes.fromhex(suffix).decode()
    except ValueError:
        return conversation, run_id
    return (named, request) if mark and conversation in (None, named) else (conversation, run_id)
