"""One request to a Pydantic AI model, and its response as model events."""

from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import Any, cast

from pydantic_ai import exceptions as x
from pydantic_ai import messages as m
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from perdure.adapters.models.body import Author
from perdure.adapters.models.calls import PendingCall, PendingCalls
from perdure.adapters.models.endpoint import continuation_refusal
from perdure.adapters.models.failures import from_status
from perdure.adapters.models.findings import source_from
from perdure.adapters.models.model import ContinuationRefused, ModelError
from perdure.adapters.models.pydantic_model.request import PART, messages_of
from perdure.adapters.models.pydantic_model.usage import counts_of
from perdure.core.model import (
    File,
    FinishReason,
    KeepAlive,
    ModelEvent,
    ProviderItem,
    ProviderToolCall,
    Reasoning,
    ReasoningEnd,
    TextEnd,
)
from perdure.core.request import ModelRequest
from perdure.core.text import Json, as_text

_REASONS: dict[str | None, FinishReason] = {
    None: "stop",
    "stop": "stop",
    "length": "length",
    "content_filter": "content-filter",
    "tool_call": "tool-calls",
}
_MODEL_FAILED = 424
"""Bedrock's status for a fault of the model behind it, which another request may not meet."""
_KEPT_FIELDS = {"id", "signature", "provider_name", "provider_details"}
"""What a provider needs back with a part of text or thinking, or with a call."""


class Exchange:
    def __init__(self, model: Model | str, settings: Mapping[str, Any] | None, native_tools: Sequence[Any]) -> None:
        if not isinstance(model, Model | str):
            raise TypeError(f"PydanticAIModel takes a Pydantic AI model or its name, not {type(model).__name__}.")
        self._model = infer_model(model)
        self._settings = cast(ModelSettings, dict(settings or {}))
        self._native_tools = list(native_tools)
        self.name = self._model.model_name
        self._author = Author("pydanticAI", f"{self._model.system}:{self.name}")

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        messages = messages_of(request, self._author, self._model.system)
        tools = [
            ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.parameters)
            for tool in request.tools
        ]
        parameters = ModelRequestParameters(function_tools=tools, native_tools=self._native_tools)
        reader = _Reader(self._author)
        try:
            async with model_request_stream(
                self._model, messages, model_settings=self._settings, model_request_parameters=parameters
            ) as stream:
                async for native in stream:
                    for event in reader.read(native) or [KeepAlive()]:
                        yield event
                response = stream.get()
        except (x.AgentRunError, x.UserError, NotImplementedError) as error:
            failure = self._failure(error)
            cannot_continue = continuation_refusal(request)
            if cannot_continue and cannot_continue(failure):
                raise ContinuationRefused(failure.cause, detail=failure.detail) from None
            raise failure from None
        if not _was_cut(response):
            for event in reader.finish(response):
                yield event

    def _failure(self, error: Exception) -> ModelError:
        key = getattr(getattr(self._model, "client", None), "api_key", None)
        secrets = [key] if key and isinstance(key, str) else []
        if isinstance(error, x.ModelHTTPError):
            failure = from_status(error.status_code, error.headers or {}, _body_of(error), secrets)
            if isinstance(error, x.ModelServerError) and error.status_code == _MODEL_FAILED:
                return ModelError(failure.cause, transient=True, detail=failure.detail)
        else:
            failure = from_status(None, {}, str(error), secrets)
            cause = f"the model failed ({type(error).__name__})"
            # Pydantic AI itself refuses a file that the provider has no form for, wherever in the history it is.
            is_refused = isinstance(error, x.UserError | NotImplementedError | x.ModelRequestRejectedError)
            is_about_the_account = isinstance(
                error, x.ModelAuthenticationError | x.ModelNotFoundError | x.ModelQuotaExceededError
            )
            transient = not (is_refused or is_about_the_account or isinstance(error, x.ContentFilterError))
            failure = ModelError(cause, transient=transient, detail=failure.detail)
            failure.refusal = "content" if is_refused and not is_about_the_account else None
        if isinstance(error, x.ModelContextWindowExceededError):
            return ModelError(failure.cause, refusal="too-long", window=failure.window, detail=failure.detail)
        return failure


def _body_of(error: x.ModelHTTPError) -> object:
    """Amazon's client has its own names for an error's code and message."""
    amazon = error.body.get("Error") if isinstance(error.body, dict) else None
    if isinstance(amazon, dict):
        return {"code": amazon.get("Code"), "message": amazon.get("Message")}
    return error.body or str(error)


