"""From the bytes of a response to model events.

The bytes go through a `Splitter`, and the data of each event goes to the provider's `Reader`. A response is *whole*
once the provider has given a finish reason. Only then are its tool calls and its `Finish` given. A stream that ends
before that has no `Finish`, which tells the core that the response was cut.
"""

from collections.abc import Iterable
from contextlib import suppress
from time import monotonic
from typing import Protocol

import anyio

from perdure.adapters.models.http.response import Response
from perdure.adapters.models.model import ModelError
from perdure.adapters.models.sse import Splitter
from perdure.adapters.models.stream import Sink
from perdure.core.model import KeepAlive, ModelEvent

TRAILER_SECONDS = 1
"""Usage can follow the finish reason, and only a body that is read to its end leaves a connection fit for reuse."""
KEEP_ALIVE_SECONDS = 0.05
"""Bytes that hold no output are a sign of life, but not worth reporting this soon after another."""


class Reader(Protocol):
    """Turns one response's events into ours."""

    @property
    def whole(self) -> bool:
        """Whether the provider has given a finish reason."""

    def read(self, data: bytes) -> Iterable[ModelEvent]: ...

    def finish(self) -> Iterable[ModelEvent]:
        """The last events of a whole response."""


class Reading:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._split = Splitter().feed
        self._sink: Sink[ModelEvent] | None = None
        self._response: Response
        self._held: list[ModelEvent] = []
        """Events for `next_events` to return."""
        self._fault: Exception | None = None
        """What the reader raised. It comes after the events that were read before it."""
        self._ended = False
        self._had_data = False
        self._heard: float | None = None

    @property
    def is_over(self) -> bool:
        return self._ended and self._fault is None

    def divert(self, sink: Sink[ModelEvent]) -> None:
        self._sink = sink

    async def next_events(self, response: Response) -> list[ModelEvent]:
        """Read until there are events that no sink takes, or the response becomes whole, or it ends."""
        if self._fault:
            raise self._fault
        self._response = response
        self._heard = self._heard or monotonic()
        self._ended = await (self._read_trailer() if self._reader.whole else response.read(self._take))
        if self._ended and not self._fault:
            self._take(b"\n")  # some servers omit the last blank line
        events = self._held
        self._held = []
        return events

    def last_events(self, response: Response) -> Iterable[ModelEvent]:
        if self._reader.whole:
            return self._reader.finish()
        if not self._had_data and "event-stream" not in response.headers.get("content-type", "event-stream"):
            raise ModelError("the provider's answer is not an event stream: check base_url")
        return ()

    async def _read_trailer(self) -> bool:
        """A response that is whole stays whole, whatever then happens to its connection."""
        with anyio.move_on_after(TRAILER_SECONDS), suppress(ModelError):
            return await self._response.read(self._take)
        return True

    def _take(self, chunk: bytes) -> bool:
        """Returns whether the task that waits in `next_events` is needed."""
        reader = self._reader
        events: list[ModelEvent] = []
        try:
            for data in self._split(chunk):
                self._had_data = True
                events += reader.read(data)
        except Exception as fault:
            self._fault = fault
        now = monotonic()
        if events:
            self._response.can_wait = True
        elif self._is_worth_a_keep_alive(now):
            events.append(KeepAlive())
        if events:
            self._heard = now
            if not (self._sink and self._sink(events)):
                self._held += events
                return True
        return reader.whole or self._fault is not None

    def _is_worth_a_keep_alive(self, now: float) -> bool:
        is_alive = not (self._ended or self._reader.whole or self._fault)
        return is_alive and now - (self._heard or now) > KEEP_ALIVE_SECONDS
