"""The frames of the `cf_agent_*` WebSocket protocol."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from msgspec import Raw, Struct

from perdure.core import inputs as i
from perdure.core.codecs.codec import Chunk, Ending, given
from perdure.core.text import Json, dumps
from perdure.core.wire.ag_ui import ag_ui_request
from perdure.core.wire.ai_sdk import ai_sdk_request
from perdure.core.wire.checks import (
    BadRequest,
    check_id,
    checked_user_message,
    convert,
    parse,
    sent_message,
    shallow,
    text_message,
)
from perdure.core.wire.previous import glance
from perdure.core.wire.sizes import fitted
from perdure.core.wire.values import Allowance, check_frame, objects

T = TypeVar("T")

_OUTCOMES = {"completed": "completed", "waiting": "completed", "stopped": "aborted", "failed": "error"}
_MAX_PROBED_REQUESTS = 16
_NAME_OR_NULL: Any = str | None

# From the client


class Probe(Struct, frozen=True):
    """Asks whether there is a stream to resume."""

    id: str | None
    requests: Sequence[str]


class Ack(Struct, frozen=True):
    """Accepts the offer of a stream."""

    request: str


class Rpc(Struct, frozen=True):
    id: Any


class Malformed(Struct, frozen=True):
    reason: str
    request: str | None = None


Frame: TypeAlias = i.Input | Probe | Ack | Rpc | Malformed


class _Init(Struct):
    body: str


class _Envelope(Struct, rename="camel"):
    type: str
    id: Raw = Raw(b"null")
    run_id: Raw = Raw(b"null")
    init: Raw = Raw()


class _Members(Struct, rename="camel"):
    """The members of every chat frame but a request. Each type reads its own."""

    id: str | None = None
    messages: Raw = Raw()
    probe_id: str | None = None
    request_ids: list[str] | None = None
    tool_call_id: str | None = None
    output: Any = None
    state: str | None = None
    error_text: str | None = None
    approved: bool | None = None
    reason: str | None = None
    auto_continue: bool | None = None
    text: str | None = None
    input: Raw = Raw()


def parse_frame(data: str | bytes, id: str, caller: Any, speaks: str, reads: str | None) -> Frame | None:
    """What a frame asks, or None if it is not about chat. The agent `speaks` one vocabulary; the client `reads` one."""
    request = None
    try:
        if not isinstance(data, str):
            raise BadRequest("Frames must be text, not binary.")
        envelope = parse(data, _Envelope, "frame")
        request = _request_begun(envelope, id)
        if request and envelope.type == "cf_agent_use_chat_request":  # it holds the history, so it is skimmed only once
            _check_vocabulary(speaks, reads)
            init = parse(_needed(envelope.init or None, "init"), _Init, "`init`")
            _, input = ai_sdk_request(init.body, id, request, caller)
            return fitted(input, len(data))
        check_frame(data)
        if envelope.type == "rpc":
            call = parse(envelope.id, object, "id")
            return Rpc(call if isinstance(call, str | int) else None)
        if not _is_about_chat(envelope.type):
            return None
        if envelope.type == "tanstack-run":
            _check_vocabulary(speaks, "ag-ui")
        members = parse(data, _Members, "frame")
        return fitted(_read(envelope.type, members, id, request or "", caller), len(data))
    except BadRequest as error:
        return Malformed(str(error), request)


def request_sent(data: str | bytes, id: str) -> str | None:
    """The request that a frame begins, if it is a send. Nothing else is built, since there may be no room for it."""
    try:
        return _request_begun(parse(data, _Envelope, "frame"), id)
    except BadRequest:
        return None  # `parse_frame` says what is wrong with it


def _request_begun(envelope: _Envelope, id: str) -> str | None:
    """A TanStack send that names no request goes by the frame's `id`."""
    if envelope.type == "cf_agent_use_chat_request":
        return check_id(parse(envelope.id, str, "request id"), "request id")
    if envelope.type == "tanstack-run":
        named: str | None = parse(envelope.run_id, _NAME_OR_NULL, "request id")
        return check_id(named or id, "request id")
    return None


def wrong_vocabulary(speaks: str, reads: str) -> str:
    return (
        f"This agent speaks the {speaks!r} vocabulary, and this client reads {reads[:40]!r}. "
        f"Serve it with Agent(..., vocabulary={reads[:40]!r}), or use another client."
    )


def name_in_url(agent: str) -> str:
    """What Cloudflare's client makes of an agent's name: `SupportBot` and `SUPPORT_BOT` are both `support-bot`."""
    if agent.isupper():
        return agent.lower().replace("_", "-")
    words = re.sub("[A-Z]", lambda capital: f"-{capital[0].lower()}", agent)
    return words.removeprefix("-").replace("_", "-").removesuffix("-")


