"""A model's stream that can hand over its events without waking the task that reads it."""

from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeAlias

from perdure.core.model import ModelEvent

Sink: TypeAlias = Callable[[list[ModelEvent]], bool]
"""Takes all of the events, or returns False and takes none."""


class Stream(AsyncGenerator[ModelEvent, None]):
    """An async generator like any other, until `divert` gives it a sink.

    From then on, while its reader waits, events are offered to the sink, and only those that it refuses are yielded.
    Their order is kept. A model that wraps this stream hides `divert`, and so sees every event.
    """

    def __init__(self, events: AsyncGenerator[ModelEvent, None], divert: Callable[[Sink], None]) -> None:
        self._events = events
        self.divert = divert

    def __aiter__(self) -> AsyncGenerator[ModelEvent, None]:
        return self._events

    async def asend(self, value: None) -> ModelEvent:
        return await self._events.asend(value)

    async def athrow(self, *error: Any) -> ModelEvent:
        return await self._events.athrow(*error)

    async def aclose(self) -> None:
        await self._events.aclose()
