"""OpenAI's Responses API, whose background mode lets a new process pick up the stream that a dead one was reading."""

import urllib.parse
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import anyio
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
from perdure.adapters.models.endpoint import OPENAI, Endpoint, OnEndpoint, continuation_refusal, status_of
from perdure.adapters.models.failures import Reported
from perdure.adapters.models.model import ContinuationRefused, ModelError, checked_strategy
from perdure.adapters.models.sse import Decoder
from perdure.core.codecs.draft import tool_name
from perdure.core.model import (
    Checkpoint,
    FinishReason,
    ModelEvent,
    ProviderToolCall,
    Reasoning,
    ReasoningEnd,
    Strategy,
    ToolInput,
)
from perdure.core.prompt import is_our_call, steps, text_of
from perdure.core.request import ModelRequest, ToolSchema
from perdure.core.text import Json

if TYPE_CHECKING:
    from openai import AsyncOpenAI

CANCEL_SECONDS = 10

_PROVIDER = "openai"
_GONE = (400, 404, 410, 422)
_REASONS: dict[str, FinishReason] = {
    "completed": "stop",
    "max_output_tokens": "length",
    "content_filter": "content-filter",
}
# Items that the provider answers itself, each with the field that holds its input.
_PROVIDER_CALLS = {
    "web_search_call": "action",
    "file_search_call": "queries",
    "code_interpreter_call": "code",
    "image_generation_call": "revised_prompt",
    "mcp_call": "arguments",
    "mcp_list_tools": "server_label",
}


