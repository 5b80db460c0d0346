"""One life of a node: the shipped `App` and its `Runtime`, from start-up until a crash or an exit."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import trio

from perdure.adapters import App, Chat
from perdure.core import Conversation
from perdure.storage import Store
from tests.simulation.agents import agent_for
from tests.simulation.children import Children
from tests.simulation.link import Link
from tests.simulation.loop import Loop
from tests.simulation.oracles.audit import Audit
from tests.simulation.oracles.turns import Author
from tests.simulation.pauses import Pauses
from tests.simulation.scenario import AGENT, Scenario
from tests.simulation.store import Database

GRACE = 25.0
WRITE_TRIES = 3


class Surroundings(NamedTuple):
    """What all the processes of a world share."""

    scenario: Scenario
    loop: Loop
    database: Database
    audits: Mapping[str, Audit]
    children: Children
    counts: Counter[str]
    failures: list[BaseException]
    """What was raised inside the runtime's tasks, where it would be logged and forgotten."""


class Process:
    def __init__(self, around: Surroundings, node: int, restarts: int) -> None:
        self.scenario = around.scenario
        self.audits = around.audits
        self.children = around.children
        self.counts = around.counts
        self.node = node
        self.restarts = restarts
        self.name = f"{node}.{restarts}"
        self.release = around.scenario.release(node, restarts)
        self.skew = around.scenario.skews[node]
        self.pauses = Pauses()
        self.link = Link(around.database, self.name, self.pauses, around.scenario.slow_calls)
        self.app = App(agent_for(around.scenario, self.release), self._open_store, grace=GRACE)
        self.frozen = False
        self.dead = False
        self.cut_at: float | None = None
        """Once it is shutting down: from when on it may cut the work that it has under way."""
        self.cores: dict[str, Conversation] = {}
        self.alarms: dict[str, float] = {}
        """When each core has asked to be woken."""
        self.attempts: list[str] = []
        """The conversation of each attempt that runs."""
        self.tools: list[tuple[str, int | None]] = []
        """The conversation and the epoch of each tool that runs."""
        self.returned: list[tuple[str, str, str]] = []
        """The conversation, turn and id of each call that has succeeded here."""
        self.inputs: dict[str, str] = {}
        """The conversation of each input that it has taken."""
        self.callers: list[str] = []
        """What server code is waiting for."""
        self._around = around
        self._life = trio.CancelScope()
        self._stopping = trio.Event()
        around.loop.start(self, self._live)

    @property
    def closing(self) -> bool:
        return self.cut_at is not None

    @property
    def gave_up(self) -> bool:
        """Whether the store has refused it so often that it may have dropped a conversation, as a crash would."""
        return self.link.refusals >= WRITE_TRIES

    @property
    def author(self) -> Author:
        patient = self.scenario.shared and self.closing and self._around.loop.now < self.cut_at
        policy = self.release.policy
        return Author(self.name, policy.source, policy.codec.name, policy.delivers_turn_ends, patient)

    def chat(self, conversation: str) -> Chat:
        return self.app.runtime.chat(AGENT, conversation)

    def serve(self, job: Callable[[], Awaitable[None]]) -> None:
        """Run a request's handler, or server code. It ends with the process."""
        self._context.copy().run(self._host.start_soon, self._watch, job)

    def drain(self, *, at_once: bool) -> None:
        now = self._around.loop.now
        self.cut_at = min(self.cut_at or now + GRACE, now if at_once else now + GRACE)
        if self._stopping.is_set() or at_once:
            self.serve(lambda: self.app.runtime.hand_over(at_once=at_once))
        self._stopping.set()

    def kill(self) -> None:
        self.dead = True
        self.frozen = False
        self.link.leased = False
        self.link.cut = True
        self.pauses.end_all()
        self._life.cancel()

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Keep an oracle's verdict from the runtime, which would take it for a failure of the user's code."""
        try:
            yield
        except Exception as error:
            if not self.dead:
                self._around.failures.append(error)
            raise

    @asynccontextmanager
    async def _open_store(self) -> AsyncIterator[Store]:
        yield self.link.store

    async def _live(self) -> None:
        await self._watch(self._run_until_stopped)
        self.kill()

    async def _run_until_stopped(self) -> None:
        self._context = trio.lowlevel.current_task().context
        with self._life:
            async with self.app.runtime, trio.open_nursery() as self._host:
                await self._stopping.wait()
                await self.app.runtime.hand_over()
                await self.pauses.wait("exit")
                self.kill()

    async def _watch(self, job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        except Exception as error:
            if not self.dead:
                self._around.failures.append(error)
