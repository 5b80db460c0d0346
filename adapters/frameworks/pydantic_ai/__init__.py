"""A producer that runs a Pydantic AI agent."""

from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolDefinition
from pydantic_ai import exceptions as x
from pydantic_ai import messages as m
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ReinjectSystemPrompt
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.output import OutputContext

from perdure.adapters.frameworks.history import has_files, history
from perdure.adapters.frameworks.producer import FrameworkProducer
from perdure.adapters.frameworks.pydantic_ai.messages import (
    finish_of,
    for_model,
    for_storage,
    model_messages,
    provider_data,
    sources_of,
)
from perdure.adapters.frameworks.recorder import NOT_RUN, Recorder, too_long
from perdure.adapters.frameworks.tool_calls import AskedAPerson, Terms, running_tool
from perdure.adapters.hooks import Hook, Turn
from perdure.adapters.models.model import ModelError, no_finish_reason
from perdure.adapters.models.pydantic_model import PydanticAIModel
from perdure.adapters.runtime.invocation import as_json
from perdure.adapters.telemetry import log_exception
from perdure.adapters.tools import DEFAULT_TIMEOUT, ToolError
from perdure.core.model import File, ProviderToolCall, Reasoning, ReasoningEnd, ToolCall, ToolInput
from perdure.core.text import dumps
from perdure.core.turn.from_model import approval_id

_FEEDBACK = (x.ToolRetryError, x.ToolFailedError, x.ModelRetry, x.ToolFailed)
"""Their text was written for the model."""
_PERMANENT = (x.UserError, x.UsageLimitExceeded, x.UnexpectedModelBehavior, x.RunCancelled)


def pydantic_ai_producer(
    agent: AbstractAgent[Any, Any],
    *,
    idempotent: Collection[str] = (),
    options: Hook[Turn, Mapping[str, Any]] | None = None,
    tool_timeout: float | None = DEFAULT_TIMEOUT,
) -> FrameworkProducer:
    """Every tool goes through the ledger. `options(turn)` gives further arguments of `agent.run`, such as `deps`."""
    if not isinstance(agent, AbstractAgent):
        raise TypeError(f"pydantic_ai_producer takes a pydantic_ai.Agent, not {agent!r}.")
    terms = Terms.checked(idempotent, tool_timeout)

    summariser = PydanticAIModel(agent.model) if isinstance(agent.model, Model) else None
    return FrameworkProducer(partial(_run, agent), terms, options, summariser)


async def _run(agent: AbstractAgent[Any, Any], recorder: Recorder, given: dict[str, Any]) -> None:
    turn = recorder.turn
    approved = [call.id for call in recorder.open]
    recording = _Recording(recorder)
    # An agent adds its system prompt only to an empty history, and ours never holds it.
    ours = [recording, _Reinjecting(), _Pausing(recorder)]
    messages = model_messages(history(turn, approved))
    try:
        await agent.run(
            message_history=[*await _displaced_prompt(agent, messages, given), *messages],
            deferred_tool_results=DeferredToolResults(approvals=dict.fromkeys(approved, True)) if approved else None,
            capabilities=[*given.pop("capabilities", ()), *ours],
            **given,
        )
    except _Paused:
        pass
    except x.ModelContextWindowExceededError as error:
        raise too_long(error) from None
    except (*_PERMANENT, NotImplementedError) as error:
        log_exception("attempt failed", error, agent=turn.agent, conversation=turn.conversation, turn=turn.id)
        # Pydantic AI itself refuses a file that the provider has no form for, wherever in the history it is.
        blames_a_file = isinstance(error, x.UserError | NotImplementedError) and recording.asking and has_files(turn)
        cause = f"The agent raised {type(error).__name__}."
        raise ModelError(cause, refusal="content" if blames_a_file else None) from None


async def _displaced_prompt(
    agent: AbstractAgent[Any, Any], messages: list[m.ModelMessage], given: Mapping[str, Any]
) -> list[m.ModelMessage]:
    """The agent's own system prompt, if `ReinjectSystemPrompt` would take an imported system message for it."""
    if not any(isinstance(part, m.SystemPromptPart) for message in messages for part in message.parts):
        return []
    context = {name: given[name] for name in ("deps", "model") if name in given}
    parts = await agent.system_prompt_parts(message_history=messages, **context)
    return [m.ModelRequest(parts)] if parts else []


