"""A streamed chat completion as model events."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from perdure.adapters.models.body import PORTABLE_ID, Author
from perdure.adapters.models.calls import PendingCall, PendingCalls, count
from perdure.adapters.models.failures import Reported
from perdure.adapters.models.findings import file_from, source_from
from perdure.adapters.models.model import ModelError
from perdure.adapters.models.sse import Decoder
from perdure.core.model import FinishReason, ModelEvent, ProviderItem, Reasoning, ReasoningEnd, Source
from perdure.core.text import Json, as_text, loads

_REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "eos": "stop",
    "length": "length",
    "model_length": "length",
    "content_filter": "content-filter",
    "tool_calls": "tool-calls",
    "function_call": "tool-calls",
}
_ABORTS = ("error", "abort", "insufficient_system_resource")
_DETAIL_TEXT_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}
"""The types of OpenRouter's reasoning details that stream in pieces, each with the field that grows."""


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None
    """Gemini's thought signature."""
    custom: Json | None = None


class _Delta(Struct, gc=False):
    content: Any = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    """OpenRouter's signed or encrypted reasoning."""
    tool_calls: list[_CallDelta] | None = None
    annotations: Any = None
    context: Any = None
    """Azure's citations of the user's own data."""
    images: Any = None
    """OpenRouter's generated images."""
    audio: Any = None
    executed_tools: Any = None
    """The tools that Groq ran itself."""


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None
    usage: Json | None = None
    """Moonshot puts it here."""
    error: Any = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    model: str | None = None
    usage: Json | None = None
    error: Any = None
    x_groq: Json | None = None
    citations: Any = None
    """Perplexity repeats the whole list in every chunk, and likewise `search_results`, which has the titles."""
    search_results: Any = None


_decode = Decoder(_Chunk).decode


