"""Takes in a producer's chunks. When called again it may repeat settled calls, which are not shown twice."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from attrs import Factory, define

from perdure.core.codecs.codec import Chunk, Codec, Lane, Role
from perdure.core.codecs.draft import Draft, is_settled, tool_name
from perdure.core.text import Json, dumps, loads
from perdure.core.turn.from_model import own_call_id, whole_call

INTERRUPTED = "This call was interrupted before it had a result."

STARTED_OVER: Chunk = {}
"""Stands among the chunks where the producer shows that it began again from the top."""


class ProducerFailed(Exception):
    """The producer yielded its vocabulary's error chunk."""


@define
class _Reused:
    """A call under an id that the reply already has."""

    scratch: Draft = Factory(Draft)
    judged: bool = False
    id: str | None = None
    """Its new id, if it is a new call."""


class Intake:
    def __init__(self, codec: Codec, stem: str, parts: Sequence[Json]) -> None:
        self._codec = codec
        self._stem = stem
        self._adopt = codec.adopter()
        calls = [part for part in parts if "toolCallId" in part]
        self._known = {part["toolCallId"] for part in calls}
        self._settled = {part["toolCallId"] for part in calls if is_settled(part)}
        self._done = {_signature(part) for part in calls if is_settled(part) and part.get("errorText") != INTERRUPTED}
        self._reused: dict[str, _Reused] = {}
        self._text: Lane | None = None
        self._names = 0
        self.finish_reason: str | None = None

    def shown_id(self, id: str) -> str:
        reused = self._reused.get(id)
        return reused.id if reused and reused.id else id

    def take(self, items: Sequence[Any]) -> Iterator[Chunk]:
        """Raises `ProducerFailed`, or `ValueError` for a chunk that clients would refuse, after those before it."""
        codec = self._codec
        for kind, group in groupby(items, type):
            if issubclass(kind, str):
                if self._text is None:
                    self._text = codec.lane("text", self._stem, self._names)
                    self._names += 1
                    yield from codec.open(self._text)
                yield codec.delta(self._text, "".join(group))
                continue
            if self._text:
                yield from codec.close(self._text)
                self._text = None
            for raw in codec.read(b"\n".join(group)) if kind is bytes else group:
                self.finish_reason = codec.finish_reason(raw) or self.finish_reason
                for chunk in self._adopt(raw):
                    role, (lane_kind, id), text = codec.sense(chunk)
                    if role is Role.ERROR:
                        raise ProducerFailed(text)
                    if not isinstance(id, str):
                        raise ValueError(f"a {lane_kind} id must be a string, not {type(id).__name__}")
                    if lane_kind != "tool":
                        yield chunk
                    elif id in self._settled:
                        yield from self._again(chunk, id)
                    elif role in (Role.TOOL, Role.RESULT) and id not in self._known and not self._introduces(chunk, id):
                        raise ValueError(f"a chunk is about the tool call {id!r}, which the reply does not have")
                    else:
                        self._known.add(id)
                        if role is Role.RESULT:
                            self._settled.add(id)
                        yield chunk

    def _introduces(self, chunk: Chunk, id: str) -> bool:
        self._codec.fold(scratch := Draft(), [chunk])
        return scratch.call(id) is not None

    def _again(self, chunk: Chunk, id: str) -> Iterator[Chunk]:
        codec = self._codec
        reused = self._reused.setdefault(id, _Reused())
        codec.fold(reused.scratch, [chunk])
        part = reused.scratch.call(id)
        if part is None or part["state"] == "input-streaming":
            return
        name = tool_name(part)
        if not reused.judged:
            reused.judged = True
            if _signature(part) in self._done:
                yield STARTED_OVER
            else:
                self._names += 1
                reused.id = own_call_id(f"{self._stem}:{self._names}")
                yield from whole_call(codec, reused.id, name, part.get("input"), self._stem)
        if is_settled(part):
            del self._reused[id]
        if reused.id is None:
            return
        match part["state"]:
            case "approval-requested":
                yield from codec.approval_request(reused.id, f"approve-{reused.id}")
            case "output-available":
                yield from codec.output(reused.id, name, part.get("output"), preliminary=not is_settled(part))
            case "output-error":
                yield from codec.output_error(reused.id, name, part.get("errorText", ""))
            case "output-denied":
                yield from codec.output_denied(reused.id, name)


def _signature(part: Json) -> tuple[str, str, str]:
    return part["toolCallId"], tool_name(part), repr(loads(dumps(part.get("input"))))