class _Paused(Exception):
    """Ends a run that waits for a person, whatever the agent's output type allows."""


class _Cheap(AbstractCapability[Any]):
    """Pydantic AI's defaults for these two do work for every token, to no effect."""

    def listens_to(self, event: m.AgentStreamEvent) -> bool:
        return False

    def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[m.AgentStreamEvent]
    ) -> AsyncIterable[m.AgentStreamEvent]:
        return stream


class _Reinjecting(_Cheap, ReinjectSystemPrompt[Any]):
    pass


@dataclass
class _Pausing(_Cheap):
    """Comes last, so that it gets only the calls that the agent's own handlers leave."""

    recorder: Recorder

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def handle_deferred_tool_calls(self, ctx: RunContext[Any], *, requests: DeferredToolRequests) -> None:
        gated = {call.tool_call_id for call in requests.approvals}
        external = {call.tool_call_id for call in requests.calls}
        self.recorder.wait_for_person(
            {call: approval_id(call.id) for call in self.recorder.open if call.framework_id in gated},
            [call for call in self.recorder.open if call.framework_id in external],
        )
        raise _Paused


@dataclass
class _Recording(_Cheap):
    """Comes first, so that what it stores has passed the agent's own hooks."""

    recorder: Recorder
    cut_short: bool = False
    asking: bool = False
    """Set from the start of a model request until its response is whole."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[m.AgentStreamEvent]
    ) -> AsyncIterable[m.AgentStreamEvent]:
        recorder = self.recorder
        response = _Response(recorder)
        async with aclosing(aiter(stream)) as events:  # type: ignore[type-var]
            async for event in events:
                if type(event) is m.PartDeltaEvent and type(event.delta) is m.TextPartDelta:
                    if recorder.add(event.delta.content_delta):
                        await recorder.taken()
                elif isinstance(event, m.FunctionToolResultEvent | m.OutputToolResultEvent):
                    self._show_result(event.part)
                elif isinstance(event, m.CustomEvent):
                    if event.ui:
                        recorder.add_data(event.name, event.to_payload())
                else:
                    response.take(event)
                yield event
        response.end(cut_short=self.cut_short)

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[m.ModelResponse]],
    ) -> m.ModelResponse:
        finished = await self.recorder.begin_request(request_context.model.model_name)
        self.asking = True
        response = await handler(request_context)
        self.asking = False
        finished(finish_of(response))
        return response

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: m.ModelResponse
    ) -> m.ModelResponse:
        # These two always mark a response's end, and Pydantic AI takes one with no mark for a whole answer.
        has_end_mark = "finish_reason" in (response.provider_details or ())
        if response.provider_name in ("openai", "anthropic") and not has_end_mark:
            raise no_finish_reason()
        self.cut_short = response.finish_reason not in (None, "stop", "tool_call")
        for cited in sources_of(response):  # a part has its citations only now
            self.recorder.add(cited)
        return response

    def _show_result(self, part: m.ToolReturnPart | Any) -> None:
        """For a call that never came to the ledger: an invalid one, or the agent's structured output."""
        call = self.recorder.claim(part.tool_call_id)
        if call is None:
            return
        if part.outcome == "success":
            self.recorder.succeed(call, as_json(part.content))
        elif part.outcome == "denied":
            self.recorder.deny(call)
        else:
            self.recorder.fail(call, part.model_response_str(wrap_if_error=False))

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: m.ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        return await self._through_ledger(call, args, handler, x.ToolFailed)

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        if not output_context.has_function or output_context.tool_call is None:
            return await handler(output)
        return await self._through_ledger(output_context.tool_call, output, handler, x.ModelRetry)

    async def _through_ledger(
        self,
        call: m.ToolCallPart,
        args: Any,
        handler: Callable[[Any], Awaitable[Any]],
        failure: Callable[[str], Exception],
    ) -> Any:
        """`failure` makes the exception that tells the model of a failed call."""
        if running_tool.get():  # the tool that made this call is in the ledger, and answers for it
            return await handler(args)
        shown = self.recorder.claim(call.tool_call_id, call.tool_name)
        shown = shown or self.recorder.show(call.tool_call_id, call.tool_name, _arguments(call))
        results: list[Any] = []
        signals: list[Exception] = []

        async def execute() -> Any:
            try:
                results.append(await handler(args))
            except x.SkipToolExecution as skip:
                results.append(skip.result)
            except (x.ApprovalRequired, x.CallDeferred) as signal:
                signals.append(signal)
                raise AskedAPerson from None
            except _FEEDBACK as signal:
                signals.append(signal)
                raise ToolError(str(signal)) from None
            except (*_PERMANENT, ValidationError) as signal:
                signals.append(signal)
                raise
            result = results[0]
            return for_storage(result.return_value if isinstance(result, m.ToolReturn) else result)

        try:
            output = await self.recorder.run_tool(shown, execute)
        except (ToolError, AskedAPerson) as error:
            raise (signals[0] if signals else failure(str(error))) from None
        return for_model(results[0] if results else output)


