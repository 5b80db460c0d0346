"""A producer that runs a LangGraph graph whose state has `messages`."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import aclosing
from contextvars import ContextVar
from functools import partial
from typing import Any

from attrs import frozen
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolCall, ToolMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables.config import merge_configs
from langgraph.errors import GraphInterrupt, GraphRecursionError, ParentCommand
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt, Overwrite

from perdure.adapters.definition import Producer
from perdure.adapters.frameworks import langgraph_interrupts as interrupts
from perdure.adapters.frameworks.history import history
from perdure.adapters.frameworks.langchain_messages import (
    CHECKPOINT_LOST,
    langchain_messages,
    output_of,
    recorded_result,
    tool_message,
    was_cut,
    whole_calls,
)
from perdure.adapters.frameworks.relay import NO_FINISH_REASON, OpenCall, Relay
from perdure.adapters.frameworks.tool_calls import Deferred, Terms, has_run, running_tool
from perdure.adapters.hooks import Hook, Turn, call_hook
from perdure.adapters.models.calls import PendingCall, PendingCalls
from perdure.adapters.models.model import ModelError
from perdure.adapters.runtime.invocation import as_json
from perdure.adapters.tools import DEFAULT_TIMEOUT, ToolError
from perdure.core.codecs.draft import parsed, tool_name
from perdure.core.model import Reasoning
from perdure.core.state.ledger import signature
from perdure.core.text import Json, dumps

FAILED = "The tool failed."
"""In place of an error message's own text, which `handle_tool_errors` may have made from an exception's."""

_current: ContextVar["_Run | None"] = ContextVar("langgraph_run", default=None)


def langgraph_producer(
    graph: Pregel[Any, Any, Any, Any],
    *,
    idempotent: Collection[str] = (),
    options: Hook[Turn, Mapping[str, Any]] | None = None,
    tool_timeout: float | None = DEFAULT_TIMEOUT,
) -> Producer:
    """Every tool goes through the ledger. `options(turn)` may give `config`, `context`, and further state as `input`.

    The graph's `ToolNode`s are hooked in place. Outside a turn they behave as before.
    """
    if not isinstance(graph, Pregel):
        raise TypeError(f"langgraph_producer takes a compiled graph, not {graph!r}. Call .compile() on a StateGraph.")
    if "messages" not in graph.channels:
        raise ValueError("The graph's state has no `messages`, which is where the history goes.")
    terms = Terms.checked(idempotent, tool_timeout)
    for node in _tool_nodes(graph):
        if "_arun_one" not in vars(node):  # a compiled graph has no public way to wrap its calls
            vars(node)["_arun_one"] = partial(_run_call, node._arun_one)

    def produce(turn: Turn) -> AsyncIterable[Json]:
        relay = Relay(turn, terms)

        async def run() -> None:
            await _Run(relay, terms).stream(graph, dict(await call_hook(options, turn)) if options else {})

        return relay.chunks(run)

    return produce


def _tool_nodes(graph: Pregel[Any, Any, Any, Any]) -> Iterator[ToolNode]:
    for each in (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))):
        for node in getattr(each, "nodes", {}).values():
            if isinstance(bound := getattr(node.bound, "runnable", node.bound), ToolNode):  # `with_fallbacks` wraps it
                yield bound


async def _run_call(unhooked: Callable[..., Awaitable[Any]], call: ToolCall, kind: str, runtime: ToolRuntime) -> Any:
    run = _current.get()
    if run is None or running_tool.get():  # a tool that runs further tools is in the ledger, and answers for them
        return await unhooked(call, kind, runtime)
    return await run.call(call, runtime, partial(unhooked, call, kind, runtime))


class _Watch(BaseCallbackHandler):
    """Sees what the graph's stream does not show."""

    raise_error = run_inline = True
    ignore_chain = True

    def __init__(self, terms: Terms) -> None:
        self._idempotent = terms.idempotent
        self.model_failed = False

    def on_llm_error(self, error: BaseException, **_: Any) -> None:
        self.model_failed = True

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        """Without this, LangChain would render the whole history as text for `on_llm_start`."""

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **_: Any) -> None:
        """Refuse a tool that a node calls by hand, since a crash would run it again."""
        if running_tool.get() is None and (name := serialized.get("name")) not in self._idempotent:
            raise ModelError(
                f"The graph ran the tool {name!r} outside a ToolNode, where the ledger cannot see it. "
                "Put it in a ToolNode of the graph, or name it in idempotent=."
            )