def _is_about_chat(type: str) -> bool:
    return type.startswith(("cf_agent_", "tanstack-")) and type != "cf_agent_state"


def _check_vocabulary(speaks: str, reads: str | None) -> None:
    if reads and reads != speaks:
        raise BadRequest(wrong_vocabulary(speaks, reads))


def _read(type: str, frame: _Members, id: str, request: str, caller: Any) -> Frame | None:
    match type:
        case "tanstack-run" if frame.input:
            _, input = ag_ui_request(frame.input, id, caller, tanstack=True)
            return input
        case "tanstack-run":
            message = sent_message(text_message(f"{id}-user", _needed(frame.text, "text")))
            return i.Submit(id, request, message, caller=caller)
        case "cf_agent_chat_request_cancel":
            return i.Stop(id, frame.id)
        case "cf_agent_chat_clear":
            return i.Clear(id)
        case "cf_agent_chat_messages":
            listed = objects(_needed(frame.messages or None, "messages"), "`messages`")
            allowance = Allowance(frame.messages)
            return i.SetMessages(id, [_listed(message, allowance) for message in listed])
        case "cf_agent_stream_resume_request":
            requests = frame.request_ids or []
            return Probe(frame.probe_id, requests[:_MAX_PROBED_REQUESTS])
        case "cf_agent_stream_resume_ack":
            return Ack(_needed(frame.id, "id"))
        case "cf_agent_tool_result" | "cf_agent_tool_approval":
            return i.Respond(id, [_answer(type, frame)], resume=frame.auto_continue is not False, caller=caller)
    return None


def _answer(type: str, frame: _Members) -> i.Answer:
    call = _needed(frame.tool_call_id, "toolCallId")
    if type == "cf_agent_tool_approval":
        return i.Answer(call, approved=_needed(frame.approved, "approved"), reason=frame.reason)
    if frame.state == "output-error":
        return i.Answer(call, error=frame.error_text or "The client could not run this tool.")
    return i.Answer(call, output=shallow(frame.output, "tool output"))


def _needed(value: T | None, name: str) -> T:
    if value is None:
        raise BadRequest(f"The frame has no `{name}`.")
    return value


def _listed(raw: Raw, allowance: Allowance) -> str | Json:
    """A user message in full. Of any other only the id is taken, since a client may name it but not write it."""
    message = glance(raw)
    if message.role == "user":
        return checked_user_message(allowance.parse(raw, object, "message"))
    return convert(message.id, str, "id")


# To the client


def notice(type: str, **members: object) -> bytes:
    """A control frame. Absent members are left out, since clients refuse null."""
    return dumps({"type": f"cf_agent_{type}", **given(**members)})


def message_list(
    bodies: Iterable[bytes], queued: Sequence[Json], *, connect: bool = False, snapshot: list[Chunk] | None = None
) -> bytes:
    """`snapshot` is our addition: the same messages as chunks, for a client that cannot read UI messages."""
    messages = [*map(Raw, bodies), *queued]
    ids = [message["id"] for message in queued] or None
    return notice("chat_messages", messages=messages, queuedMessageIds=ids, connect=connect or None, snapshot=snapshot)


def message_updated(message: Json) -> bytes:
    return notice("message_updated", message=message)


def chunk_head(request: str, *, replay: bool = False, continues: str | None = None) -> bytes:
    """The start of each chunk frame of one run, up to its body."""
    flags = {"replay": replay or None, "continuation": True if continues else None, "messageId": continues}
    frame = notice("use_chat_response", id=request, done=False, **flags)
    return frame.removesuffix(b"}") + b',"body":'


def chunks(head: bytes, lines: Iterable[bytes]) -> list[bytes]:
    return [b"%b%b}" % (head, dumps(line.decode())) for line in lines]


def replay_complete(head: bytes) -> bytes:
    return head + b'"","replayComplete":true}'


def done(request: str, ending: Ending, *, asked: str | None = None, replay: bool = False) -> bytes:
    failed = ending.outcome == "failed"
    return notice(
        "use_chat_response",
        id=request,
        body=ending.reason if failed else "",
        done=True,
        error=failed or None,
        outcome=_OUTCOMES.get(ending.outcome, "skipped"),
        messageIds=[asked] if asked else None,
        replay=replay or None,
    )


def refusal(request: str | None, reason: str) -> bytes:
    """The answer to a frame that was not taken. It ends the request, if the frame began one."""
    return done(request, Ending("failed", reason)) if request else notice("error", error=reason)


def detach(request: str) -> bytes:
    """Ends a tab's stream without ending its turn, so that it will take a new offer."""
    return notice("use_chat_response", id=request, body="", done=True, outcome="recovering")


def rpc_refusal(id: object) -> bytes:
    return dumps({"type": "rpc", "id": id, "success": False, "error": "This server has no callable methods."})
