"""A conversation, as the attempts, tools and hooks that work for it see it."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from perdure.adapters.definition import Definition
from perdure.adapters.runtime.process import Process
from perdure.core import Conversation
from perdure.core.events import Event
from perdure.storage import Key


class Host(Protocol):
    process: Process
    agent: Definition
    key: Key
    core: Conversation

    def handle(self, event: Event) -> None:
        """Give the core an event, and perform its commands."""

    def spawn(self, what: str, job: Callable[..., Awaitable[object]], *args: object) -> None:
        """Run a job that keeps the conversation in memory."""

    def chore(self, what: str, job: Callable[..., Awaitable[object]], *args: object) -> None:
        """As `spawn`, and a shutdown waits for it."""

    async def settled(self) -> None:
        """Wait until all that the core knows now is stored, or lost."""


def named(host: Host, turn: str) -> dict[str, str]:
    """The fields that name a turn, for a log line or a hook."""
    agent, conversation = host.key
    return {"agent": agent, "conversation": conversation, "turn": turn}