def _was_cut(response: m.ModelResponse) -> bool:
    """Some of Pydantic AI's models report a plain stop when a stream just ends. No reason or usage came, though."""
    if response.state in ("incomplete", "interrupted") or response.finish_reason == "error":
        return response.finish_reason not in ("length", "content_filter")
    had_an_ending = "finish_reason" in (response.provider_details or {}) or response.usage.output_tokens
    return bool(response.provider_url) and response.finish_reason in (None, "stop") and not had_an_ending


class _Reader:
    """A response is a series of parts, each with a start, deltas and an end. Calls and citations wait for `finish`."""

    def __init__(self, author: Author) -> None:
        self._author = author
        self._calls = PendingCalls()
        self._call_at: dict[int, tuple[PendingCall, m.ToolCallPart]] = {}
        self._native: dict[str, m.NativeToolCallPart] = {}

    def read(self, event: m.ModelResponseStreamEvent) -> list[ModelEvent]:
        match event:
            case m.PartDeltaEvent(delta=m.TextPartDelta(content_delta=str(text))) if text:
                return [text]
            case m.PartDeltaEvent(delta=m.ThinkingPartDelta(content_delta=str(thought))) if thought:
                return [Reasoning(thought)]
            case m.PartDeltaEvent(delta=m.ToolCallPartDelta() as delta) if event.index in self._call_at:
                call, part = self._call_at[event.index]
                self._call_at[event.index] = (call, delta.apply(part))
                return [call.add(delta.args_delta)] if isinstance(delta.args_delta, str) else []
            case m.PartStartEvent():
                return self._start(event.index, event.part)
            case m.PartEndEvent(part=m.TextPart() as said):
                return [TextEnd(self._kept(said))]
            case m.PartEndEvent(part=m.ThinkingPart() as thinking):
                return [ReasoningEnd(self._kept(thinking))]
            case m.PartEndEvent(part=m.NativeToolCallPart() as native):
                self._native[native.tool_call_id] = native
                return [ProviderItem(self._author.sign({"part": _as_json(native)}))]
        return []

    def finish(self, response: m.ModelResponse) -> Iterator[ModelEvent]:
        for text in [part for part in response.parts if isinstance(part, m.TextPart)]:
            for citation in _as_json(text).get("citations") or ():
                yield from (source_from(source, self._author) for source in citation["sources"])
        for call, part in self._call_at.values():
            call.id = part.tool_call_id
            call.name = part.tool_name
            call.pieces = [as_text(part.args)] if part.args else []
            call.data = self._kept(part)
        yield from self._calls.finish(
            "paused" if response.state == "suspended" else _REASONS.get(response.finish_reason, "other"),
            (response.provider_details or {}).get("finish_reason") or response.finish_reason,
            response.model_name,
            **counts_of(response.usage),
        )

    def _start(self, index: int, part: m.ModelResponsePart) -> list[ModelEvent]:
        match part:
            case m.TextPart():
                return [part.content] if part.content else []
            case m.ThinkingPart():
                return [Reasoning(part.content)] if part.content else []
            case m.ToolCallPart() if index in self._call_at:  # it is stated again, whole
                self._call_at[index] = (self._call_at[index][0], part)
                return []
            case m.ToolCallPart():
                call = self._calls.open(part.tool_call_id, part.tool_name)
                self._call_at[index] = (call, part)
                return [call.add(part.args if isinstance(part.args, str) else "")]
            case m.FilePart():
                return [File(part.content.data, part.content.media_type)]
            case m.NativeToolCallPart():
                return []
            case m.NativeToolReturnPart():
                native = self._native.get(part.tool_call_id)
                result = _as_json(part)
                output = result.pop("content")
                input = native.args_as_dict() if native else {}
                data = self._author.sign({"part": result})
                return [ProviderToolCall(part.tool_call_id, part.tool_name, input, output, data)]
        return [ProviderItem(self._author.sign({"part": _as_json(part)}))]

    def _kept(self, part: m.ModelResponsePart) -> Json:
        fields = PART.dump_python(part, mode="json", include=_KEPT_FIELDS, exclude_none=True)
        return self._author.sign({"fields": fields})


def _as_json(part: m.ModelResponsePart) -> Json:
    return cast(Json, PART.dump_python(part, mode="json"))
