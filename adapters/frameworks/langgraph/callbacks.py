"""Sees what a graph's stream does not show: its model requests, its shorthand, and tools that it runs by hand.

LangChain calls in on the event loop, or from another thread if a node is synchronous.
"""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langgraph.constants import START
from langgraph.types import Command

from perdure.adapters.frameworks.langgraph.messages import finish_of
from perdure.adapters.frameworks.recorder import Recorder
from perdure.adapters.frameworks.tool_calls import running_tool
from perdure.adapters.models.model import ModelError
from perdure.core.model import Finish

BEATS_PER_TIMEOUT = 4
PLACE = "langgraph_checkpoint_ns"
"""In a run's metadata: its task as `node:id`, after those that it runs inside of, with `|` between them."""


class Callbacks(BaseCallbackHandler):
    raise_error = True
    run_inline = True

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._loop = asyncio.get_running_loop()
        self._requests: dict[UUID, Future[Callable[[Finish], None]]] = {}
        self._heard_a_token = False
        self._nodes: dict[UUID, str] = {}
        self.shorthand: dict[str, tuple[str, list[Any]]] = {}
        """By task: its place, and the messages that it gave as tuples or dicts."""
        self.model_failed = False
        self.model_error: BaseException | None = None

    async def keep_alive(self) -> None:
        """A node may work in silence. Only a model that is silent has stalled."""
        turn = self._recorder.turn
        while True:
            await asyncio.sleep(turn.stall_timeout / BEATS_PER_TIMEOUT)
            if self._heard_a_token or not self._requests:
                turn.keep_alive()
            self._heard_a_token = False

    def on_chain_start(
        self, serialized: Any, inputs: Any, *, run_id: UUID, metadata: dict[str, Any] | None = None, **more: Any
    ) -> None:
        node = (metadata or {}).get("langgraph_node")
        if metadata and node == more.get("name") and node not in (None, START) and running_tool.get() is None:
            self._nodes[run_id] = metadata[PLACE]

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        place = self._nodes.pop(run_id, None)
        items = list(_shorthand_in(outputs)) if place else []
        if place and items:
            self.shorthand[place.rpartition(":")[2]] = (place, items)

    async def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, metadata: dict[str, Any] | None = None, **_: Any
    ) -> None:
        named = metadata or {}
        model = named.get("ls_model_name") or named.get("ls_provider") or "unknown"
        begun = asyncio.run_coroutine_threadsafe(self._recorder.begin_request(model), self._loop)
        self._requests[run_id] = begun
        await self._wait_for(begun)

    def on_llm_new_token(self, *_: Any, **__: Any) -> None:
        self._heard_a_token = True

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        begun = self._requests.pop(run_id, None)

        async def end() -> None:
            if begun:
                finished = await asyncio.wrap_future(begun)
                finished(finish_of(response))

        await self._wait_for(asyncio.run_coroutine_threadsafe(end(), self._loop))

    async def _wait_for(self, work: Future[Any]) -> None:
        if asyncio.get_running_loop() is self._loop:  # else the call is synchronous, and may be blocking our loop
            await asyncio.wrap_future(work)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._requests.pop(run_id, None)
        self.model_failed = True
        self.model_error = error

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **_: Any) -> None:
        """Refuse a tool that a node calls by hand, since a crash would run it again."""
        name = serialized.get("name")
        if running_tool.get() is None and name not in self._recorder.terms.idempotent:
            raise ModelError(
                f"The graph ran the tool {name!r} outside a ToolNode, where the ledger cannot see it. "
                "Put it in a ToolNode of the graph, or name it in idempotent=."
            )


def _shorthand_in(output: Any) -> Iterator[Any]:
    if isinstance(output, Command):
        yield from _shorthand_in(output.update)
    elif isinstance(output, list | tuple):
        for command in [item for item in output if isinstance(item, Command | dict)]:
            yield from _shorthand_in(command)
    elif isinstance(output, dict):
        update = output.get("messages")
        items = update if isinstance(update, list) else [update]
        yield from (item for item in items if isinstance(item, tuple | dict))
