"""The settings that one turn runs with: the agent's, then what `prepare_call` chose, then the call's own options.

`prepare_step` may change them once more, for one request.
"""

from collections.abc import Callable, Mapping, Sequence

import anyio
from msgspec import UNSET, Struct
from msgspec.structs import replace

from perdure.adapters.definition import Definition, by_name, check_model, servers_among
from perdure.adapters.hooks import CallSettings, Step, StepSettings, Turn, call_hook
from perdure.adapters.mcp.connections import Connections
from perdure.adapters.models.model import Model, ModelError
from perdure.adapters.tools import Tool
from perdure.core.scheduler import check_concurrency
from perdure.core.state.records import Submitted
from perdure.core.text import Json


class Settings(Struct, frozen=True):
    model: Model | None
    instructions: str | None
    tools: Mapping[str, Tool]
    limit: int | None


class StepRequest(Struct, frozen=True):
    """What one model request is made from."""

    settings: Settings
    history: Sequence[Json]
    reply: Json


class TurnSettings:
    """Holds the settings of a conversation's current turn, so that `prepare_call` runs once for it in each process."""

    def __init__(self, agent: Definition, mcp: Connections, standing: Callable[[Submitted], Turn]) -> None:
        self._mcp = mcp
        self._agent = agent
        self._standing = standing
        self._known: dict[str, Settings] = {}
        self._of_step: dict[str, Settings] = {}
        self._preparing = anyio.Lock(fast_acquire=True)

    @property
    def model(self) -> Model | None:
        latest = self._of_step or self._known
        return next((settings.model for settings in latest.values()), self._agent.model)

    def forget(self, turn: str) -> None:
        self._known.pop(turn, None)
        self._of_step.pop(turn, None)

    async def tools(self, submitted: Submitted) -> Mapping[str, Tool]:
        """The tools that the current step's request offered. After a crash, `prepare_step` must tell them again."""
        if self._agent.prepare_step and submitted.turn not in self._of_step:
            await self.for_step(submitted, self._standing(submitted))
        return (self._of_step.get(submitted.turn) or await self.of(submitted)).tools

    async def for_step(self, submitted: Submitted, turn: Turn) -> StepRequest:
        request = StepRequest(await self.of(submitted, turn), turn.model_messages, turn.model_reply)
        if self._agent.prepare_step:
            request = _changed(request, turn, await call_hook(self._agent.prepare_step, _step(request, turn)))
            self._of_step = {submitted.turn: request.settings}
        return request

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
        servers = agent.servers if chosen.tools is UNSET else servers_among(chosen.tools)
        return Settings(model, instructions, await self._mcp.tools(tools, servers), limit)


def _step(request: StepRequest, turn: Turn) -> Step:
    settings = request.settings
    assert settings.model
    return Step(
        turn=turn,
        number=turn.step,
        messages=[*request.history, request.reply] if request.reply["parts"] else list(request.history),
        model=settings.model,
        instructions=settings.instructions,
        tools=list(settings.tools.values()),
    )


def _changed(request: StepRequest, turn: Turn, chosen: object) -> StepRequest:
    if chosen is None:
        return request
    if not isinstance(chosen, StepSettings):
        raise ModelError("prepare_step must return a StepSettings or None.")
    settings = request.settings
    try:
        if chosen.model is not UNSET:
            check_model(chosen.model)
            settings = replace(settings, model=chosen.model or settings.model)
        if chosen.instructions is not UNSET:
            settings = replace(settings, instructions=chosen.instructions)
        if chosen.tools is not UNSET:
            if servers_among(chosen.tools):
                raise TypeError("an Mcp belongs to the agent or to prepare_call. Its tools are then in step.tools.")
            settings = replace(settings, tools=by_name(chosen.tools))
        messages = None if chosen.messages is UNSET else _checked_messages(chosen.messages)
    except (TypeError, ValueError) as error:
        raise ModelError(f"prepare_step chose invalid settings: {error}") from None
    if messages is None:
        return replace(request, settings=settings)
    # The reply always comes last, or the model would make its calls again. One that is being continued stays as it is.
    replies = [message for message in messages if message["id"] == turn.id and not turn.prefix]
    history = [message for message in messages if message["id"] != turn.id]
    return StepRequest(settings, history, replies[-1] if replies else request.reply)


def _checked_messages(messages: Sequence[Json]) -> list[Json]:
    """A message that could not be sent is an error, since leaving it out would go unnoticed."""
    checked = []
    for position, message in enumerate(messages):
        has_role = isinstance(message, dict) and message.get("role") in ("system", "user", "assistant")
        if not has_role or not isinstance(message.get("parts"), list):
            raise ValueError(f"message {position} must be a UI message, with `role` and `parts`")
        checked.append({"id": f"step-{position}"} | message)
    return checked
