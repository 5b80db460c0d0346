"""Takes the tools of an OpenAI Agents SDK agent through the ledger.

An attempt runs on copies of the agents and their tools, so the app's own are never changed. A tool's exception, its
timeout and its output guardrails are all dealt with inside the ledger's call: the SDK would report the first as an
output, give up on a call that still runs, and judge an output that clients have already been sent.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any

import agents
from agents import Agent, FunctionTool, Handoff, RunContextWrapper, ToolOutputGuardrailData
from agents.tool import (
    default_tool_error_function,
    invoke_function_tool,
    resolve_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from perdure.adapters.frameworks.openai_agents.items import failure_text, for_model, for_storage
from perdure.adapters.frameworks.recorder import OpenCall, Recorder
from perdure.adapters.hooks import call_hook
from perdure.adapters.models.model import ModelError
from perdure.adapters.tools import OutcomeUnknown, ToolError

INVALID_ARGUMENTS = "The arguments do not fit the tool's parameters."
WITHHELD = "A guardrail withheld the output."

_HOSTED = (
    agents.WebSearchTool,
    agents.FileSearchTool,
    agents.CodeInterpreterTool,
    agents.ImageGenerationTool,
    agents.HostedMCPTool,
    agents.ToolSearchTool,
)
_KEY = "openai_agents"


def active_agent(first: Agent[Any], saved: Collection[Any]) -> Agent[Any]:
    """The agent that earlier attempts of the turn had handed off to."""
    active = first
    for name in [each[_KEY] for each in saved if isinstance(each, dict) and _KEY in each]:
        active = next((target for target in map(_target_of, active.handoffs) if target and target.name == name), first)
    return active


def _target_of(handoff: Agent[Any] | Handoff[Any, Any]) -> Any:
    """None for a handoff that chooses its agent only when it is invoked."""
    reference = getattr(handoff, "_agent_ref", None)
    return handoff if isinstance(handoff, Agent) else reference and reference()


class AgentTools:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._shown = asyncio.Event()
        self.handoffs: set[str] = set()
        """The names under which the model calls them."""
        self.fatal: Exception | None = None
        """What a tool raised that must end the run."""

    def note_response(self) -> None:
        """A response's calls have been shown."""
        self._shown.set()

    def bind(self, agent: Agent[Any], *, approved: bool = False, **changes: Any) -> Agent[Any]:
        """A copy of the agent for this attempt. With `approved`, no tool of its asks for approval."""
        handoffs = [self._bind_handoff(each) for each in agent.handoffs]
        bound = agent.clone(handoffs=handoffs, **changes)
        own_tools = bound.get_all_tools

        async def get_all_tools(context: RunContextWrapper[Any]) -> list[Any]:
            return [self._bind_tool(tool, approved) for tool in await own_tools(context)]

        vars(bound)["get_all_tools"] = get_all_tools  # it also lists those of MCP servers
        return bound

    def _bind_handoff(self, given: Agent[Any] | Handoff[Any, Any]) -> Handoff[Any, Any]:
        handoff = agents.handoff(given) if isinstance(given, Agent) else copy.copy(given)
        invoke = handoff.on_invoke_handoff
        self.handoffs.add(handoff.tool_name)

        async def hand_off(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            target = await invoke(context, arguments)
            await self._recorder.save({_KEY: target.name}, ends_step=False)
            return self.bind(target)

        handoff.on_invoke_handoff = hand_off
        return handoff

    def _bind_tool(self, tool: Any, approved: bool) -> Any:
        if isinstance(tool, _HOSTED):
            return tool
        if not isinstance(tool, FunctionTool):
            raise ModelError(f"A {type(tool).__name__} cannot go through the ledger. Make it a function tool.")

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            return await self._call(tool, context, arguments)

        bound = set_function_tool_failure_error_function(copy.copy(tool), None)
        bound.on_invoke_tool = invoke
        bound.timeout_seconds = None
        bound.tool_output_guardrails = None
        if approved:
            bound.needs_approval = False
        return bound

    async def _claim(self, id: str, name: str) -> OpenCall:
        """The SDK starts a tool before its events have been read."""
        while True:
            call = self._recorder.claim(id, name)
            if call:
                return call
            self._shown.clear()
            await self._shown.wait()

    async def _call(self, tool: FunctionTool, context: ToolContext[Any], arguments: str) -> Any:
        call = await self._claim(context.tool_call_id, tool.name)
        if not call.arguments.strip() and not tool.params_json_schema.get("properties"):
            call.arguments = "{}"  # for any other tool they were cut off, and it must not run on its defaults
        results: list[Any] = []
        errors: list[Exception] = []

        async def execute() -> Any:
            try:
                output = await _invoke(tool, context, arguments)
            except Exception as error:
                errors.append(error)
                raise
            results.append(await self._guarded(tool, context, output))
            return for_storage(results[0])

        try:
            output = await self._recorder.run_tool(call, execute)
        except ToolError as error:
            if self.fatal:
                raise self.fatal from None
            return await _tell_of(error, errors, partial(_own_error_text, tool, context))
        return for_model(results[0] if results else output)

    async def _guarded(self, tool: FunctionTool, context: ToolContext[Any], output: Any) -> Any:
        for guardrail in tool.tool_output_guardrails or ():
            agent: Any = context.agent
            verdict = await guardrail.run(ToolOutputGuardrailData(context=context, agent=agent, output=output))
            if verdict.behavior["type"] == "reject_content":
                return verdict.behavior["message"]
            if verdict.behavior["type"] == "raise_exception":
                self.fatal = agents.ToolOutputGuardrailTripwireTriggered(guardrail, verdict)
                raise ToolError(WITHHELD)
        return output


async def _invoke(tool: FunctionTool, context: ToolContext[Any], arguments: str) -> Any:
    raising = set_function_tool_failure_error_function(copy.copy(tool), None)
    raising.timeout_behavior = "raise_exception"
    try:
        return await invoke_function_tool(function_tool=raising, context=context, arguments=arguments)
    except agents.ToolTimeoutError as error:
        raise TimeoutError from error
    except agents.ModelBehaviorError as error:
        if str(error).startswith("Invalid JSON input"):
            raise ToolError(INVALID_ARGUMENTS) from error
        raise


async def _tell_of(error: ToolError, causes: list[Exception], own_text: Callable[[Exception], Awaitable[Any]]) -> str:
    """The app's words for a failure, unless the model must hear that the outcome is unknown."""
    text = await own_text(causes[0]) if causes and not isinstance(error, OutcomeUnknown) else None
    return text or failure_text(str(error))


async def _own_error_text(tool: FunctionTool, context: ToolContext[Any], error: Exception) -> Any:
    function = resolve_function_tool_failure_error_function(tool, context)
    if function is None or function is default_tool_error_function:
        return None
    return await call_hook(function, context, error)