class Reader:
    """Reads one response.

    Each chunk holds a delta with any of reasoning, text and pieces of calls, and nothing marks where one of those ends.
    So reasoning ends at the first text or call after it, and the calls wait for `finish`. A chunk with a
    `finish_reason` makes the response whole, and the usage may follow in a chunk of its own. Snowflake gives no
    reason, so a closing report of usage and then `[DONE]` count as one.

    Servers differ most in how they tell calls apart. A piece belongs to the call with its index and id, or else to the
    latest call with its index, unless `_begins_another` says that it cannot.
    """

    def __init__(self, author: Author) -> None:
        self.whole = False
        self._author = author
        self._reason = ""
        self._model: str | None = None
        self._usage: Json | None = None
        self._ends_in_usage = False
        self._cited = 0
        """How many entries of `citations` have been passed on."""
        self._audio: list[str] = []
        self._reasoning: Json = {}
        """The data for the open reasoning block, if there is one."""
        self._calls = PendingCalls()
        self._by_id: dict[tuple[int | None, str], PendingCall] = {}
        """By the provider's index and id."""
        self._latest: dict[int | None, PendingCall] = {}
        """The latest call with each of the provider's indexes. None gives the latest of all."""
        self._named_again: set[int] = set()
        """Calls whose last delta had a name and no arguments. Only more arguments show that it began another."""

    def read(self, data: bytes) -> Iterable[ModelEvent]:
        if data == b"[DONE]":
            self.whole = self.whole or self._ends_in_usage
            return ()
        chunk = _decode(data)
        choice = chunk.choices[0] if chunk.choices else _Choice()
        groq = chunk.x_groq or {}
        error = chunk.error or choice.error or groq.get("error")
        if error:
            raise Reported(error)
        self._model = chunk.model or self._model
        if choice.finish_reason:
            self._note_finish_reason(choice.finish_reason)
        events = self._delta(choice.delta) if choice.delta else []
        usage = chunk.usage or choice.usage or groq.get("usage")
        is_a_running_count = events and self._usage
        self._ends_in_usage = bool(usage and count(usage, "completion_tokens") and not is_a_running_count)
        self._usage = usage or self._usage
        if chunk.citations or chunk.search_results:
            events += self._new_citations(chunk)
        return events

    def finish(self) -> Iterator[ModelEvent]:
        calls = self._calls.all
        if calls and "details" in self._reasoning:
            # Details that came after a call travel with it: a reasoning part placed there would begin a new step.
            calls[0].data = {**(calls[0].data or {}), "details": self._reasoning.pop("details")}
        for call in calls:
            keeps_its_id = call.id and not PORTABLE_ID.fullmatch(call.id)  # for this model only
            if call.data or keeps_its_id:
                call.data = self._author.sign(call.data or {})
        yield from self._end_reasoning()
        if self._audio:
            yield file_from(self._audio, "audio/pcm")  # the only format that streams
        yield from self._calls.finish(
            _REASONS.get(self._reason or "stop", "other"),
            self._reason or None,
            self._model,
            input_tokens=count(self._usage, "prompt_tokens"),
            output_tokens=count(self._usage, "completion_tokens"),
            reasoning_tokens=count(self._usage, "completion_tokens_details", "reasoning_tokens"),
            cached_tokens=count(self._usage, "prompt_tokens_details", "cached_tokens"),
            cache_write_tokens=count(self._usage, "prompt_tokens_details", "cache_write_tokens"),
        )

    def _note_finish_reason(self, reason: str) -> None:
        if reason in _ABORTS:
            raise ModelError(f"the provider gave up on the response ({reason})", transient=True)
        # Of repeated finish chunks, a plain "stop" must not hide that the response was cut short.
        if self._reason in ("", "stop"):
            self.whole = True
            self._reason = reason

    def _delta(self, delta: _Delta) -> list[ModelEvent]:
        events: list[ModelEvent] = []
        thought = delta.reasoning_content or delta.reasoning
        if thought:
            self._reasoning["field"] = "reasoning_content" if delta.reasoning_content else "reasoning"
            events.append(Reasoning(thought))
        if delta.reasoning_details:
            _merge_details(self._reasoning.setdefault("details", []), delta.reasoning_details)
        text = delta.refusal or delta.content
        if text is not None and not isinstance(text, str):
            if _is_typed_pieces(text):
                events += self._thinking_in(text)
                events += self._items([piece for piece in text if piece["type"] not in ("text", "thinking")])
                text = _texts(text)
            else:  # Workers AI sends a token that looks like JSON as that value
                text = as_text(text)
        if self._reasoning and (text or delta.tool_calls) and not self._calls.all:
            events += self._end_reasoning()
        if text:
            events.append(text)
        for piece in delta.tool_calls or ():
            events += self._call_delta(piece)
        if delta.annotations or delta.context or delta.images or delta.audio or delta.executed_tools:
            events += self._findings(delta)
        return events

    def _findings(self, delta: _Delta) -> list[ModelEvent]:
        events = self._end_reasoning() if not self._calls.all else []
        for annotation in _listed(delta.annotations):
            match annotation:
                case {"url_citation": dict(citation)} | ({"url": str()} as citation):
                    events.append(source_from(citation, self._author))
                case _:
                    events += self._items([annotation])
        match delta.context:
            case {"citations": list(citations)}:
                events += [source_from(citation, self._author) for citation in citations if isinstance(citation, dict)]
        for image in _listed(delta.images):
            match image:
                case {"image_url": {"url": str(url)}} if url.startswith("data:"):
                    header, _, encoded = url.removeprefix("data:").partition(",")
                    events.append(file_from([encoded], header.partition(";")[0]))
                case {"image_url": {"url": str(url)}}:
                    events.append(Source(url))
                case _:
                    events += self._items([image])
        audio = delta.audio if isinstance(delta.audio, dict) else {}
        if audio.get("data"):
            self._audio.append(str(audio["data"]))
        if audio.get("transcript"):
            events.append(str(audio["transcript"]))
        return events + self._items(_listed(delta.executed_tools))

    def _items(self, items: list[Any]) -> list[ModelEvent]:
        return [ProviderItem(self._author.sign({"item": item})) for item in items]

    def _new_citations(self, chunk: _Chunk) -> list[ModelEvent]:
        results = [result for result in _listed(chunk.search_results) if isinstance(result, dict)]
        by_url = {str(result.get("url")): result for result in results}
        new = (_listed(chunk.citations) or results)[self._cited :]
        self._cited += len(new)
        citations = [entry if isinstance(entry, dict) else by_url.get(str(entry), {"url": entry}) for entry in new]
        return [source_from(citation, self._author) for citation in citations]

    def _thinking_in(self, pieces: list[Json]) -> list[ModelEvent]:
        thoughts = [_texts(piece["thinking"]) for piece in pieces if isinstance(piece.get("thinking"), list)]
        if thoughts:
            self._reasoning.setdefault("field", None)  # a block is open, but no field can take it back
        return [Reasoning(thought) for thought in thoughts]

    def _end_reasoning(self) -> list[ModelEvent]:
        data = self._reasoning
        self._reasoning = {}
        return [ReasoningEnd(self._author.sign(data))] if data else []

    def _call_delta(self, piece: _CallDelta) -> list[ModelEvent]:
        if piece.custom and not piece.function:
            raise ModelError("the model asked for a custom tool call, which this agent cannot answer")
        function = piece.function or _Function()
        id = piece.id or ""
        name = function.name or ""
        arguments = "" if function.arguments is None else as_text(function.arguments)
        call = self._by_id.get((piece.index, id)) or self._latest.get(piece.index)
        if call and call.index in self._named_again:
            self._named_again.remove(call.index)
            name = name or call.name
        if call is None or _begins_another(call, id, name, arguments):
            call = self._calls.open(id, name)
        elif name and not arguments.strip():
            self._named_again.add(call.index)
        call.id = call.id or id
        call.name = call.name or name
        self._latest[piece.index] = call
        self._latest[None] = call
        if id:
            self._by_id[piece.index, id] = call
        if piece.extra_content:
            call.data = {"extra": piece.extra_content}
        shown = call.add(arguments)
        return [shown] if call.name else []


