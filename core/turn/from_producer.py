"""Takes in a producer's chunks.

A producer that is called again may begin from the top, and so repeat calls that the reply has settled. A chunk under
such a call's id is held until the call's input is whole. If it is the same call, it is not shown twice. If it is
another call that only reuses the id, it is shown under a new one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from msgspec import Struct, field

from perdure.core.codecs.codec import Chunk, Codec, Lane, Role
from perdure.core.codecs.draft import Draft, is_settled, tool_name
from perdure.core.codecs.translate import Translator, news_of_call
from perdure.core.state.ledger import Signature, signature
from perdure.core.text import Json
from perdure.core.turn.from_model import approval_id, own_call_id, whole_call
from perdure.core.turn.results import INTERRUPTED

STARTED_OVER: Chunk = {}
"""Stands among the chunks where the producer shows that it began again from the top."""


class ProducerFailed(Exception):
    """The producer yielded its vocabulary's error chunk."""


class _Reused(Struct):
    """A call under an id that the reply already has."""

    scratch: Draft = field(default_factory=Draft)
    judged: bool = False
    id: str | None = None
    """Its new id, if it is a new call."""


class FromProducer:
    """The producer `speaks` the agent's vocabulary, and the turn is `stored` in its own. A deploy can part the two."""

    def __init__(self, speaks: Codec, stored: Codec, stem: str, parts: Sequence[Json]) -> None:
        self._codec = speaks
        self._stem = stem
        self._adopt = speaks.adopter()
        calls = [part for part in parts if "toolCallId" in part]
        settled = [part for part in calls if is_settled(part)]
        self._known = {part["toolCallId"] for part in calls}
        self._settled = {part["toolCallId"] for part in settled}
        self._done = {_identity(part) for part in settled if part.get("errorText") != INTERRUPTED}
        self._reused: dict[str, _Reused] = {}
        self._text: Lane | None = None
        """The open lane for plain text."""
        self._names = 0
        self.finish_reason: str | None = None
        self.usage: Counter[str] = Counter()
        """Of all the responses whose chunks report it."""
        self._translator = None if speaks is stored else Translator(speaks, stored, f"{stem}-t")
        if self._translator:
            for part in calls:  # it must know the calls that the producer may go on with
                self._translator.translate(whole_call(speaks, part["toolCallId"], tool_name(part), {}, stem))

    def shown_id(self, id: str) -> str:
        reused = self._reused.get(id)
        return reused.id if reused and reused.id else id

    def take(self, items: Sequence[Any]) -> Iterator[Chunk]:
        """Raises `ProducerFailed`, or `ValueError` for a chunk that clients would refuse, after those before it."""
        chunks = self._take(items)
        return _translated(self._translator, chunks) if self._translator else chunks

    def _take(self, items: Sequence[Any]) -> Iterator[Chunk]:
        codec = self._codec
        for kind, group in groupby(items, type):
            if issubclass(kind, str):
                yield from self._plain_text("".join(group))
                continue
            if self._text:
                yield from codec.close(self._text)
                self._text = None
            for raw in codec.read(b"\n".join(group)) if kind is bytes else group:
                self.finish_reason = codec.finish_reason(raw) or self.finish_reason
                usage = codec.usage(raw)
                if usage:
                    self.usage.update(usage)
                for chunk in self._adopt(raw):
                    role, (lane_kind, id), text = codec.sense(chunk)
                    if role is Role.ERROR:
                        raise ProducerFailed(text)
                    if not isinstance(id, str):
                        raise ValueError(f"a {lane_kind} id must be a string, not {type(id).__name__}")
                    if lane_kind == "tool":
                        yield from self._about_call(chunk, role, id)
                    else:
                        yield chunk

    def _plain_text(self, text: str) -> Iterator[Chunk]:
        if self._text is None:
            self._text = self._codec.lane("text", self._stem, self._names)
            self._names += 1
            yield from self._codec.open(self._text)
        yield self._codec.delta(self._text, text)

    def _about_call(self, chunk: Chunk, role: Role, id: str) -> Iterator[Chunk]:
        if id in self._settled:
            yield from self._again(chunk, id)
            return
        is_news = role in (Role.TOOL, Role.RESULT)
        if is_news and id not in self._known and not self._introduces(chunk, id):
            raise ValueError(f"a chunk is about the tool call {id!r}, which the reply does not have")
        self._known.add(id)
        if role is Role.RESULT:
            self._settled.add(id)
        yield chunk

    def _introduces(self, chunk: Chunk, id: str) -> bool:
        scratch = Draft()
        self._codec.fold(scratch, [chunk])
        return scratch.call(id) is not None

    def _again(self, chunk: Chunk, id: str) -> Iterator[Chunk]:
        reused = self._reused.setdefault(id, _Reused())
        self._codec.fold(reused.scratch, [chunk])
        part = reused.scratch.call(id)
        if part is None or part["state"] == "input-streaming":
            return
        if not reused.judged:
            reused.judged = True
            if _identity(part) in self._done:
                yield STARTED_OVER
            else:
                self._names += 1
                reused.id = own_call_id(f"{self._stem}:{self._names}")
                yield from whole_call(self._codec, reused.id, tool_name(part), part.get("input"), self._stem)
        if is_settled(part):
            del self._reused[id]
        if reused.id and part["state"] != "approval-responded":
            yield from news_of_call(self._codec, reused.id, part | {"approval": {"id": approval_id(reused.id)}})


def _identity(part: Json) -> tuple[str, Signature]:
    return part["toolCallId"], signature(tool_name(part), part.get("input"))


def _translated(translator: Translator, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    for chunk in chunks:
        yield from [chunk] if chunk is STARTED_OVER else translator.translate([chunk])
