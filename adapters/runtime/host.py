"""A conversation, as the attempts, tools and hooks that work for it see it."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeVar

from perdure.adapters.definition import Definition
from perdure.adapters.runtime.process import Process
from perdure.adapters.tracing.spans import Spans
from perdure.core import Conversation
from perdure.core.events import Event
from perdure.core.inputs import Input
from perdure.core.state.records import Receipt
from perdure.storage import Key

T = TypeVar("T")


class Host(Protocol):
    process: Process
    agent: Definition
    key: Key
    core: Conversation
    spans: Spans

    def handle(self, event: Event) -> None:
        """Give the core an event, and perform its commands."""

    def spawn(self, what: str, job: Callable[..., Awaitable[object]], *args: object) -> None:
        """Run a job that keeps the conversation in memory."""

    def chore(self, what: str, job: Callable[..., Awaitable[object]], *args: object) -> None:
        """As `spawn`, and a shutdown waits for it."""

    async def settled(self) -> None:
        """Wait until all that the core knows now is stored, or lost."""

    async def ask(self, input: Input) -> Receipt: ...

    async def read(self, look: Callable[[Conversation], T]) -> T: ...

    def serves(self, agent: str) -> bool: ...

    def visit(self, key: Key) -> AbstractAsyncContextManager["Host"]:
        """Another conversation, caught up with the store and kept in memory for the block."""


def named(host: Host, turn: str) -> dict[str, str]:
    """The fields that name a turn, for a log line or a hook."""
    agent, conversation = host.key
    return {"agent": agent, "conversation": conversation, "turn": turn}
