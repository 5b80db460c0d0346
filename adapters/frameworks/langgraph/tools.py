"""Takes the calls of a graph's `ToolNode`s through the ledger.

No public hook will do. A node takes `awrap_tool_call` only when it is made, and a producer gets the graph compiled.
Wrapping the tools in `tools_by_name` would miss those that a middleware brings or runs itself. So the method that runs
one call is replaced in each node, and `hook` refuses a version in which that would not hold.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from importlib.metadata import version
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command

from perdure.adapters.frameworks.langgraph.messages import FAILED, output_of, recorded_result, tool_message
from perdure.adapters.frameworks.langgraph.progress import Progress
from perdure.adapters.frameworks.recorder import OpenCall, Recorder
from perdure.adapters.frameworks.tool_calls import AskedAPerson, has_run, running_tool
from perdure.adapters.runtime.invocation import as_json
from perdure.adapters.tools import ToolError
from perdure.core.codecs.draft import parsed, tool_name
from perdure.core.prompt import split_files
from perdure.core.state.ledger import signature
from perdure.core.text import Json, dumps

current: ContextVar["GraphTools | None"] = ContextVar("langgraph_tools", default=None)


def hook(graph: Pregel[Any, Any, Any, Any]) -> None:
    if not _hook_holds():
        raise RuntimeError(
            f"In langgraph-prebuilt {version('langgraph-prebuilt')}, a ToolNode runs its calls in a way that Perdure "
            "cannot take through the ledger, so a crash could repeat them. Install 1.2, or upgrade Perdure."
        )
    for node in _tool_nodes(graph):
        if "_arun_one" not in vars(node):
            vars(node)["_arun_one"] = partial(_run_call, node._arun_one)


def _hook_holds() -> bool:
    run_one = getattr(ToolNode, "_arun_one", None)
    run_all = getattr(ToolNode, "_afunc", None)
    if not (inspect.iscoroutinefunction(run_one) and inspect.iscoroutinefunction(run_all)):
        return False
    takes_the_call_first = list(inspect.signature(run_one).parameters)[:2] == ["self", "call"]
    return takes_the_call_first and "_arun_one" in inspect.unwrap(run_all).__code__.co_names


def _tool_nodes(graph: Pregel[Any, Any, Any, Any]) -> Iterator[ToolNode]:
    for each in (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))):
        for node in getattr(each, "nodes", {}).values():
            bound = getattr(node.bound, "runnable", node.bound)  # `with_fallbacks` wraps it
            if isinstance(bound, ToolNode):
                yield bound


async def _run_call(unhooked: Callable[..., Awaitable[Any]], call: ToolCall, *args: Any, **kwargs: Any) -> Any:
    tools = current.get()
    run = partial(unhooked, call, *args, **kwargs)
    if tools is None or running_tool.get():  # a tool that runs further tools is in the ledger, and answers for them
        return await run()
    return await tools.call(call, run)


class GraphTools:
    """`framework_ids` is None unless the graph resumes. It has the graph's id for each call of earlier attempts."""

    def __init__(self, recorder: Recorder, progress: Progress, framework_ids: Mapping[str, str] | None) -> None:
        self._recorder = recorder
        self._progress = progress
        self._framework_ids = framework_ids or {}
        parts = recorder.turn.reply["parts"] if framework_ids is not None else ()
        self._earlier: list[Json] = [part for part in parts if "toolCallId" in part]

    async def call(self, call: ToolCall, unhooked: Callable[[], Awaitable[Any]]) -> Any:
        await self._progress.catch_up()
        recorder = self._recorder
        id = call["id"] or ""
        name = call["name"]
        arguments = as_json(call["args"])
        shown = recorder.claim(id, name)
        earlier = None if shown else self._take_earlier(id, name, arguments)
        if earlier and has_run(earlier):  # a resumed node runs all its calls again, also those that had ended
            recorder.tools.recall(name, arguments)
            return recorded_result(earlier, id)
        shown = shown or self._approved(name, arguments) or recorder.show(id, name, dumps(arguments).decode())
        await self._progress.save(ends_step=True)
        return await self._through_ledger(shown, id, unhooked)

    async def _through_ledger(self, shown: OpenCall, id: str, unhooked: Callable[[], Awaitable[Any]]) -> Any:
        results: list[Any] = []
        signals: list[Exception] = []

        async def execute() -> Any:
            try:
                result = await unhooked()
                results.append(result)
            except GraphInterrupt as signal:
                signals.append(signal)
                raise AskedAPerson from None
            except ParentCommand as signal:
                signals.append(signal)
                result = signal.args[0]
            message = next((message for message in _messages(result) if message.tool_call_id == id), None)
            return _stored_output(message) if message else None

        try:
            recorded = tool_message(id, shown.name, await self._recorder.run_tool(shown, execute))
        except (ToolError, AskedAPerson) as error:
            recorded = tool_message(id, shown.name, str(error), failed=True)
        if signals:
            raise signals[0]
        return results[0] if results else recorded

    def _approved(self, name: str, arguments: Any) -> OpenCall | None:
        """A call that was approved with no record of the graph's id for it."""
        wanted = signature(name, arguments)
        unnamed = {part["toolCallId"] for part in self._recorder.turn.reply["parts"] if "approval" in part}
        unnamed -= self._framework_ids.keys()
        for call in self._recorder.open:
            if call.id in unnamed and not call.claimed and signature(call.name, parsed(call.arguments)) == wanted:
                return self._recorder.claim(call.framework_id)
        return None

    def _take_earlier(self, id: str, name: str, arguments: Any) -> Json | None:
        wanted = signature(name, arguments)
        for part in reversed(self._earlier):
            may_have_the_id = self._framework_ids.get(part["toolCallId"], id) == id
            if may_have_the_id and signature(tool_name(part), part.get("input")) == wanted:
                self._earlier.remove(part)
                return part
        return None


def _stored_output(message: ToolMessage) -> Any:
    if message.status == "error":
        raise ToolError(FAILED)
    output = output_of(message)
    _, files = split_files(output)
    if files:  # LangChain would send a `File` as text
        message.content = tool_message(message.tool_call_id, "", output).content
    return output


def _messages(result: Any) -> Iterator[ToolMessage]:
    if isinstance(result, ToolMessage):
        yield result
    elif isinstance(result, Command):
        yield from _messages(result.update.get("messages") if isinstance(result.update, dict) else result.update)
    elif isinstance(result, list):
        for item in result:
            yield from _messages(item)