class _CaughtUp(asyncio.Event):
    """Sent down the graph's own stream, and set once all before it has been relayed."""


@frozen
class _Response:
    origin: object
    """The stream's metadata, one object for each model call. A message's id may change from chunk to chunk."""
    pieces: list[AIMessage]

    @property
    def ended(self) -> bool:
        last = self.pieces[-1]
        return not isinstance(last, AIMessageChunk) or last.chunk_position == "last"


class _Run:
    def __init__(self, relay: Relay, terms: Terms) -> None:
        self._relay = relay
        self._watch = _Watch(terms)
        self._responses: list[_Response] = []
        """Those under way. The first is relayed, and those of parallel nodes wait for it to end."""
        self._calls = PendingCalls()
        self._streamed: dict[int, PendingCall] = {}
        self._resumed = False
        """Set while the graph runs the nodes again that it had interrupted."""

    async def stream(self, graph: Pregel[Any, Any, Any, Any], options: dict[str, Any]) -> None:
        _current.set(self)
        turn, relay = self._relay.turn, self._relay
        messages = langchain_messages(history(turn, [call.id for call in relay.open]))
        # A deleted conversation begins again with another first message, and so with none of its old state.
        thread = f"{turn.agent}/{turn.conversation}/{messages[0].id if messages else turn.id}"
        config = merge_configs(
            {"configurable": {"thread_id": thread}, "callbacks": [self._watch]}, options.pop("config", None)
        )
        state = options.pop("input", {})
        input: Any = {**state, "messages": Overwrite(messages) if graph.checkpointer else messages}
        if graph.checkpointer and turn.attempt > 1:
            resume = interrupts.answers(turn.reply, (await graph.aget_state(config)).interrupts)
            if resume:
                input, self._resumed = Command(resume=resume), True
        for call in () if self._resumed else relay.open.copy():
            relay.fail(call, CHECKPOINT_LOST)
        raised: dict[str, Interrupt] = {}
        modes: Any = ["messages", "custom", "updates"]
        stream: Any = graph.astream(input, config, stream_mode=modes, subgraphs=True, **options)
        try:
            async with aclosing(stream):
                async for _, mode, data in stream:
                    if mode == "messages":
                        if "lc_tool_call_id" not in data[1] and self._take(*data):  # else it is a tool's own model
                            await relay.taken()
                    elif isinstance(data, _CaughtUp):
                        data.set()
                    elif mode == "updates":
                        raised |= {interrupt.id: interrupt for interrupt in data.get("__interrupt__", ())}
        except GraphRecursionError:
            raise ModelError("The graph reached its recursion limit.") from None
        self._refuse_splice()
        while self._responses:
            self._end_response()
        if raised and not graph.checkpointer:
            raise ModelError("The graph was interrupted, and cannot go on. Compile it with a checkpointer.")
        if raised:
            await relay.tools_ended()
            interrupts.ask(relay, list(raised.values()))

    # Messages

    def _take(self, message: BaseMessage, origin: object) -> bool:
        """Returns whether the graph must be held up."""
        if isinstance(message, ToolMessage):
            if call := self._relay.claim(message.tool_call_id):  # answered by a middleware, not by a tool
                if message.status == "error":
                    self._relay.fail(call, FAILED)
                else:
                    self._relay.succeed(call, output_of(message))
            return False
        if not isinstance(message, AIMessage):
            return False
        response = next((r for r in self._responses if r.origin is origin and not r.ended), None)
        if response is None:
            self._refuse_splice()
            self._responses.append(response := _Response(origin, []))
        response.pieces.append(message)
        if response is not self._responses[0]:
            return False
        full = self._write(message)
        while self._responses and self._responses[0].ended:
            self._end_response()
        return full

    def _refuse_splice(self) -> None:
        """The graph's own retry would write a second answer after half of the first. A new attempt replaces it."""
        failed, self._watch.model_failed = self._watch.model_failed, False
        if failed and self._responses:
            raise ModelError("the model failed mid-response.", transient=True)

    def _write(self, message: AIMessage) -> bool:
        add, full = self._relay.add, False
        if isinstance(message.content, str) and not message.additional_kwargs:
            full = add(message.content)
        else:
            for block in message.content_blocks:
                if block["type"] == "text":
                    full = add(block["text"])
                elif block["type"] == "reasoning":
                    full = add(Reasoning(block.get("reasoning", "")))
        for piece in message.tool_call_chunks if isinstance(message, AIMessageChunk) else ():
            index, id = piece["index"] or 0, piece["id"]
            call = self._streamed.get(index)
            if call is None or piece["index"] is None or (id and call.id and id != call.id):
                call = self._streamed[index] = self._calls.open(id or "", piece["name"] or "")
            full = add(call.add(piece["args"] or ""))
        return full

    def _end_response(self) -> None:
        first, *rest = pieces = self._responses.pop(0).pieces
        if isinstance(first, AIMessageChunk) and was_cut(pieces):
            raise ModelError(NO_FINISH_REASON, transient=True)
        if self._calls.all and isinstance(first, AIMessageChunk):
            first = add_ai_message_chunks(first, *(chunk for chunk in rest if isinstance(chunk, AIMessageChunk)))
        self._relay.end_response(whole_calls(first, self._calls))
        self._calls, self._streamed, self._resumed = PendingCalls(), {}, False
        for held in self._responses[0].pieces if self._responses else ():
            self._write(held)

    # Tools

    async def call(self, call: ToolCall, runtime: ToolRuntime, unhooked: Callable[[], Awaitable[Any]]) -> Any:
        runtime.stream_writer(caught_up := _CaughtUp())
        await caught_up.wait()
        relay, id, name, arguments = self._relay, call["id"] or "", call["name"], as_json(call["args"])
        shown = relay.claim(id, name) or self._approved(name, arguments)
        if shown is None and (earlier := self._ran_before_interrupt(name, arguments)):
            return recorded_result(earlier, id)
        shown = shown or relay.show(id, name, dumps(arguments).decode())
        results: list[Any] = []
        signals: list[Exception] = []

        async def execute() -> Any:
            try:
                results.append(result := await unhooked())
            except GraphInterrupt as signal:
                signals.append(signal)
                raise Deferred from None
            except ParentCommand as signal:
                signals.append(signal)
                result = signal.args[0]
            message = next((message for message in _messages(result) if message.tool_call_id == call["id"]), None)
            if message and message.status == "error":
                raise ToolError(FAILED)
            return output_of(message) if message else None

        try:
            recorded = tool_message(id, name, await relay.run_tool(shown, execute))
        except (ToolError, Deferred) as error:
            recorded = tool_message(id, name, str(error), failed=True)
        if signals:
            raise signals[0]
        return results[0] if results else recorded

    def _approved(self, name: str, arguments: Any) -> OpenCall | None:
        """The checkpoint knows an approved call by the provider's id, which may not be the one that was stored."""
        wanted = signature(name, arguments)
        for call in self._relay.open if self._resumed else ():
            if not call.claimed and signature(call.name, parsed(call.arguments)) == wanted:
                return self._relay.claim(call.framework_id)
        return None

    def _ran_before_interrupt(self, name: str, arguments: Any) -> Json | None:
        """A resumed node runs all its calls again, also those that had ended."""
        wanted = signature(name, arguments)
        for part in reversed(self._relay.turn.reply["parts"]) if self._resumed else ():
            if "toolCallId" in part and signature(tool_name(part), part.get("input")) == wanted:
                return part if has_run(part) else None
        return None


def _messages(result: Any) -> Iterator[ToolMessage]:
    if isinstance(result, ToolMessage):
        yield result
    elif isinstance(result, Command):
        yield from _messages(result.update.get("messages") if isinstance(result.update, dict) else result.update)
    elif isinstance(result, list):
        for item in result:
            yield from _messages(item)
