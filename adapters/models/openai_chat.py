"""The Chat Completions API, as OpenAI and its many imitators speak it."""

from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from perdure.adapters.models.body import (
    Attachment,
    as_text,
    checked_settings,
    provider_data,
    result_text,
    with_settings,
)
from perdure.adapters.models.calls import PendingCall, PendingCalls, count
from perdure.adapters.models.endpoint import OPENAI, Endpoint, OnEndpoint, continuation_refusal
from perdure.adapters.models.failures import Reported
from perdure.adapters.models.model import ModelError, checked_strategy
from perdure.adapters.models.sse import Decoder
from perdure.core.codecs.draft import tool_name
from perdure.core.model import FinishReason, ModelEvent, Reasoning, ReasoningEnd, Strategy
from perdure.core.prompt import is_our_call, steps, text_of
from perdure.core.request import ModelRequest, ToolSchema
from perdure.core.text import Json, loads

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_PROVIDER = "openaiChat"
_AUDIO = {"audio/wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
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


class OpenAIChat(OnEndpoint):
    """A model behind any OpenAI-compatible endpoint.

    `settings` are fields for every request body. A prefill request also gets `prefill_settings` in its body, and
    `prefill_message` in its last message.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        continuation: Strategy = "anchor",
        parallel_tool_calls: bool | None = None,
        settings: Mapping[str, Any] | None = None,
        prefill_settings: Mapping[str, Any] | None = None,
        prefill_message: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        client: "AsyncOpenAI | None" = None,
    ) -> None:
        self.model = model
        self.name = model
        self.continuation = checked_strategy(continuation, "anchor", "prefill", "restart")
        if (prefill_settings or prefill_message) and continuation != "prefill":
            raise ValueError(f'prefill_settings and prefill_message need continuation="prefill", not {continuation!r}')
        self._settings = {"parallel_tool_calls": parallel_tool_calls, **checked_settings(settings)}
        self._prefill_settings = self._settings | checked_settings(prefill_settings, "prefill_settings")
        self._prefill_message = dict(prefill_message or {})
        self._endpoint = Endpoint(OPENAI, base_url, api_key, headers, client)

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        messages = list(_messages(request))
        settings = self._settings
        if request.continuation == "prefill":
            messages[-1] |= {"content": messages[-1]["content"].rstrip(), **self._prefill_message}
            settings = self._prefill_settings
        body = {"model": self.model, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        body = with_settings(body, [_tool(tool) for tool in request.tools], settings)
        return self._endpoint.stream("/chat/completions", body, _Reader(), continuation_refusal(request))


# The request


def _tool(tool: ToolSchema) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _messages(request: ModelRequest) -> Iterator[Json]:
    if request.instructions:
        yield {"role": "system", "content": request.instructions}
    for message in request.messages:
        role = message["role"]
        if role == "assistant":
            for step in steps(message):
                yield from _step(step)
        elif role == "system":
            yield {"role": role, "content": text_of(message)}
        else:
            content = [_content(part) for part in message["parts"] if part["type"] in ("text", "file")]
            if all(item["type"] == "text" for item in content):  # text-only servers refuse a list
                yield {"role": role, "content": "\n\n".join([item["text"] for item in content])}
            else:
                yield {"role": role, "content": content}


def _content(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    file = Attachment.of(part)
    if file.is_image:
        return {"type": "image_url", "image_url": {"url": file.url}}
    if file.encoded and file.is_pdf:
        return {"type": "file", "file": {"filename": file.name, "file_data": file.url}}
    if file.encoded and file.media_type in _AUDIO:
        return {"type": "input_audio", "input_audio": {"data": file.encoded, "format": _AUDIO[file.media_type]}}
    return {"type": "text", "text": file.in_words()}


def _step(parts: list[Json]) -> list[Json]:
    """The assistant's message for one step, then a tool message for each of its calls."""
    said: Json = {"role": "assistant", "content": ""}  # Workers AI refuses null
    results = []
    for part in parts:
        if part["type"] == "text":
            said["content"] += part["text"]
            continue
        data = provider_data(part, _PROVIDER)
        if isinstance(data.get("details"), list):
            said.setdefault("reasoning_details", []).extend(data["details"])
        field = data.get("field")  # reasoning goes back in the field that it came in
        if part["type"] == "reasoning" and field in ("reasoning", "reasoning_content"):
            said[field] = said.get(field, "") + part["text"]
        elif is_our_call(part):
            function = {"name": tool_name(part), "arguments": as_text(part["input"])}
            call = {"id": part["toolCallId"], "type": "function", "function": function}
            if "extra" in data:
                call["extra_content"] = data["extra"]
            said.setdefault("tool_calls", []).append(call)
            results.append({"role": "tool", "tool_call_id": part["toolCallId"], "content": result_text(part)})
    return [said, *results] if said["content"] or results else []


# The response


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None
    """Gemini's thought signature."""


class _Delta(Struct, gc=False):
    content: Any = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    """OpenRouter's signed or encrypted reasoning."""
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    model: str | None = None
    usage: Json | None = None
    error: Any = None


_decode = Decoder(_Chunk).decode


class _Reader:
    """Reads one response.

    Each chunk holds a delta with any of reasoning, text and pieces of calls, and nothing marks where one of those ends.
    So reasoning ends at the first text or call after it, and the calls wait for `finish`. A chunk with a
    `finish_reason` makes the response whole, and the usage may follow in a chunk of its own.

    Servers differ most in how they tell calls apart. A piece belongs to the call with its index and id, or else to the
    latest call with its index, unless `_begins_another` says that it cannot.
    """

    def __init__(self) -> None:
        self.whole = False
        self._reason = ""
        self._model: str | None = None
        self._usage: Json | None = None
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
            return ()
        chunk = _decode(data)
        if chunk.error:
            raise Reported(chunk.error)
        self._usage = chunk.usage or self._usage
        self._model = chunk.model or self._model
        if not chunk.choices:
            return ()
        choice = chunk.choices[0]
        if choice.finish_reason:
            self._note_finish_reason(choice.finish_reason)
        return self._delta(choice.delta) if choice.delta else ()

    def finish(self) -> Iterator[ModelEvent]:
        if self._calls.all and "details" in self._reasoning:
            # Details that came after a call travel with it: a reasoning part placed there would begin a new step.
            first = self._calls.all[0]
            data = first.data[_PROVIDER] if first.data else {}
            first.data = {_PROVIDER: {**data, "details": self._reasoning.pop("details")}}
        yield from self._end_reasoning()
        yield from self._calls.finish(
            _REASONS.get(self._reason, "other"),
            self._reason,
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
                text = _texts(text)
            else:  # Workers AI sends a token that looks like JSON as that value
                text = as_text(text)
        if self._reasoning and (text or delta.tool_calls) and not self._calls.all:
            events += self._end_reasoning()
        if text:
            events.append(text)
        for piece in delta.tool_calls or ():
            events += self._call_delta(piece)
        return events

    def _thinking_in(self, pieces: list[Json]) -> list[ModelEvent]:
        thoughts = [_texts(piece["thinking"]) for piece in pieces if isinstance(piece.get("thinking"), list)]
        if thoughts:
            self._reasoning.setdefault("field", None)  # a block is open, but no field can take it back
        return [Reasoning(thought) for thought in thoughts]

    def _end_reasoning(self) -> list[ModelEvent]:
        data = self._reasoning
        self._reasoning = {}
        return [ReasoningEnd({_PROVIDER: data})] if data else []

    def _call_delta(self, piece: _CallDelta) -> list[ModelEvent]:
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
            call.data = {_PROVIDER: {"extra": piece.extra_content}}
        shown = call.add(arguments)
        return [shown] if call.name else []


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
