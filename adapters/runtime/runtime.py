"""The runtime as users hold it: agents and a store, running for the length of a `with` block."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from types import TracebackType
from typing import Any, Self, TypeAlias

import anyio
from msgspec import UNSET, UnsetType

import perdure.adapters.directory as directory
from perdure.adapters.chat import Chat
from perdure.adapters.definition import Definition
from perdure.adapters.directory import Order, Time, Totals
from perdure.adapters.lifespan import open_lifespans
from perdure.adapters.metrics import Metrics, import_library
from perdure.adapters.runtime.detached import detached
from perdure.adapters.runtime.node import Node
from perdure.adapters.runtime.process import Process
from perdure.adapters.subagents import descendants
from perdure.adapters.tools import Tool
from perdure.core.policy import check_seconds
from perdure.core.wire.checks import check_id
from perdure.storage import Overview, Store, StoreError, open_store
from perdure.storage.loops import asyncio_loop
from perdure.storage.urls import opener

DEFAULT_STORE = "sqlite:///perdure.db"
LATE_WARMING_DELAY = 0.25

OpenStore: TypeAlias = Callable[[], AbstractAsyncContextManager[Store]]
"""Opens a store of your own, in place of a URL."""


class Runtime:
    """Entering resumes unfinished turns. Leaving hands them over, after up to `grace` seconds for work under way."""

    def __init__(
        self,
        agents: Definition | Sequence[Definition],
        store: str | OpenStore = DEFAULT_STORE,
        *,
        grace: float = 25.0,
        lease: float = 10.0,
        retention: float = 600.0,
        idle: float = 30.0,
    ) -> None:
        listed = [agents] if isinstance(agents, Definition) else list(agents)
        if not listed or not all(isinstance(agent, Definition) for agent in listed):
            raise TypeError(f"Expected an Agent or a list of them, not {agents!r}.")
        self.agents = {agent.name: agent for agent in listed}
        if len(self.agents) < len(listed):
            raise ValueError("Two of the agents have the same name.")
        self._all = self.agents | descendants(listed)
        """Sub-agents too, by the names that their conversations are stored under."""
        if len({agent.name for agent in self._all.values()}) < len(set(self._all.values())):
            raise ValueError("A sub-agent has the same name as another agent.")
        for name, seconds in {"grace": grace, "lease": lease, "retention": retention, "idle": idle}.items():
            check_seconds(name, seconds)
        self.metrics = Metrics()
        for name, agent in self._all.items():
            self.metrics.expect(name, agent.tools)
        self._store = store
        self._grace = grace
        self._lease = lease
        self._retention = retention
        self._idle = idle
        self._node: Node | None = None
        self._running: AbstractAsyncContextManager[None] | None = None

    @property
    def running(self) -> bool:
        return self._node is not None

    @property
    def node(self) -> Node:
        if self._node is None:
            raise RuntimeError("The runtime is not running. Use it in `async with`, or start the app's lifespan.")
        return self._node

    def chat(self, agent: Definition | str, conversation: str) -> Chat:
        return Chat(self.node, (self._name(agent), check_id(conversation, "conversation name")))

    async def resolve(
        self, agent: str, conversation: str, call_id: str, output: Any = None, *, error: str | None = None
    ) -> None:
        """As `Chat.resolve`, by the names in the tool's `context`. It also reaches a sub-agent, which has no `chat`."""
        name = agent if agent in self._all else self._name(agent)
        chat = Chat(self.node, (name, check_id(conversation, "conversation name")))
        await chat.resolve(call_id, output, error=error)

    async def conversations(
        self,
        agent: Definition | str,
        *,
        owner: str | UnsetType = UNSET,
        order: Order = "name",
        after: str | Overview | None = None,
        limit: int = 100,
    ) -> list[Overview]:
        """A page of an agent's conversations, or of one owner's. For the next page, pass its last one as `after`."""
        return await directory.conversations(self.node.process.store, self._name(agent), owner, order, after, limit)

    async def usage(
        self,
        agent: Definition | str,
        *,
        owner: str | UnsetType = UNSET,
        since: Time | None = None,
        until: Time | None = None,
    ) -> Totals:
        """The sums of an agent's model requests, or of one owner's, from `since` up to but not at `until`."""
        return await directory.usage(self.node.process.store, self._name(agent), owner, since, until)

    async def erase(self, owner: str) -> None:
        """Delete an owner's conversations with every agent, their usage, and that these were ever theirs."""
        await directory.erase(self.node, self.agents, owner)

    def resources(self, agent: Definition | str) -> Any:
        """What the agent's `lifespan` yielded."""
        return self.node.process.resources.get(self._name(agent))

    async def hand_over(self, *, at_once: bool = False) -> None:
        """Begin the shutdown early: give up every conversation, and close its viewers. `at_once` ends the grace."""
        await self.node.hand_over(self._grace, at_once=at_once)

    async def __aenter__(self) -> Self:
        if self._running:
            raise RuntimeError("The runtime is already running.")
        # asyncio's fixtures and lifespans may leave in another task than they entered in.
        running = detached(self.in_this_task()) if asyncio_loop() else self.in_this_task()
        await running.__aenter__()
        self._running = running
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        running = self._running
        self._running = None
        assert running
        if error is None or isinstance(error, Exception):  # so that it does not come out wrapped in a group
            return await running.__aexit__(None, None, None)
        return await running.__aexit__(kind, error, traceback)

    def _name(self, agent: Definition | str) -> str:
        name = agent if isinstance(agent, str) else agent.name
        if name not in self.agents:
            raise LookupError(f"There is no agent named {name!r}. The agents are: {', '.join(self.agents)}.")
        return name

    @asynccontextmanager
    async def in_this_task(self) -> AsyncIterator[None]:
        """For a server's main task. As `async with runtime`, and a fault that ends the runtime also ends the block."""
        lifespans = {agent.name: agent.lifespan for agent in self._all.values()}
        async with open_lifespans(lifespans) as resources, self._run(resources):
            yield

    @asynccontextmanager
    async def _run(self, resources: Mapping[str, Any]) -> AsyncIterator[None]:
        opening = open_store(self._store, lease=self._lease) if isinstance(self._store, str) else self._store()
        async with opening as store, anyio.create_task_group() as tasks:
            node = Node(self._all, Process(store, tasks, self.metrics, resources))
            self._node = node
            try:
                node.start(idle=self._idle, retention=self._retention)
                node.process.mcp.keep(server for agent in self._all.values() for server in agent.servers)
                # Now, so that taking over another node's turns does not have to wait for an import.
                warmers = self._warmers()
                if warmers:
                    node.process.warm_up(warmers)
                node.process.spawn("warming up", self._warm_the_rest)
                yield
                await self.hand_over()
                for close in self._model_methods("aclose"):
                    await close()
            finally:
                self._node = None
                node.close()
                tasks.cancel_scope.cancel()

    def warm(self) -> None:
        """Do now, with no event loop and no store, the slow things that starting would do. A failure waits for then."""
        self.metrics.load()
        if isinstance(self._store, str):
            with suppress(StoreError):
                opener(self._store)
        for job in [*self._warmers(), *(tool.warm for tool in self._tools())]:
            with suppress(Exception):
                job()

    def _warmers(self) -> list[Callable[[], object]]:
        warmers: list[Callable[[], object]] = self._model_methods("warm")
        tools = self._tools()
        if tools:
            warmers.append(lambda: [tool.schema for tool in tools])
        return warmers

    async def _warm_the_rest(self) -> None:
        """A first token needs neither the metrics nor what checks a tool's arguments, so they are loaded after it."""
        await anyio.sleep(LATE_WARMING_DELAY)
        await anyio.to_thread.run_sync(import_library, abandon_on_cancel=True)
        self.metrics.load()
        for tool in self._tools():
            with suppress(Exception):  # building its schema has reported that
                await anyio.to_thread.run_sync(tool.warm, abandon_on_cancel=True)

    def _tools(self) -> list[Tool]:
        return [tool for agent in self._all.values() for tool in agent.tools.values()]

    def _model_methods(self, name: str) -> list[Callable[[], Any]]:
        """An optional method of each model that has it. Agents may share a model."""
        models = {id(model): model for agent in self._all.values() for model in (agent.model, agent.summariser)}
        return [getattr(model, name) for model in models.values() if hasattr(model, name)]
