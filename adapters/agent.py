"""An agent, as users hold it."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from msgspec import UNSET, UnsetType

from perdure.adapters.definition import Definition
from perdure.adapters.hooks import TurnResult
from perdure.adapters.runtime.standalone import Standalone
from perdure.adapters.subagents import SubAgent
from perdure.adapters.tools import Tool
from perdure.core.policy import check_seconds
from perdure.core.text import Json


class Agent(Definition):
    """A model with tools, or a producer. Serve it with a `Runtime` or an `App`, or run single turns with its methods.

    See `docs/agents.md` for each setting.
    """

    def as_tool(
        self, description: str, *, name: str | None = None, needs_approval: bool = False, timeout: float | None = None
    ) -> Tool:
        """This agent as another's tool. Each call runs it on a `task`, in a durable conversation of its own."""
        if timeout is not None:
            check_seconds("timeout", timeout)
        return SubAgent(self, description, name=name, needs_approval=needs_approval, timeout=timeout)

    def stream(
        self,
        prompt: str | Sequence[Json],
        *,
        tool_call_concurrency: int | UnsetType | None = UNSET,
        caller: Any = None,
        fields: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Json, None]:
        """Run one turn with no server and nothing stored, and yield its chunks. Leaving the loop stops the turn.

        `prompt` is the user's text, or a history of UI messages that ends in the user's.
        """
        return Standalone(self, prompt, tool_call_concurrency, caller, fields).stream()

    async def generate(
        self,
        prompt: str | Sequence[Json],
        *,
        tool_call_concurrency: int | UnsetType | None = UNSET,
        caller: Any = None,
        fields: Mapping[str, Any] | None = None,
    ) -> TurnResult:
        """As `stream`, but return the result. Raises `TurnFailed` if the turn failed."""
        return await Standalone(self, prompt, tool_call_concurrency, caller, fields).generate()
