"""An agent, as users hold it."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from msgspec import UNSET, UnsetType

from perdure.adapters.definition import Definition
from perdure.adapters.hooks import TurnResult
from perdure.adapters.runtime.standalone import Standalone
from perdure.core.text import Json


class Agent(Definition):
    """A model with tools, or a producer. Serve it with a `Runtime` or an `App`, or run single turns with its methods.

    See `docs/agents.md` for each setting.
    """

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
