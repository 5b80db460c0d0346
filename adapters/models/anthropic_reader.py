"""A streamed response of the Messages API as model events."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from perdure.adapters.models.anthropic_request import Prompt
from perdure.adapters.models.body import Author
from perdure.adapters.models.calls import PendingCall, PendingCalls, count
from perdure.adapters.models.failures import Reported
from perdure.adapters.models.findings import source_from
from perdure.adapters.models.model import ModelError
from perdure.adapters.models.sse import Decoder
from perdure.core.codecs.draft import parsed
from perdure.core.model import FinishReason, ModelEvent, ProviderItem, ProviderToolCall, Reasoning, ReasoningEnd
from perdure.core.text import Json, as_text

_REASONS: dict[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool-calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content-filter",
    "pause_turn": "paused",
    "compaction": "paused",
}


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    citation: Json | None = None
    content: Any = None
    encrypted_content: Any = None
    stop_reason: str | None = None
    container: Json | None = None


class _Message(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: list[Json] | None = None
    stop_reason: str | None = None
    container: Json | None = None
    usage: Json | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: Json | None = None
    incomplete: bool | None = None
    message: _Message | None = None
    usage: Json | None = None
    error: Any = None


_decode = Decoder(_Event).decode


class Reader:
    """Reads one response.

    It is a series of content blocks. Each has a start, deltas and a stop, and these name it by its index. Text,
    citations and thinking are passed on as they come, and a thinking block's signature follows at its stop. A call's
    input is shown as it comes, but the call itself waits for `finish`. Usage comes in pieces on the message's own
    events, and the last of those gives the stop reason.

    A call that the provider runs is two blocks, a use and a result, and both must go back where they stood. The call is
    shown when its result comes, which may be in a later response. If anything else comes first, the use is kept in its
    place as a `ProviderItem`. So is every block of another type.
    """

    def __init__(self, author: Author, prompt: Prompt) -> None:
        self.whole = False
        self._author = author
        self._prompt = prompt
        self._id: str | None = None
        self._reason = ""
        self._model: str | None = None
        self._container: Json = {}
        self._usage: Json = {}
        self._calls = PendingCalls()
        self._blocks: dict[int, Json] = {}
        """The open blocks, by index."""
        self._inputs: dict[int, PendingCall] = {}
        """The call of each open block that is one."""
        self._running = dict(prompt.pending)
        """The use of each call that the provider is still running, by id."""
        self._held: Json | None = None
        """A use that is the latest block, and has not been passed on."""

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
            return self._stop(event.index, incomplete=bool(event.incomplete))
        if kind == "error" or event.error:
            raise Reported(event.error)
        if event.message:
            return self._begin(event.message)
        self._note_usage(event.usage)
        if delta:
            self._note_ending(delta)
        return ()

    def finish(self) -> Iterable[ModelEvent]:
        yield from self._release()
        container = self._container.get("id")
        if self._running and container and container != self._prompt.container:
            yield ProviderItem(self._author.sign({"container": container}))
        usage = self._usage
        input_tokens = count(usage, "input_tokens")
        cache_read = count(usage, "cache_read_input_tokens")
        cache_written = count(usage, "cache_creation_input_tokens")
        if input_tokens is not None:  # Anthropic counts cached input apart, and the other providers count it in
            input_tokens += (cache_read or 0) + (cache_written or 0)
        yield from self._calls.finish(
            _REASONS.get(self._reason, "other"),
            self._reason,
            self._model,
            input_tokens=input_tokens,
            output_tokens=count(usage, "output_tokens"),
            reasoning_tokens=count(usage, "output_tokens_details", "thinking_tokens"),
            cached_tokens=cache_read,
            cache_write_tokens=cache_written,
        )

    def _begin(self, message: _Message) -> list[ModelEvent]:
        """A response that only relays a call from the provider's own code is whole in its first event."""
        if self._id is not None and message.id == self._id:
            return []
        if self._id is not None:
            raise ModelError("the provider began a second response in the middle of the first", transient=True)
        self._id = message.id
        self._model = message.model
        self._note_usage(message.usage)
        events: list[ModelEvent] = []
        for index, block in enumerate(message.content or ()):
            events += self._start(index, block)
            events += self._stop(index, incomplete=False)
        self._note_ending(message)
        return events

    def _note_usage(self, usage: Json | None) -> None:
        if usage:
            self._usage |= {name: value for name, value in usage.items() if value is not None}

    def _note_ending(self, ending: _Message | _Delta) -> None:
        self._container = ending.container or self._container
        if ending.stop_reason == "server_timeout":
            raise ModelError("the provider gave up on the response (server_timeout)", transient=True)
        if ending.stop_reason:
            self.whole = True
            self._reason = ending.stop_reason

    def _start(self, index: int, block: Json) -> list[ModelEvent]:
        self._blocks[index] = block
        kind = str(block.get("type") or "")
        if kind.endswith("_tool_result"):
            return self._provider_call(block)
        events = self._release()
        id = str(block.get("id") or "")
        name = str(block.get("name") or "")
        if kind == "tool_use":
            self._inputs[index] = self._calls.open(id, name)
            self._inputs[index].data = self._call_data(block)
            events.append(self._inputs[index].add(""))
        elif kind.endswith("_tool_use"):
            self._inputs[index] = PendingCall(index, id, name)
        elif kind == "thinking" and block.get("thinking"):
            events.append(Reasoning(str(block["thinking"])))
        elif kind == "text":
            events += [str(block["text"])] if block.get("text") else []
            events += [source_from(citation, self._author) for citation in block.get("citations") or ()]
        elif kind == "fallback":  # the model declined, and another takes over
            self._calls.withdraw()
            self._model = (block.get("to") or {}).get("model") or self._model
        return events

    def _delta(self, index: int, delta: _Delta) -> list[ModelEvent]:
        block = self._blocks.get(index, {})
        if delta.citation:
            return [source_from(delta.citation, self._author)]
        if delta.signature:
            so_far = block.get("signature") or ""
            block["signature"] = f"{so_far}{delta.signature}"
        if delta.content:  # a compaction's, which comes whole
            block["content"] = delta.content
        if delta.encrypted_content:
            block["encrypted_content"] = delta.encrypted_content
        if delta.partial_json and index in self._inputs:
            shown = self._inputs[index].add(delta.partial_json)
            return [shown] if block.get("type") == "tool_use" else []
        return [Reasoning(delta.thinking)] if delta.thinking else []

    def _stop(self, index: int, *, incomplete: bool) -> list[ModelEvent]:
        block = self._blocks.pop(index, {})
        kind = str(block.get("type") or "text")
        call = self._inputs.pop(index, None)
        if incomplete:  # the provider leaves it out of the response
            if call:
                call.withdrawn = True
            return [ReasoningEnd()] if kind == "thinking" else []
        if call:
            if not call.pieces and block.get("input"):  # given whole at the block's start
                call.add(as_text(block["input"]))
            if kind != "tool_use":
                input = parsed("".join(call.pieces))
                self._held = {**block, "input": input if isinstance(input, dict) else {}}
                self._running[call.id] = self._held
            return []
        if kind == "thinking":
            return [self._thinking_end({"signature": block["signature"]}) if block.get("signature") else ReasoningEnd()]
        if kind == "redacted_thinking":
            return [self._thinking_end({"redactedData": block.get("data")})]
        if kind == "text" or kind.endswith("_tool_result"):
            return []
        return [ProviderItem(self._author.sign({"block": block}))]

    def _thinking_end(self, data: Json) -> ReasoningEnd:
        digest = self._prompt.digest
        return ReasoningEnd(self._author.sign({**data, "digest": digest} if digest else data))

    def _call_data(self, block: Json) -> Json | None:
        """Other fields of a call must go back with it, such as the `caller` of one that the provider's code made."""
        fields = {name: value for name, value in block.items() if value and name not in ("type", "id", "name", "input")}
        if fields.get("caller") == {"type": "direct"}:
            del fields["caller"]
        return self._author.sign({"fields": fields}) if fields else None

    def _release(self) -> list[ModelEvent]:
        use = self._held
        self._held = None
        return [ProviderItem(self._author.sign({"block": use}))] if use else []

    def _provider_call(self, result: Json) -> list[ModelEvent]:
        """The blocks are kept without their input and content, which the part holds already."""
        id = str(result.get("tool_use_id"))
        use = self._running.pop(id, {})
        output = result.pop("content", None)
        data = {"result": result}
        if use is self._held:
            data["use"] = {name: value for name, value in use.items() if name != "input"}
            self._held = None
        name = str(use.get("name") or result["type"].removesuffix("_tool_result"))
        return [*self._release(), ProviderToolCall(id, name, use.get("input", {}), output, self._author.sign(data))]