class OpenAIResponses(OnEndpoint):
    """A model behind the Responses API. `settings` are fields for every request body.

    With `background=True` the provider goes on generating while we are down, and `continuation` is "reattach" unless
    it is given. Otherwise it is "anchor".
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        background: bool = False,
        continuation: Strategy | None = None,
        parallel_tool_calls: bool | None = None,
        settings: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        client: "AsyncOpenAI | None" = None,
    ) -> None:
        if continuation is None:
            continuation = "reattach" if background else "anchor"
        if continuation == "reattach" and not background:
            raise ValueError('continuation="reattach" needs background=True: only a background response is replayed')
        self.model = model
        self.name = model
        self.continuation = checked_strategy(continuation, "anchor", "reattach", "restart")
        self._background = background
        self._settings = {"parallel_tool_calls": parallel_tool_calls, **checked_settings(settings)}
        self._endpoint = Endpoint(OPENAI, base_url, api_key, headers, client)

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        if request.continuation == "reattach":
            return self._reattach(request.cursor or {})
        body = {
            "model": self.model,
            "instructions": request.instructions or None,
            "input": list(_items(request.messages)),
            "stream": True,
            "background": self._background or None,
        }
        reader = _Checkpoints({}) if self._background else _Reader()
        body = with_settings(body, [_tool(tool) for tool in request.tools], self._settings)
        return self._endpoint.stream("/responses", body, reader, continuation_refusal(request))

    async def cancel(self, cursor: Json) -> None:
        """End the background response of a checkpoint. One that has already ended or expired is no error."""
        try:
            with anyio.fail_after(CANCEL_SECONDS):
                async with self._endpoint.open(f"{_path(cursor)}/cancel", {}):
                    pass
        except TimeoutError:
            raise ModelError("the provider did not answer the cancellation", transient=True) from None
        except ModelError as error:
            if status_of(error) not in _GONE:
                raise

    async def _reattach(self, cursor: Json) -> AsyncGenerator[ModelEvent, None]:
        if not {"response", "after", "shown"} <= cursor.keys():
            raise ContinuationRefused("no background response was stored for this step")
        path = f"{_path(cursor)}?stream=true&starting_after={int(cursor['after'])}"
        async with aclosing(self._endpoint.stream(path, None, _Checkpoints(cursor), _is_beyond_replay)) as events:
            async for event in events:
                yield event


def _path(cursor: Json) -> str:
    return f"/responses/{urllib.parse.quote(cursor['response'], safe='')}"


def _is_beyond_replay(error: ModelError) -> bool:
    """The response is gone, or it failed, and every replay would end in that same failure."""
    return status_of(error) in _GONE or (status_of(error) is None and error.transient)


# The request


def _tool(tool: ToolSchema) -> Json:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": False,  # strict mode is the default here, and it refuses a schema with an optional argument
    }


def _items(history: Iterable[Json]) -> Iterator[Json]:
    for message in history:
        if message["role"] == "assistant":
            for step in steps(message):
                yield from _step(step)
        elif message["role"] == "system":
            yield {"role": "system", "content": text_of(message)}
        else:
            content = [_content(part) for part in message["parts"] if part["type"] in ("text", "file")]
            yield {"role": "user", "content": content}


def _content(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    file = Attachment.of(part)
    if file.is_image:
        return {"type": "input_image", "image_url": file.url, "detail": "auto"}
    if file.is_pdf and file.encoded is None:
        return {"type": "input_file", "file_url": file.url}
    if file.is_pdf:
        return {"type": "input_file", "filename": file.name, "file_data": file.url}
    return {"type": "input_text", "text": file.in_words()}


def _step(parts: list[Json]) -> list[Json]:
    """The items of one step, then the outputs of its calls.

    The provider accepts a reasoning item only together with the item that followed it, named by its id. It accepts
    that id only together with the reasoning item.
    """
    items: list[Json] = []
    results = []
    reasoning_ids = []
    next_message = None  # the id and phase of the message that followed the last reasoning item
    for part in parts:
        if part["type"] == "text":
            items.append(_message_item(part["text"], next_message))
            next_message = None
            continue
        data = provider_data(part, _PROVIDER)
        if part["type"] == "reasoning":
            item = data.get("item")
            # A bare id is no use: the provider does not keep the items of a response that was cut.
            if isinstance(item, dict) and (item.get("encrypted_content") or item.get("content")):
                items.append(item)
                reasoning_ids.append(item.get("id"))
                next_message = data.get("message")
        elif is_our_call(part):
            call = _call_item(part)
            # After a join the step has the cut response's reasoning, and the calls of the response that went on.
            if data.get("itemId") and data.get("reasoningId") in reasoning_ids:
                call["id"] = data["itemId"]
            items.append(call)
            results.append({"type": "function_call_output", "call_id": call["call_id"], "output": result_text(part)})
        elif data.get("outputIsItem") and isinstance(part.get("output"), dict):
            items.append(part["output"])
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    return items + results


def _message_item(text: str, identity: object) -> Json:
    if not isinstance(identity, dict):
        return {"role": "assistant", "content": text}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {**identity, "role": "assistant", "status": "completed", "content": content}


def _call_item(part: Json) -> Json:
    arguments = as_text(part["input"])
    return {"type": "function_call", "call_id": part["toolCallId"], "name": tool_name(part), "arguments": arguments}


# The response


class _Response(Struct, gc=False):
    id: str = ""
    model: str | None = None
    usage: Json | None = None
    error: Any = None
    incomplete_details: Json | None = None


class _Event(Struct, gc=False):
    type: str = ""
    sequence_number: int = 0
    output_index: int = 0
    summary_index: int = 0
    delta: Any = None
    item: Json | None = None
    response: _Response | None = None
    code: Any = None
    message: Any = None
    param: Any = None
    error: Any = None


_decode = Decoder(_Event).decode


class _Reader:
    """Reads one response.

    It is a series of output items: reasoning, messages and calls. Each is added, has deltas and is done. Text and
    reasoning are passed on as they come. The end of a reasoning item is held until the next item begins, because the
    two must later be sent back as a pair (see `_step`). A call's arguments are shown as they come, but the call itself
    waits for `finish`. `response.completed` or `response.incomplete` makes the response whole.
    """

    def __init__(self) -> None:
        self.whole = False
        self._reason = ""
        self._model: str | None = None
        self._usage: Json | None = None
        self._calls = PendingCalls()
        self._call_at: dict[int, PendingCall] = {}
        """By `output_index`."""
        self._reasoning: Json | None = None
        """A finished reasoning item, held until the next item's id is known."""
        self._reasoning_id = ""
        """The id of the latest reasoning item, which the calls after it are paired with."""

    def read(self, data: bytes) -> Iterable[ModelEvent]:
        return () if data == b"[DONE]" else self._translate(_decode(data))

    def finish(self) -> Iterable[ModelEvent]:
        return self._calls.finish(
            _REASONS.get(self._reason, "other"),
            self._reason,
            self._model,
            input_tokens=count(self._usage, "input_tokens"),
            output_tokens=count(self._usage, "output_tokens"),
            reasoning_tokens=count(self._usage, "output_tokens_details", "reasoning_tokens"),
            cached_tokens=count(self._usage, "input_tokens_details", "cached_tokens"),
            cache_write_tokens=count(self._usage, "input_tokens_details", "cache_write_tokens"),
        )

    def _translate(self, event: _Event) -> list[ModelEvent]:
        match event.type:
            case "response.output_text.delta" | "response.refusal.delta" if event.delta:
                return [as_text(event.delta)]
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" if event.delta:
                return [Reasoning(as_text(event.delta))]
            case "response.reasoning_summary_part.added" if event.summary_index:
                return [Reasoning("\n\n")]
            case "response.function_call_arguments.delta" if event.delta and event.output_index in self._call_at:
                return [self._call_at[event.output_index].add(as_text(event.delta))]
            case "response.output_item.added" if event.item:
                return self._begin(event.output_index, event.item)
            case "response.output_item.done" if event.item:
                return self._end(event.output_index, event.item)
            case "response.completed" | "response.incomplete":
                response = event.response or _Response()
                details = response.incomplete_details or {}
                reason = details.get("reason") or event.type.removeprefix("response.")
                self.whole = True
                self._reason = str(reason)
                self._usage = response.usage
                self._model = response.model
                return self._end_reasoning({})
            case "response.failed" | "response.cancelled":
                raise Reported(event.response and event.response.error)
            case _ if event.type == "error" or event.error:
                raise Reported(event.error or {"code": event.code, "message": event.message, "param": event.param})
        return []

    def _begin(self, index: int, item: Json) -> list[ModelEvent]:
        events = self._end_reasoning(item)
        if item.get("type") == "function_call":
            call = self._calls.open(id=str(item.get("call_id") or ""), name=str(item.get("name") or ""))
            self._call_at[index] = call
            if item.get("id") and self._reasoning_id:
                call.data = {_PROVIDER: {"itemId": item["id"], "reasoningId": self._reasoning_id}}
            events.append(call.add(""))
        return events

    def _end(self, index: int, item: Json) -> list[ModelEvent]:
        kind = str(item.get("type"))
        events = self._end_reasoning(item)
        if kind == "reasoning":
            self._reasoning = item
            self._reasoning_id = str(item.get("id") or "")
        elif kind == "function_call":
            if index not in self._call_at:
                events += self._begin(index, item)
            if item.get("arguments"):
                self._call_at[index].pieces = [as_text(item["arguments"])]
        elif kind in _PROVIDER_CALLS:
            events.append(_provider_call(kind, item))
        return events

    def _end_reasoning(self, following: Json) -> list[ModelEvent]:
        item = self._reasoning
        self._reasoning = None
        if item is None:
            return []
        data = {"item": item}
        if following.get("type") == "message":
            data["message"] = {key: following[key] for key in ("type", "id", "phase") if following.get(key)}
        return [ReasoningEnd({_PROVIDER: data})]


