"""Server-sent events, as the AI SDK and the AG-UI clients read them."""

import re
from typing import NamedTuple

from perdure.core.codecs.codec import Codec, Ending, RunIds
from perdure.core.text import Json, dumps

DONE = b"data: [DONE]\n\n"
"""Ends an AI SDK stream. AG-UI clients fail on it."""
KEEP_ALIVE = b": keep-alive\n\n"
_NOTHING_FOLLOWS = b'data: {"type":"finish","finishReason":"interrupted"}\n\n'
"""After any other clean end, `sendAutomaticallyWhen` sends a reply that ends in a tool's result again, for ever."""

_PROTO = re.compile(rb'(?<=[{,])"__proto__":')
_PROTOTYPE = re.compile(rb'(?<=[{,])"prototype":')
_CURSOR = re.compile(r"(?P<run>\d{1,18})\.(?P<revision>\d{1,18})\.(?:(?P<offset>\d{1,18})(?:\.end)?|begin)", re.ASCII)


class Cursor(NamedTuple):
    """A place in a run: the `seq` that opened it, the reply's revision, and an offset."""

    run: int
    revision: int
    offset: int


def parse_cursor(event_id: str | None) -> Cursor | None:
    """None for anything but our own ids, such as TanStack's `-1` for the beginning."""
    match = _CURSOR.fullmatch(event_id or "")
    if match is None:
        return None
    if match["offset"] is None:  # only the run's start was seen, so no revision can be trusted
        return Cursor(int(match["run"]), revision=-1, offset=0)
    return Cursor(int(match["run"]), int(match["revision"]), int(match["offset"]))


def frame(dialect: str, line: bytes, event_id: str | None = None) -> bytes:
    if dialect == "chunks":
        return line
    if dialect == "ai-sdk" and b"proto" in line:
        line = _without_forbidden_keys(line)
    if event_id is None:
        return b"data: %b\n\n" % line
    return b"id: %b\ndata: %b\n\n" % (event_id.encode(), line)


def _without_forbidden_keys(line: bytes) -> bytes:
    """The AI SDK gives up on a stream with the key `__proto__` or `constructor.prototype`, so those get brackets.

    Inside a string every quote is escaped, so these patterns match only keys.
    """
    if b'"constructor":{' in line:
        line = _PROTOTYPE.sub(b'"[prototype]":', line)
    return _PROTO.sub(b'"[__proto__]":', line)


def empty_run(codec: Codec, conversation: str, request: str, dialect: str, history: list[Json]) -> list[bytes]:
    """A well-formed stream with no reply. An AG-UI client gets the history from it."""
    if dialect == "ai-sdk":
        return [_NOTHING_FOLLOWS, DONE]
    if dialect != "ag-ui":
        return []
    run = RunIds(conversation, request, request)
    snapshot = codec.snapshot(history) or []
    chunks = [*codec.begin(run), *snapshot, *codec.end(run, Ending("skipped"))]
    return [frame(dialect, dumps(chunk)) for chunk in chunks]


def run_error(message: str) -> bytes:
    """A whole AG-UI stream that only fails."""
    return frame("ag-ui", dumps({"type": "RUN_ERROR", "message": message}))
