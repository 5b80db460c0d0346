"""A model of one process: the real core, and the work that the runtime would have in hand for it."""

from typing import Any

from perdure.core import Conversation
from perdure.core.commands import RunTool
from perdure.core.inputs import Input
from perdure.core.log import Append
from perdure.core.state.records import Call


class Attempt:
    def __init__(self, id: str, items: list[Any], afresh: list[Any] | None, calls: list[Call]) -> None:
        self.id = id
        self.items = items
        self.afresh = afresh
        """What it would yield instead if it ignored the request to continue. None once it has begun."""
        self.calls = calls
        self.begun = False
        self.awaits: tuple[int, Call] | None = None
        """The side effect that a producer waits for, with its ticket."""


class ToolRun:
    def __init__(self, command: RunTool, epoch: int) -> None:
        self.key = command.key
        self.tool = command.call.name
        self.job = command.key.turn, command.call.arguments
        self.idempotency_key = command.idempotency_key
        self.reconcile = command.reconcile
        self.epoch = epoch
        self.acted = self.cancelled = self.timed_out = False


class Node:
    def __init__(self, core: Conversation) -> None:
        self.core = core
        self.epoch = 0
        self.pending: Append | None = None
        self.flight: tuple[Append, bool] | None = None
        """A write that the store has answered, and whether it was fenced. The node has not heard yet."""
        self.routing: list[Input] = []
        self.unanswered: list[str] = []
        self.attempt: Attempt | None = None
        self.tickets = 0
        self.tools: list[ToolRun] = []
        self.returned: list[tuple[str, int, int]] = []
        """The calls that it has seen succeed."""
        self.question: str | None = None
        self.alarm: float | None = None
        self.frozen = self.closing = self.releasing = False

    @property
    def writing(self) -> bool:
        return bool(self.pending or self.flight)
