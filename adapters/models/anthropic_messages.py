"""Anthropic's Messages API."""

import hashlib
import importlib.util
import re
from collections.abc import AsyncGenerator, Iterable, Mapping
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
from perdure.adapters.models.endpoint import ANTHROPIC, Endpoint, OnEndpoint, continuation_refusal
from perdure.adapters.models.failures import Reported
from perdure.adapters.models.model import ModelError, checked_strategy
from perdure.adapters.models.sse import Decoder
from perdure.core.codecs.draft import is_call, tool_name
from perdure.core.model import FinishReason, ModelEvent, ProviderToolCall, Reasoning, ReasoningEnd, Strategy
from perdure.core.prompt import is_our_call, steps, text_of
from perdure.core.request import ModelRequest
from perdure.core.text import Json, dumps, loads

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

_PROVIDER = "anthropic"
_VALID_ID = re.compile(r"[A-Za-z0-9_-]+")
_REASONS: dict[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool-calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content-filter",
}


class Anthropic(OnEndpoint):
    """A Claude model, or any other behind the Messages API. `settings` are fields for every request body."""

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        continuation: Strategy = "anchor",
        max_tokens: int = 8192,
        parallel_tool_calls: bool | None = None,
        settings: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        client: "AsyncAnthropic | None" = None,
    ) -> None:
        if importlib.util.find_spec("anthropic") is None:
            raise ImportError("the Anthropic model needs its SDK: install perdure[anthropic]")
        self.model = model
        self.name = model
        self.continuation = checked_strategy(continuation, "anchor", "prefill", "restart")
        self._settings = {"max_tokens": max_tokens, **checked_settings(settings)}
        if parallel_tool_calls is not None:
            choice = self._settings.get("tool_choice") or {"type": "auto"}
            if choice.get("type") != "none":
                self._settings["tool_choice"] = {**choice, "disable_parallel_tool_use": not parallel_tool_calls}
        self._endpoint = Endpoint(ANTHROPIC, base_url, api_key, headers, client)

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        # Only the newest models take a system message among the others, and all of them take this.
        system = [request.instructions, *(text_of(m) for m in request.messages if m["role"] == "system")]
        body = {
            "model": self.model,
            "system": "\n\n".join(filter(None, system)) or None,
            "messages": _messages(request.messages),
            "stream": True,
        }
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ]
        body = with_settings(body, tools, self._settings)
        return self._endpoint.stream("/v1/messages", body, _Reader(), continuation_refusal(request))


# The request


def _messages(history: Iterable[Json]) -> list[Json]:
    """The history in alternating roles. The results of a step's calls go in the user message after it."""
    messages: list[Json] = []

    def add(role: str, blocks: list[Json]) -> None:
        if blocks and messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})

    for message in history:
        if message["role"] == "user":
            add("user", [_user_block(part) for part in message["parts"] if _is_user_content(part)])
        elif message["role"] == "assistant":
            for step in steps(message):
                said, results = _step(step)
                add("assistant", said)
                add("user", results)
    if messages and messages[-1]["role"] == "assistant":
        last = messages[-1]["content"][-1]
        if "text" in last:  # a prefill may not end in whitespace
            last["text"] = last["text"].rstrip()
    return messages


def _is_user_content(part: Json) -> bool:
    if part["type"] == "text":
        return bool(part["text"].strip())
    return bool(part["type"] == "file")


