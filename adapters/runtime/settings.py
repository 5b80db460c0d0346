"""The settings that one turn runs with: the agent's, then what `prepare_call` chose, then the call's own options."""

from collections.abc import Callable, Mapping

import anyio
from attrs import frozen
from msgspec import UNSET

from perdure.adapters.definition import Definition, by_name, check_model
from perdure.adapters.hooks import CallSettings, Turn, call_hook
from perdure.adapters.models.model import Model, ModelError
from perdure.adapters.tools import Tool
from perdure.core.scheduler import check_concurrency
from perdure.core.state.records import Submitted


@frozen
class Settings:
    model: Model | None
    instructions: str | None
    tools: Mapping[str, Tool]
    limit: int | None


class TurnSettings:
    """Holds the settings of a conversation's current turn, so that `prepare_call` runs once for it in each process."""

    def __init__(self, agent: Definition, standing: Callable[[Submitted], Turn]) -> None:
        self._agent = agent
        self._standing = standing
        self._known: dict[str, Settings] = {}
        self._preparing = anyio.Lock(fast_acquire=True)

    @property
    def model(self) -> Model | None:
        return next((settings.model for settings in self._known.values()), self._agent.model)

    def forget(self, turn: str) -> None:
        self._known.pop(turn, None)

    async def of(self, submitted: Submitted, turn: Turn | None = None) -> Settings:
        if submitted.turn in self._known:
            return self._known[submitted.turn]
        async with self._preparing:  # recovered calls all ask at once
            if submitted.turn not in self._known:
                self._known = {submitted.turn: await self._prepare(submitted, turn)}
            return self._known[submitted.turn]

    async def _prepare(self, submitted: Submitted, turn: Turn | None) -> Settings:
        agent = self._agent
        chosen = await call_hook(agent.prepare_call, turn or self._standing(submitted)) if agent.prepare_call else None
        if not isinstance(chosen, CallSettings | None):
            raise ModelError("prepare_call must return a CallSettings or None.")
        chosen = chosen or CallSettings()
        limits = (submitted.concurrency, chosen.tool_call_concurrency, agent.tool_call_concurrency)
        limit = next(limit for limit in limits if limit is not UNSET)
        model = agent.model if chosen.model is UNSET else chosen.model
        try:
            check_model(model)
            check_concurrency(limit)
            tools = agent.tools if chosen.tools is UNSET else by_name(chosen.tools)
        except (TypeError, ValueError) as error:
            raise ModelError(f"prepare_call chose invalid settings: {error}") from None
        instructions = agent.instructions if chosen.instructions is UNSET else chosen.instructions
        return Settings(model, instructions, tools, limit)
