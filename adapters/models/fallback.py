"""Several models as one: the first whose provider is up answers.

A model that fails before it has produced anything is passed over within the same request. One that fails or stalls in
mid-reply ends the attempt, and the turn's usual recovery then reaches the next model, which goes on from the cut.

Either way the model *rests*, and requests go to the others first. When its rest is over, one request tries it again,
and each further failure doubles the rest. This is kept in memory, so each process finds out for itself.
"""

import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeAlias

from attrs import evolve
from msgspec import Struct

from perdure.adapters.models.model import (
    ContinuationRefused,
    Model,
    ModelError,
    is_model,
    name_of,
    no_finish_reason,
    status_of,
)
from perdure.adapters.telemetry import log
from perdure.core.model import Checkpoint, Finish, KeepAlive, ModelEvent, Strategy
from perdure.core.request import ModelRequest
from perdure.core.text import Json

MAX_DOUBLINGS = 4

_ACCOUNT_STATUSES = (401, 402, 403, 404, 429)
"""The provider is up, but serves no request from this account for this model."""

Announce: TypeAlias = Callable[[str], Awaitable[None]]
"""Is told a model's name before each request to it, and returns once that request is on record."""


async def announced_stream(model: Model, request: ModelRequest, announce: Announce) -> AsyncGenerator[ModelEvent, None]:
    """The model's stream. One request to a `Fallback` may be several to providers."""
    if isinstance(model, Fallback):
        return model.stream(request, announce)
    await announce(name_of(model))
    return model.stream(request)


async def _tell_nobody(name: str) -> None:
    pass


class _Member(Struct, eq=False):
    model: Model
    place: int
    mark: str
    """Tells it from an earlier member of the same name, which may have another window."""
    failures: int = 0
    rests_until: float = 0.0
    on_trial: bool = False
    """Whether a request is finding out if it is back."""


class Fallback:
    """`models` in order of preference. `rest` is how many seconds one is passed over after its first failure."""

    def __init__(self, *models: Model, rest: float = 30.0) -> None:
        if len(models) < 2:
            raise ValueError(f"Fallback takes two or more models, as in Fallback(first, second), not {len(models)}.")
        for model in models:
            if not is_model(model):
                raise TypeError(f"Fallback takes models such as OpenAIChat(name), not {model!r}.")
        if not rest >= 0:
            raise ValueError(f"rest must be 0 or more seconds, not {rest!r}.")
        names = [name_of(model) for model in models]
        self.name = " or ".join(names)
        shared = {model.continuation for model in models}
        self.continuation: Strategy = shared.pop() if len(shared) == 1 else "anchor"
        marks = [f" ({place + 1})" if name in names[:place] else "" for place, name in enumerate(names)]
        self._members = [_Member(model, place, marks[place]) for place, model in enumerate(models)]
        self._rest = rest
        self._answering: dict[int, _Member] = {}
        """Who has each running request, by the request's identity."""

    async def stream(
        self, request: ModelRequest, announce: Announce = _tell_nobody
    ) -> AsyncGenerator[ModelEvent, None]:
        untried = self._members.copy()
        passing: ModelError | None = None
        """An earlier failure that may pass, which makes the turn worth another attempt."""
        while True:
            member = self._next(untried)
            untried.remove(member)
            has_produced = False
            try:
                async with aclosing(self._ask(member, request, announce)) as events:
                    async for event in events:
                        has_produced = has_produced or not isinstance(event, KeepAlive)
                        yield event
                return
            except Exception as error:
                if not _means_down(error):
                    raise
                self._note_failure(member, error.cause if isinstance(error, ModelError) else type(error).__name__)
                if has_produced and self._any_is_up():
                    raise _without_a_wait(error) from None
                if isinstance(error, ModelError) and error.transient:
                    passing = error
                if has_produced or not untried:
                    raise (passing or error) from None

    def stalled(self, request: ModelRequest) -> None:
        """The turn has given up waiting for this request."""
        member = self._answering.get(id(request))
        if member:
            self._note_failure(member, "it stalled")

    async def cancel(self, cursor: Json) -> None:
        for member in self._members:
            if cursor.get("model") == member.place and hasattr(member.model, "cancel"):
                await member.model.cancel(cursor["cursor"])

    def warm(self) -> None:
        for member in self._members:
            if hasattr(member.model, "warm"):
                member.model.warm()

    async def aclose(self) -> None:
        for member in self._members:
            if hasattr(member.model, "aclose"):
                await member.model.aclose()

    def _next(self, untried: list[_Member]) -> _Member:
        """The first that is not resting, or else the one whose rest ends soonest."""
        now = time.monotonic()
        return min(untried, key=lambda member: max(member.rests_until, now))

    async def _ask(
        self, member: _Member, request: ModelRequest, announce: Announce
    ) -> AsyncGenerator[ModelEvent, None]:
        own_request = _request_for(member, request)
        stream = await announced_stream(member.model, own_request, lambda name: announce(name + member.mark))
        if member.failures:  # other requests need not wait with this one to learn whether it is back
            member.on_trial = True
            member.rests_until = time.monotonic() + self._rest_of(member)
        finished = False
        self._answering[id(request)] = member
        try:
            async with aclosing(stream) as events:
                async for event in events:
                    if isinstance(event, Finish):
                        event = evolve(event, model=event.model or name_of(member.model))
                        finished = True
                    elif isinstance(event, Checkpoint):
                        finished = finished or any(isinstance(inner, Finish) for inner in event.events)
                        event = evolve(event, cursor={"model": member.place, "cursor": event.cursor})
                    yield event
        finally:
            self._answering.pop(id(request), None)
        if not finished:
            raise no_finish_reason()
        member.failures = 0
        member.on_trial = False
        member.rests_until = 0.0

    def _note_failure(self, member: _Member, reason: str) -> None:
        now = time.monotonic()
        is_the_same_outage = now < member.rests_until and not member.on_trial  # many requests fail together
        if not is_the_same_outage:
            member.failures += 1
        member.on_trial = False
        member.rests_until = now + self._rest_of(member)
        log(logging.WARNING, "model passed over", model=name_of(member.model), reason=reason)

    def _rest_of(self, member: _Member) -> float:
        return self._rest * 2.0 ** min(member.failures - 1, MAX_DOUBLINGS)

    def _any_is_up(self) -> bool:
        now = time.monotonic()
        return any(member.rests_until <= now for member in self._members)


def _request_for(member: _Member, request: ModelRequest) -> ModelRequest:
    if request.continuation and member.model.continuation == "restart":
        raise ContinuationRefused("the next model does not continue cut text")
    if request.continuation != "reattach":
        return request
    cursor = request.cursor or {}
    if cursor.get("model") != member.place:
        raise ContinuationRefused("the response to reattach to is another model's")
    return evolve(request, cursor=cursor["cursor"])


def _means_down(error: Exception) -> bool:
    """A request that a provider finds fault with is no reason to leave that provider."""
    if not isinstance(error, ModelError):
        return True
    status = status_of(error)
    if isinstance(error, ContinuationRefused) or error.refusal or status in (400, 422):
        return False
    return error.transient or status in _ACCOUNT_STATUSES


def _without_a_wait(error: Exception) -> Exception:
    """The next attempt goes to another provider, to which this one's `Retry-After` means nothing."""
    return ModelError(error.cause, transient=True, detail=error.detail) if isinstance(error, ModelError) else error