def _user_block(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    file = Attachment.of(part)
    if not (file.is_image or file.is_pdf):
        return {"type": "text", "text": file.in_words()}
    source = {"type": "url", "url": file.url}
    if file.encoded is not None:
        media_type = "image/jpeg" if file.media_type == "image/*" else file.media_type
        source = {"type": "base64", "media_type": media_type, "data": file.encoded}
    return {"type": "image" if file.is_image else "document", "source": source}


def _step(parts: list[Json]) -> tuple[list[Json], list[Json]]:
    """The blocks that the assistant said in one step, and the results of its calls."""
    said: list[Json] = []
    results = []
    for part in parts:
        if part["type"] == "text":
            if said and said[-1]["type"] == "text":
                said[-1]["text"] += part["text"]
            elif part["text"].strip():
                said.append({"type": "text", "text": part["text"]})
            continue
        data = provider_data(part, _PROVIDER)
        if part["type"] == "reasoning":
            if data.get("signature"):
                said.append({"type": "thinking", "thinking": part["text"], "signature": data["signature"]})
            elif data.get("redactedData"):
                said.append({"type": "redacted_thinking", "data": data["redactedData"]})
        elif is_our_call(part):
            id = _valid_id(part["toolCallId"])
            failed = part["state"] != "output-available"
            said.append({"type": "tool_use", "id": id, "name": tool_name(part), "input": part["input"]})
            results.append({"type": "tool_result", "tool_use_id": id, "content": result_text(part), "is_error": failed})
        elif is_call(part) and "output" in part and _holds_both_blocks(data):
            said += [{**data["use"], "input": part["input"]}, {**data["result"], "content": part["output"]}]
    while said and said[-1].get("type") in ("thinking", "redacted_thinking"):  # a message may not end in one
        said.pop()
    return said, results


def _holds_both_blocks(data: Json) -> bool:
    """Whether `_provider_call` made this data, for a call that Anthropic ran itself."""
    return isinstance(data.get("use"), dict) and isinstance(data.get("result"), dict)


def _valid_id(id: str) -> str:
    """Another provider's id, such as `functions.search:0`, would be refused."""
    return id if _VALID_ID.fullmatch(id) else f"toolu_{hashlib.sha256(dumps(id)).hexdigest()[:24]}"


# The response


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Message(Struct, gc=False):
    model: str | None = None
    usage: Json | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: Json | None = None
    message: _Message | None = None
    usage: Json | None = None
    error: Any = None


_decode = Decoder(_Event).decode


class _Reader:
    """Reads one response.

    It is a series of content blocks. Each has a start, deltas and a stop, and these name it by its index. Text and
    thinking are passed on as they come, and a thinking block's signature follows at its stop. A call's input is shown
    as it comes, but the call itself waits for `finish`. A call that the provider runs is passed on whole, when the
    block with its result starts. Usage comes in pieces on the message's own events, and the last of those gives the
    stop reason.
    """

    def __init__(self) -> None:
        self.whole = False
        self._reason = ""
        self._model: str | None = None
        self._usage: Json = {}
        self._calls = PendingCalls()
        self._blocks: dict[int, Json] = {}
        """The open blocks, by index."""
        self._inputs: dict[int, PendingCall] = {}
        """The call of each open block that is one."""
        self._provider_calls: dict[str, tuple[Json, PendingCall]] = {}
        """The block and the input of each call that the provider is still running, by id."""

    def read(self, data: bytes) -> Iterable[ModelEvent]:
        if data == b"[DONE]":  # not Anthropic's, but gateways add it
            return ()
        event = _decode(data)
        kind = event.type
        delta = event.delta
        if kind == "content_block_delta" and delta:
            return (delta.text,) if delta.text else self._delta(event.index, delta)
        if kind == "content_block_start" and event.content_block:
            return self._start(event.index, event.content_block)
        if kind == "content_block_stop":
            return self._stop(event.index)
        if kind == "error" or event.error:
            raise Reported(event.error)
        if event.message:
            self._model = event.message.model
        self._note_usage(event.message.usage if event.message else event.usage)
        if delta and delta.stop_reason:
            self._note_stop_reason(delta.stop_reason)
        return ()

    def finish(self) -> Iterable[ModelEvent]:
        usage = self._usage
        input_tokens = count(usage, "input_tokens")
        cache_read = count(usage, "cache_read_input_tokens")
        cache_written = count(usage, "cache_creation_input_tokens")
        if input_tokens is not None:  # Anthropic counts cached input apart, and the other providers count it in
            input_tokens += (cache_read or 0) + (cache_written or 0)
        return self._calls.finish(
            _REASONS.get(self._reason, "other"),
            self._reason,
            self._model,
            input_tokens=input_tokens,
            output_tokens=count(usage, "output_tokens"),
            reasoning_tokens=count(usage, "output_tokens_details", "thinking_tokens"),
            cached_tokens=cache_read,
            cache_write_tokens=cache_written,
        )

    def _note_usage(self, usage: Json | None) -> None:
        if usage:
            self._usage |= {name: value for name, value in usage.items() if value is not None}

    def _note_stop_reason(self, reason: str) -> None:
        if reason == "pause_turn":
            # The answer is unfinished and the provider wants it sent back, which is what a recovery does.
            raise ModelError("the provider paused a long turn (pause_turn)", transient=True, retry_after=0)
        self.whole = True
        self._reason = reason

    def _start(self, index: int, block: Json) -> list[ModelEvent]:
        self._blocks[index] = block
        kind = str(block.get("type") or "")
        id = str(block.get("id") or "")
        name = str(block.get("name") or "")
        answered = str(block.get("tool_use_id"))
        if kind == "tool_use":
            call = self._calls.open(id, name)
            self._inputs[index] = call
            return [call.add("")]
        if kind.endswith("_tool_use"):
            call = PendingCall(index, id, name)
            self._inputs[index] = call
            self._provider_calls[id] = (block, call)
        elif kind.endswith("_tool_result") and answered in self._provider_calls:
            use, call = self._provider_calls.pop(answered)
            return [_provider_call(use, call, block)]
        elif block.get("thinking"):
            return [Reasoning(str(block["thinking"]))]
        elif kind == "text" and block.get("text"):
            return [str(block["text"])]
        return []

    def _delta(self, index: int, delta: _Delta) -> list[ModelEvent]:
        block = self._blocks.get(index, {})
        if delta.signature:
            so_far = block.get("signature") or ""
            block["signature"] = f"{so_far}{delta.signature}"
        if delta.partial_json and index in self._inputs:
            shown = self._inputs[index].add(delta.partial_json)
            return [shown] if block.get("type") == "tool_use" else []
        return [Reasoning(delta.thinking)] if delta.thinking else []

    def _stop(self, index: int) -> list[ModelEvent]:
        block = self._blocks.pop(index, {})
        call = self._inputs.pop(index, None)
        if call and not call.pieces and block.get("input"):  # given whole at the block's start
            call.add(as_text(block["input"]))
        if block.get("type") == "thinking":
            signature = block.get("signature")
            return [ReasoningEnd({_PROVIDER: {"signature": signature}} if signature else None)]
        if block.get("type") == "redacted_thinking":
            return [ReasoningEnd({_PROVIDER: {"redactedData": block.get("data")}})]
        return []


def _provider_call(use: Json, call: PendingCall, result: Json) -> ProviderToolCall:
    """The two blocks are kept without their input and content, which the part holds already."""
    try:
        input = loads("".join(call.pieces))
    except msgspec.DecodeError:
        input = {}
    use.pop("input", None)
    output = result.pop("content", None)
    return ProviderToolCall(call.id, call.name, input, output, {_PROVIDER: {"use": use, "result": result}})
