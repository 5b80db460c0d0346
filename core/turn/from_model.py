"""Writes a model's events as chunks of the turn's vocabulary.

Text and reasoning each stream in a lane, and one closes when anything else begins. A citation is the exception, since
it can come in mid-sentence. A call's arguments are shown as they arrive, but the call is made whole only at the
response's end, when its terms are known.
"""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import groupby
from string import ascii_letters, digits
from typing import Any

import msgspec
from msgspec import Struct

from perdure.core import model as m
from perdure.core.codecs.codec import Chunk, Codec, Lane
from perdure.core.codecs.draft import parsed
from perdure.core.state.records import Call
from perdure.core.text import Json, dumps, loads, mend

_USABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_ID_ALPHABET = ascii_letters + digits


def own_call_id(seed: str) -> str:
    """Nine letters and digits, which is the one form that every provider takes back."""
    digest = blake2b(seed.encode(), digest_size=9).digest()
    return "".join(_ID_ALPHABET[byte % len(_ID_ALPHABET)] for byte in digest)


def approval_id(call: str) -> str:
    """The id under which clients are asked to approve a call."""
    return f"approve-{call}"


def whole_call(
    codec: Codec,
    id: str,
    name: str,
    input: Any,
    parent: str,
    data: Json | None = None,
    *,
    provider_executed: bool = False,
) -> list[Chunk]:
    """The chunks of a call that was never streamed."""
    arguments = codec.delta(("tool", id), dumps(input).decode())
    end = codec.call_end(id, name, input, data, provider_executed=provider_executed)
    return [*codec.call_start(id, name, parent), arguments, *end]


def _merged(kind: type, events: Iterable[Any]) -> Iterable[m.ModelEvent]:
    """Events of one kind, with pieces of text or of reasoning as one."""
    if kind is str:
        return ["".join(events)]
    if kind is m.Reasoning:
        return [m.Reasoning("".join([event.text for event in events if event.text]))]
    return events


class InvalidEvent(Exception):
    """A model yielded something that is no `ModelEvent`."""


class _Streamed(Struct):
    id: str
    name: str
    chars: int = 0


