"""A streamed response of the Responses API as model events."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from perdure.adapters.models.attachments import image_type
from perdure.adapters.models.body import Author
from perdure.adapters.models.calls import PendingCall, PendingCalls, count
from perdure.adapters.models.failures import Reported
from perdure.adapters.models.findings import file_from, source_from
from perdure.adapters.models.model import ModelError
from perdure.adapters.models.openai_responses.items import HOSTED, is_approval_request, is_output, wants_output
from perdure.adapters.models.sse import Decoder
from perdure.core.model import (
    Checkpoint,
    FileMade,
    FinishReason,
    ModelEvent,
    ProviderItem,
    ProviderToolCall,
    Reasoning,
    ReasoningEnd,
    TextEnd,
    ToolInput,
)
from perdure.core.text import Json, as_text

_REASONS: dict[str, FinishReason] = {
    "completed": "stop",
    "max_output_tokens": "length",
    "content_filter": "content-filter",
}
_IMAGE_TYPES = {"jpeg": "image/jpeg", "webp": "image/webp", "gif": "image/gif", "svg": "image/svg+xml"}


class _Response(Struct, gc=False):
    id: str = ""
    model: str | None = None
    usage: Json | None = None
    error: Any = None
    incomplete_details: Json | None = None
    output: list[Json] | None = None


class _Event(Struct, gc=False):
    type: str = ""
    sequence_number: int = 0
    output_index: int = 0
    summary_index: int = 0
    delta: Any = None
    item: Json | None = None
    annotation: Json | None = None
    response: _Response | None = None
    code: Any = None
    message: Any = None
    param: Any = None
    error: Any = None


_decode = Decoder(_Event).decode


class Reader:
    """Reads one response.

    It is a series of output items. Each is added, has deltas and is done. Text, citations and reasoning are passed on
    as they come. A function call's arguments are shown as they come, but the call itself waits for `finish`. Any other
    item is passed on when it is done. Each item notes the reasoning before it, since the two must go back together.
    `response.completed` or `response.incomplete` makes the response whole.

    An item may ask the client for something other than a function's output, such as a patch or a shell command. If
    nothing in the response answers it, `finish` raises.
    """

    def __init__(self, author: Author, *, has_custom_tools: bool) -> None:
        self.whole = False
        self._has_custom_tools = has_custom_tools
        self._author = author
        self._reason = ""
        self._model: str | None = None
        self._usage: Json | None = None
        self._calls = PendingCalls()
        self._call_at: dict[int, PendingCall] = {}
        """By `output_index`."""
        self._reasoning_id = ""
        """The id of the latest reasoning item."""
        self._unanswered: dict[str, str] = {}
        """The type of each item that waits for an answer, by its id."""
        self._any_done = False
        self._had_text = False
        self._cited = 0
        """How many citations the open message has streamed."""

    def read(self, data: bytes) -> Iterable[ModelEvent]:
        return () if data == b"[DONE]" else self._translate(_decode(data))

    def finish(self) -> Iterable[ModelEvent]:
        reason = _REASONS.get(self._reason, "other")
        is_stuck = reason == "stop" and bool(self._unanswered)
        if is_stuck:
            self._calls.withdraw()
        yield from self._calls.finish(
            reason,
            self._reason,
            self._model,
            input_tokens=count(self._usage, "input_tokens"),
            output_tokens=count(self._usage, "output_tokens"),
            reasoning_tokens=count(self._usage, "output_tokens_details", "reasoning_tokens"),
            cached_tokens=count(self._usage, "input_tokens_details", "cached_tokens"),
            cache_write_tokens=count(self._usage, "input_tokens_details", "cache_write_tokens"),
        )
        if is_stuck:
            kinds = ", ".join(sorted(set(self._unanswered.values())))
            raise ModelError(f"the response has an item that this agent cannot answer ({kinds[:100]})")

    def _translate(self, event: _Event) -> list[ModelEvent]:
        match event.type:
            case "response.output_text.delta" | "response.refusal.delta" if event.delta:
                self._had_text = True
                return [as_text(event.delta)]
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" if event.delta:
                return [Reasoning(as_text(event.delta))]
            case "response.reasoning_summary_part.added" if event.summary_index:
                return [Reasoning("\n\n")]
            case "response.function_call_arguments.delta" if event.delta and event.output_index in self._call_at:
                return [self._call_at[event.output_index].add(as_text(event.delta))]
            case "response.output_text.annotation.added" if event.annotation:
                self._cited += 1
                return [source_from(event.annotation, self._author)]
            case "response.output_item.added" if event.item and event.item.get("type") == "function_call":
                return [self._begin_call(event.output_index, event.item)]
            case "response.output_item.done" if event.item:
                return self._end(event.output_index, event.item)
            case "response.completed" | "response.incomplete" if not self.whole:
                return self._complete(event.type.removeprefix("response."), event.response or _Response())
            case "response.failed" | "response.cancelled":
                raise Reported(event.response and event.response.error)
            case _ if event.type == "error" or event.error:
                raise Reported(event.error or {"code": event.code, "message": event.message, "param": event.param})
        return []

    def _complete(self, status: str, response: _Response) -> list[ModelEvent]:
        self.whole = True
        self._reason = str((response.incomplete_details or {}).get("reason") or status)
        self._usage = response.usage
        self._model = response.model
        return self._unstreamed_items(response.output or [])

    def _unstreamed_items(self, output: list[Json]) -> list[ModelEvent]:
        """Some servers give the items only with the whole response."""
        if self._any_done or self._calls.all:
            return []
        return [event for index, item in enumerate(output) for event in self._end(index, item)]

    def _unstreamed_content(self, message: Json) -> list[ModelEvent]:
        """Some servers give the text or the citations only with the whole message."""
        contents = [content for content in message.get("content") or () if isinstance(content, dict)]
        texts = [as_text(content.get("text") or content.get("refusal") or "") for content in contents]
        citations = [citation for content in contents for citation in content.get("annotations") or ()]
        events: list[ModelEvent] = [] if self._had_text else list(filter(None, texts))
        return events + [source_from(citation, self._author) for citation in citations[self._cited :]]

    def _signed(self, **data: object) -> Json:
        return self._author.sign({**data, "reasoningId": self._reasoning_id} if self._reasoning_id else data)

    def _begin_call(self, index: int, item: Json) -> ToolInput:
        call = self._calls.open(id=str(item.get("call_id") or ""), name=str(item.get("name") or ""))
        self._call_at[index] = call
        fields = {name: item[name] for name in ("namespace", "caller") if item.get(name)}
        if fields or self._reasoning_id:
            call.data = self._signed(itemId=item.get("id"), fields=fields)
        return call.add("")

    def _end(self, index: int, item: Json) -> list[ModelEvent]:
        self._any_done = True
        match item.get("type"):
            case "reasoning":
                self._reasoning_id = str(item.get("id") or "")
                return [ReasoningEnd(self._author.sign({"item": item}))]
            case "message":
                return self._end_message(item)
            case "function_call":
                return self._end_call(index, item)
            case "image_generation_call" if item.get("result"):
                return self._image(item)
            case str(kind) if kind in HOSTED:
                return [_hosted_call(item, self._signed(outputIsItem=True))]
        self._note_who_answers(item)
        return [ProviderItem(self._signed(item=item))]

    def _end_message(self, item: Json) -> list[ModelEvent]:
        events = self._unstreamed_content(item)
        self._had_text = False
        self._cited = 0
        self._note_that_it_went_on()
        identity = {name: item[name] for name in ("id", "phase") if item.get(name)}
        return [*events, TextEnd(self._signed(message=identity))]

    def _end_call(self, index: int, item: Json) -> list[ModelEvent]:
        events: list[ModelEvent] = [] if index in self._call_at else [self._begin_call(index, item)]
        self._note_that_it_went_on()
        if item.get("arguments"):
            self._call_at[index].pieces = [as_text(item["arguments"])]
        return events

    def _image(self, item: Json) -> list[ModelEvent]:
        """The image is stored once, as a file, and that part holds what it takes to send the item back."""
        encoded = str(item.pop("result"))
        media_type = image_type(encoded, _IMAGE_TYPES.get(str(item.get("output_format")), "image/png"))
        data = self._signed(image={"type": item["type"], "id": item.get("id"), "status": "completed"})
        return [_hosted_call(item, None), FileMade(file_from([encoded], media_type), data)]

    def _note_that_it_went_on(self) -> None:
        """xAI reports the searches that it runs itself as custom calls, though the request has no custom tool."""
        if not self._has_custom_tools:
            self._unanswered = {id: kind for id, kind in self._unanswered.items() if kind != "custom_tool_call"}

    def _note_who_answers(self, item: Json) -> None:
        kind = str(item.get("type"))
        is_the_providers = kind == "program" or item.get("execution") == "server"
        if is_output(item):
            self._unanswered.pop(str(item.get("call_id")), None)
        elif is_approval_request(item) or (wants_output(item) and not is_the_providers):
            self._unanswered[str(item.get("call_id") or item.get("id"))] = kind


def _hosted_call(item: Json, data: Json | None) -> ProviderToolCall:
    input_field = HOSTED[item["type"]]
    name = str(item.get("name") or item["type"].removesuffix("_call"))
    return ProviderToolCall(str(item.get("id") or ""), name, {input_field: item.get(input_field)}, item, data)


class Checkpoints(Reader):
    """Reads a background response, and wraps what is to be stored in a `Checkpoint` with a cursor.

    The cursor holds the response's id and two of the provider's sequence numbers:

    - `after` is where a replay begins. It stands still while the reader holds something that is not stored yet: a call,
      an item that waits for an answer, or the end of the response.
    - `shown` is the last event that was stored. A replay reads the events up to there again, and stores none of them.

    Its `reasoning` is the id of the latest reasoning item at `after`.
    """

    def __init__(self, author: Author, cursor: Json, *, has_custom_tools: bool) -> None:
        super().__init__(author, has_custom_tools=has_custom_tools)
        self._response: str = cursor.get("response", "")
        self._after: int = cursor.get("after", -1)
        self._shown: int = cursor.get("shown", -1)
        self._reasoning_at_after: str = cursor.get("reasoning", "")
        self._reasoning_id = self._reasoning_at_after

    def _unstreamed_items(self, output: list[Json]) -> list[ModelEvent]:
        return []  # a replay has not seen what was streamed before it

    def _unstreamed_content(self, message: Json) -> list[ModelEvent]:
        return []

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
        holds_unstored = self._calls.all or self._unanswered or self.whole
        if not holds_unstored:
            self._after = self._shown
            self._reasoning_at_after = self._reasoning_id
        cursor = {"response": self._response, "after": self._after, "shown": self._shown}
        if self._reasoning_at_after:
            cursor["reasoning"] = self._reasoning_at_after
        return [Checkpoint(cursor, events), *inputs]