def _provider_call(kind: str, item: Json) -> ProviderToolCall:
    input_field = _PROVIDER_CALLS[kind]
    return ProviderToolCall(
        id=str(item.get("id") or ""),
        name=str(item.get("name") or kind.removesuffix("_call")),
        input={input_field: item.get(input_field)},
        output=item,
        data={_PROVIDER: {"outputIsItem": True}},
    )


class _Checkpoints(_Reader):
    """Reads a background response, and wraps what is to be stored in a `Checkpoint` with a cursor.

    The cursor holds the response's id and two of the provider's sequence numbers:

    - `after` is where a replay begins. It stands still while the reader holds something that is not stored yet: a call,
      the end of a reasoning item, or the end of the response.
    - `shown` is the last event that was stored. A replay reads the events up to there again, and stores none of them.

    Its `reasoning` is the id of the latest reasoning item at `after`.
    """

    def __init__(self, cursor: Json) -> None:
        super().__init__()
        self._response: str = cursor.get("response", "")
        self._after: int = cursor.get("after", -1)
        self._shown: int = cursor.get("shown", -1)
        self._reasoning_at_after: str = cursor.get("reasoning", "")
        self._reasoning_id = self._reasoning_at_after

    def _translate(self, event: _Event) -> list[ModelEvent]:
        events = super()._translate(event)
        names_the_response = False
        if not self._response and event.response:
            self._response = event.response.id
            names_the_response = True
        if not self._response:
            return events
        inputs: list[ModelEvent] = []  # these are shown and not stored, so they stay outside the checkpoint
        if self._calls.all:
            inputs = [shown for shown in events if isinstance(shown, ToolInput)]
            events = [stored for stored in events if not isinstance(stored, ToolInput)]
        already_stored = event.sequence_number <= self._shown
        if already_stored or not (events or names_the_response):
            return inputs
        self._shown = event.sequence_number
        holds_unstored = self._calls.all or self._reasoning or self.whole
        if not holds_unstored:
            self._after = self._shown
            self._reasoning_at_after = self._reasoning_id
        cursor = {"response": self._response, "after": self._after, "shown": self._shown}
        if self._reasoning_at_after:
            cursor["reasoning"] = self._reasoning_at_after
        return [Checkpoint(cursor, events), *inputs]
