"""A model's or a framework's stream that can hand over its events without waking the task that reads it."""

from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

Sink: TypeAlias = Callable[[list[T]], bool]
"""Takes all of the events, or returns False and takes none."""


class Stream(AsyncGenerator[T, None]):
    """An async generator like any other, until `divert` gives it a sink.

    From then on, while its reader waits, events are offered to the sink, and only those that it refuses are yielded.
    Their order is kept. Code that wraps this stream hides `divert`, and so sees every event.
    """

    def __init__(self, events: AsyncGenerator[T, None], divert: Callable[[Sink[T]], None]) -> None:
        self._events = events
        self.divert = divert

    def __aiter__(self) -> AsyncGenerator[T, None]:
        return self._events

    async def asend(self, value: None) -> T:
        return await self._events.asend(value)

    async def athrow(self, *error: Any) -> T:
        return await self._events.athrow(*error)

    async def aclose(self) -> None:
        await self._events.aclose()