class FromModel:
    """One attempt's writer. With `resumes`, the step and its open lane, if any, are already in the reply."""

    def __init__(
        self, codec: Codec, stem: str, taken_ids: Container[str], *, resumes: bool, lane: Lane | None = None
    ) -> None:
        self._codec = codec
        self._stem = stem
        self._parent = stem
        self._taken_ids = taken_ids
        self._own_ids: set[str] = set()
        self._opening = [] if resumes else codec.step_start()
        self._resumes = resumes
        self._lane = lane
        self._lanes = 0
        self._sources = 0
        self._calls: dict[int, _Streamed] = {}
        self.cursor: Json | None = None

    def take(self, events: Sequence[m.ModelEvent]) -> list[Chunk]:
        try:
            text = "".join(events)  # type: ignore[arg-type]
        except TypeError:  # not all text
            return self._take_mixed(events)
        chunks = self._take_opening()
        if text:
            chunks.append(self._codec.delta(self._enter(chunks, "text"), text))
        return chunks

    def _take_mixed(self, events: Sequence[m.ModelEvent]) -> list[Chunk]:
        if all(isinstance(event, m.KeepAlive) for event in events):
            return []  # the step does not begin until it has something in it
        chunks = self._take_opening()
        for kind, group in groupby(self._unwrapped(events), type):
            for event in _merged(kind, group):
                self._write(chunks, event)
        return chunks

    def _take_opening(self) -> list[Chunk]:
        opening = self._opening
        self._opening = []
        return opening

    def finish(self, calls: Sequence[tuple[m.ToolCall, Call]]) -> tuple[list[Chunk], list[Call]]:
        """Close the response, and return its calls under the ids that clients were shown."""
        chunks = self.take([call for call, _ in calls])
        self._close(chunks)
        planned = []
        for call, terms in calls:
            id = self._calls[call.index].id
            name = mend(call.name)
            arguments = mend(call.arguments)
            if terms.invalid:
                chunks += self._codec.call_rejected(id, name, parsed(arguments), terms.invalid, call.data)
            else:
                chunks += self._codec.call_end(id, name, parsed(arguments), call.data)
            approval = approval_id(id) if terms.approval else ""
            planned.append(msgspec.structs.replace(terms, id=id, name=name, arguments=arguments, approval=approval))
        return chunks, planned

    def _unwrapped(self, events: Sequence[m.ModelEvent]) -> Iterator[m.ModelEvent]:
        for event in events:
            if isinstance(event, m.Checkpoint):
                self.cursor = event.cursor
                yield from self._unwrapped(event.events)
            else:
                yield event

    def _write(self, chunks: list[Chunk], event: m.ModelEvent) -> None:
        codec = self._codec
        match event:
            case str():
                self._stream(chunks, "text", event)
            case m.TextEnd():
                if self._lane and self._lane[0] == "text":
                    self._close(chunks, event.data)
            case m.Reasoning():
                self._stream(chunks, "reasoning", event.text)
            case m.ReasoningEnd():
                if event.data or (self._lane and self._lane[0] == "reasoning"):
                    self._enter(chunks, "reasoning")
                    self._close(chunks, event.data)
            case m.ToolInput():
                if self.cursor is None and not self._resumes:  # a reattached stream would send it again
                    self._arguments(chunks, self._call(chunks, event), event.delta)
            case m.ToolCall():
                call = self._call(chunks, event)
                self._arguments(chunks, call, event.arguments[call.chars :])
            case m.ProviderToolCall():
                self._close(chunks)
                id = self._unique(event.id)
                chunks += whole_call(
                    codec, id, event.name, event.input, self._parent, event.data, provider_executed=True
                )
                chunks += codec.output(id, event.name, loads(dumps(event.output)))
            case m.ProviderItem():
                self._close(chunks)
                chunks += codec.data(m.PROVIDER_ITEM, loads(dumps(event.data)))
            case m.Source():
                id = f"{self._stem}-source-{self._sources}"
                self._sources += 1
                chunks += codec.source(id, url=event.url, title=event.title, filename=event.filename, data=event.data)
            case m.File():
                self._write(chunks, m.FileMade(event))
            case m.FileMade():
                self._close(chunks)
                chunks += codec.file(event.file["url"], event.file["mediaType"], event.data)
            case m.Finish() | m.Checkpoint() | m.KeepAlive():
                pass
            case _:
                raise InvalidEvent(
                    f"The model yielded a {type(event).__name__}. A model yields text, or the events of "
                    "perdure.adapters.models. To yield chunks, give the agent a producer."
                )

    def _stream(self, chunks: list[Chunk], kind: str, text: str) -> None:
        if text:
            chunks.append(self._codec.delta(self._enter(chunks, kind), text))

    def _enter(self, chunks: list[Chunk], kind: str) -> Lane:
        if self._lane is None or self._lane[0] != kind:
            self._close(chunks)
            self._lane = self._codec.lane(kind, self._stem, self._lanes)
            self._lanes += 1
            chunks += self._codec.open(self._lane)
            if kind == "text":
                self._parent = self._lane[1]
        return self._lane

    def _close(self, chunks: list[Chunk], data: Json | None = None) -> None:
        if self._lane:
            chunks += self._codec.close(self._lane, data)
            self._lane = None

    def _call(self, chunks: list[Chunk], event: m.ToolInput | m.ToolCall) -> _Streamed:
        if event.index not in self._calls:
            self._close(chunks)
            call = _Streamed(self._unique(event.id), mend(event.name))
            self._calls[event.index] = call
            chunks += self._codec.call_start(call.id, call.name, self._parent)
        return self._calls[event.index]

    def _arguments(self, chunks: list[Chunk], call: _Streamed, text: str) -> None:
        if text:
            call.chars += len(text)
            chunks.append(self._codec.delta(("tool", call.id), text))

    def _unique(self, id: str) -> str:
        """Clients find a call by its id, so one that is empty or was used before is replaced."""
        if id in self._taken_ids or id in self._own_ids or not _USABLE_ID.fullmatch(id):
            id = own_call_id(f"{self._stem}:{len(self._own_ids)}")
        self._own_ids.add(id)
        return id
