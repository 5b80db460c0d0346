"""A producer that runs an agent of the OpenAI Agents SDK.

Each attempt is a new run on the stored history. Calls that a person has approved are run first, by a run of their own
whose model only repeats them, so that the SDK applies its hooks and guardrails and no `RunState` has to be stored.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

import agents
from agents import Agent, Model, RunConfig, Runner, RunResultStreaming
from agents.run import CallModelData, ModelInputData
from openai.types.responses import Response, ResponseCompletedEvent, ResponseFunctionToolCall

from perdure.adapters.frameworks.history import has_files, history
from perdure.adapters.frameworks.openai_agents.items import calls_in, findings_in, finish_of, input_items
from perdure.adapters.frameworks.openai_agents.tools import AgentTools, active_agent
from perdure.adapters.frameworks.producer import FrameworkProducer
from perdure.adapters.frameworks.recorder import Recorder
from perdure.adapters.frameworks.tool_calls import Terms, running_tool
from perdure.adapters.hooks import Hook, Turn, call_hook
from perdure.adapters.models.model import ModelError
from perdure.adapters.runtime.invocation import as_json
from perdure.adapters.telemetry import log_exception
from perdure.adapters.tools import DEFAULT_TIMEOUT
from perdure.core.codecs.draft import parsed
from perdure.core.model import Finish, Reasoning, ReasoningEnd, ToolInput
from perdure.core.turn.from_model import approval_id

_OTHER_HISTORIES = ("session", "previous_response_id", "auto_previous_response_id", "conversation_id")


def openai_agents_producer(
    agent: Agent[Any],
    *,
    idempotent: Collection[str] = (),
    options: Hook[Turn, Mapping[str, Any]] | None = None,
    tool_timeout: float | None = DEFAULT_TIMEOUT,
) -> FrameworkProducer:
    """Every function tool goes through the ledger. `options(turn)` gives further arguments of `Runner.run_streamed`."""
    if not isinstance(agent, Agent):
        raise TypeError(f"openai_agents_producer takes an agents.Agent, not {agent!r}.")

    async def run(recorder: Recorder, given: dict[str, Any]) -> None:
        await _Run(recorder, given).run(agent)

    return FrameworkProducer(run, Terms.checked(idempotent, tool_timeout), options)


class _Run:
    def __init__(self, recorder: Recorder, options: dict[str, Any]) -> None:
        for name in _OTHER_HISTORIES:
            if options.get(name):
                raise ModelError(f"options gave {name}=, but the model is sent the stored history. Leave it out.")
        given = options.pop("run_config", None) or {}
        self._config = given if isinstance(given, RunConfig) else RunConfig(**given)
        self._options = options
        self._recorder = recorder
        self._tools = AgentTools(recorder)
        self._requests: deque[Callable[[Finish], None]] = deque()
        self._response: _Response | None = None
        self._was_cut_short = False

    async def run(self, first: Agent[Any]) -> None:
        turn = self._recorder.turn
        agent = active_agent(first, turn.saved)
        approved = [call.id for call in self._recorder.open]
        items = input_items(history(turn, approved))
        config = replace(
            self._config,
            call_model_input_filter=partial(self._begin_request, self._config.call_model_input_filter),
            tool_not_found_behavior="return_error_to_model",
        )
        try:
            if approved:
                items += await self._run_approved(agent, items, approved)
            bound = self._tools.bind(agent, input_guardrails=first.input_guardrails)
            result = await self._stream(bound, items, config, self._take_response)
        except agents.AgentsException as error:
            raise self._failure(error) from None
        if result.interruptions:
            await self._ask({item.call_id for item in result.interruptions})

    async def _run_approved(self, agent: Agent[Any], items: list[Any], approved: Collection[str]) -> list[Any]:
        """Returns the items of their results."""
        calls = [item for item in items if item.get("call_id") in approved]
        runs_its_tools_once = self._tools.bind(
            agent,
            approved=True,
            model=_Repeating(calls),
            tool_use_behavior="stop_on_first_tool",
            output_type=None,
            input_guardrails=[],
            output_guardrails=[],
        )
        config = replace(self._config, model=None, input_guardrails=None, output_guardrails=None)
        before = [item for item in items if item not in calls]
        result = await self._stream(runs_its_tools_once, before, config, lambda event: False)
        return [item.to_input_item() for item in result.new_items if item.type == "tool_call_output_item"]

    async def _stream(
        self, agent: Agent[Any], items: list[Any], config: RunConfig, take: Callable[[Any], bool]
    ) -> RunResultStreaming:
        result = Runner.run_streamed(agent, items, run_config=config, **self._options)
        events: Any = result.stream_events()
        async with aclosing(events):
            try:
                async for event in events:
                    if event.type == "raw_response_event" and take(event.data):
                        await self._recorder.taken()
                    elif event.type == "run_item_stream_event" and event.item.type.endswith("_output_item"):
                        self._show_result(event.item.raw_item)
            except BaseException:
                result.cancel()
                raise
        return result

    async def _begin_request(self, own_filter: Any, data: CallModelData[Any]) -> ModelInputData:
        sent = await call_hook(own_filter, data) if own_filter else data.model_data
        if running_tool.get() is None:  # the responses of an agent that runs as a tool never come here
            model = self._config.model or data.agent.model
            name = model if isinstance(model, str) else getattr(model, "model", "unknown")
            self._requests.append(await self._recorder.begin_request(name))
        return sent

    def _take_response(self, event: Any) -> bool:
        """Returns whether the run must be held up."""
        if event.type == "response.created" and self._response and self._response.has_begun:
            raise ModelError("the model failed mid-response.", transient=True)  # the SDK's retry would splice two
        self._response = self._response or _Response(self._recorder)
        if event.type not in ("response.completed", "response.incomplete"):
            return self._response.take(event)
        self._was_cut_short = event.type == "response.incomplete"
        self._response.end(event.response)
        self._response = None
        self._tools.note_response()
        if self._requests:
            self._requests.popleft()(finish_of(event.response))
        return False

    def _show_result(self, item: Any) -> None:
        """For a call that never came to the ledger: a handoff, or one that the SDK refused."""
        call = self._recorder.claim(item.get("call_id", "")) if isinstance(item, dict) else None
        if call and call.name in self._tools.handoffs:
            self._recorder.succeed(call, parsed(str(item["output"])))
        elif call:
            self._recorder.fail(call, as_json(str(item["output"])))

    async def _ask(self, gated: Collection[str | None]) -> None:
        recorder = self._recorder
        await recorder.tools_ended()
        approvals = {call: approval_id(call.id) for call in recorder.open if call.framework_id in gated}
        if len(approvals) < len(gated):
            raise ModelError("Only a function tool of the agent itself can ask for approval.")
        recorder.wait_for_person(approvals, [])

    def _failure(self, error: agents.AgentsException) -> ModelError:
        turn = self._recorder.turn
        log_exception("attempt failed", error, agent=turn.agent, conversation=turn.conversation, turn=turn.id)
        cause = f"The agent raised {type(error).__name__}."
        if isinstance(error, agents.ModelBehaviorError | agents.exceptions.ModelTimeoutError):
            return ModelError(cause, transient=not self._was_cut_short)
        # The SDK itself refuses a file that the API has no form for, wherever in the history it is.
        blames_a_file = isinstance(error, agents.UserError) and self._requests and has_files(turn)
        return ModelError(cause, refusal="content" if blames_a_file else None)


class _Response:
    """One model response's events."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._calls: dict[int, ResponseFunctionToolCall] = {}
        self._done: list[Any] = []
        self.has_begun = False

    def take(self, event: Any) -> bool:
        add = self._recorder.add
        self.has_begun |= event.type.endswith(".delta")
        match event.type:
            case "response.output_text.delta" | "response.refusal.delta":
                return add(event.delta)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                return add(Reasoning(event.delta))
            case "response.output_item.added" if event.item.type == "function_call":
                self._calls[event.output_index] = event.item
            case "response.function_call_arguments.delta" if event.output_index in self._calls:
                call = self._calls[event.output_index]
                return add(ToolInput(event.output_index, call.call_id, call.name, event.delta))
            case "response.output_item.done":
                self._done.append(event.item)
                if event.item.type == "reasoning":
                    add(ReasoningEnd())
                for finding in findings_in(event.item):
                    add(finding)
        return False

    def end(self, response: Response) -> None:
        self._recorder.end_response(calls_in(response.output or self._done, list(self._calls)))


class _Repeating(Model):
    """Makes the calls that a person has approved."""

    def __init__(self, calls: list[Any]) -> None:
        self._calls = [ResponseFunctionToolCall(**call) for call in calls]

    async def get_response(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("the producer always streams")

    async def stream_response(self, *_: Any, **__: Any) -> AsyncIterator[Any]:
        response = Response.model_construct(id="approved", output=self._calls, usage=None)
        yield ResponseCompletedEvent(type="response.completed", response=response, sequence_number=0)