def _listed(value: object) -> list[Any]:
    """Servers give their own fields any shape, and none of those may spoil a response."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def _begins_another(call: PendingCall, id: str, name: str, arguments: str) -> bool:
    """Whether a piece cannot belong to `call`.

    An index can be missing or always 0, an id missing or reused, and a name repeated in every delta. So a piece that
    repeats the name begins another call only if it brings arguments and the call's own are already complete.
    """
    if id and call.id and id != call.id:
        return True
    if not (name and call.name):
        return False
    if name != call.name:
        return True
    return bool(arguments.strip()) and _has_whole_arguments(call)


def _has_whole_arguments(call: PendingCall) -> bool:
    if not (call.pieces and call.pieces[-1].rstrip().endswith("}")):
        return False
    try:
        loads("".join(call.pieces))
    except msgspec.DecodeError:
        return False
    return True


def _is_typed_pieces(content: object) -> bool:
    """Mistral sends content as a list of pieces of text and thinking."""
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(piece, dict) and "type" in piece for piece in content)


def _texts(pieces: list[Any]) -> str:
    return "".join(
        [piece["text"] for piece in pieces if isinstance(piece, dict) and isinstance(piece.get("text"), str)]
    )


def _merge_details(details: list[Json], pieces: list[Json]) -> None:
    """A block's text streams in pieces and its signature comes last. It must go back as one."""
    for piece in pieces:
        last = details[-1] if details else {}
        field = _DETAIL_TEXT_FIELDS.get(str(piece.get("type")))
        same_block = last.get("type") == piece.get("type") and last.get("index") == piece.get("index")
        if field and same_block:
            text = f"{last.get(field) or ''}{piece.get(field) or ''}"
            last.update({key: value for key, value in piece.items() if value})
            last[field] = text
        else:
            details.append(piece)
