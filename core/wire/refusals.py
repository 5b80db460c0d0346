"""Refusing a socket's frame without reading it, when the process has no room for it."""

from msgspec import Struct

from perdure.core.codecs.codec import Ending
from perdure.core.wire.checks import BadRequest, check_id, parse
from perdure.core.wire.cloudflare import done, notice


class _Envelope(Struct, rename="camel"):
    type: str
    id: str | None = None
    run_id: str | None = None


def request_sent(data: str | bytes, id: str) -> str | None:
    """The request that a frame begins, if it is a send. One that names none goes by the frame's `id`."""
    try:
        envelope = parse(data, _Envelope, "frame")
        if envelope.type == "cf_agent_use_chat_request":
            return check_id(envelope.id or "", "request id")
        if envelope.type == "tanstack-run":
            return check_id(envelope.run_id or id, "request id")
    except BadRequest:
        pass  # the core says what is wrong with it
    return None


def refusal_frame(request: str | None, reason: str) -> bytes:
    return done(request, Ending("failed", reason)) if request else notice("error", error=reason)