class _Response:
    """One model response's events, other than more text."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._calls: dict[int, m.ToolCallPart] = {}
        self._text: m.TextPart | None = None
        self._native: dict[str, m.NativeToolCallPart] = {}

    def take(self, event: m.AgentStreamEvent) -> None:
        add = self._recorder.add
        match event:
            case m.PartStartEvent(part=m.TextPart(content=text)):
                add(text)
            case m.PartEndEvent(part=m.TextPart() as said):
                self._text = said
            case m.PartStartEvent(part=m.ThinkingPart(content=thought)):
                add(Reasoning(thought))
            case m.PartDeltaEvent(delta=m.ThinkingPartDelta(content_delta=more)):
                add(Reasoning(more or ""))
            case m.PartEndEvent(part=m.ThinkingPart() as thinking):
                add(ReasoningEnd(provider_data(thinking)))
            case m.PartStartEvent(index=index, part=m.ToolCallPart() as call):
                if call.ui_visibility not in (None, "public"):
                    raise ModelError("A tool has a ui_visibility, but clients are sent every stored call.")
                self._calls[index] = call
                add(ToolInput(index, call.tool_call_id, call.tool_name, call.args if type(call.args) is str else ""))
            case m.PartDeltaEvent(index=index, delta=m.ToolCallPartDelta() as delta) if index in self._calls:
                call = delta.apply(self._calls[index])
                self._calls[index] = call
                if isinstance(delta.args_delta, str):
                    add(ToolInput(index, call.tool_call_id, call.tool_name, delta.args_delta))
            case m.PartEndEvent(part=m.NativeToolCallPart() as native):
                self._native[native.tool_call_id] = native
            case m.PartStartEvent(part=m.NativeToolReturnPart() as result) if result.tool_call_id in self._native:
                input = self._native.pop(result.tool_call_id).args_as_dict()
                add(ProviderToolCall(result.tool_call_id, result.tool_name, input, as_json(result.content)))
            case m.PartStartEvent(part=m.FilePart(content=made)):
                add(File(made.data, made.media_type))
            case m.ModelResponseRejectedEvent():
                self.end()
                for rejected in self._recorder.open.copy():
                    self._recorder.fail(rejected, NOT_RUN)

    def end(self, *, cut_short: bool = False) -> None:
        calls = self._calls
        text = self._text
        self._calls = {}
        self._text = None
        self._recorder.end_response(
            [
                ToolCall(
                    index, call.tool_call_id, call.tool_name, _arguments(call, cut_short), provider_data(call, text)
                )
                for index, call in calls.items()
            ]
        )


def _arguments(call: m.ToolCallPart, cut_short: bool = False) -> str:
    if cut_short and not call.args:  # they had not begun, and the tool must not run on its defaults
        return ""
    return call.args if call.args and isinstance(call.args, str) else dumps(call.args or {}).decode()
