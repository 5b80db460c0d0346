"""One viewer's way out. Sending never waits, so a viewer that stops reading slows nobody: it is dropped."""

from collections.abc import Callable, Sequence
from typing import Literal, Self, TypeAlias

import anyio

MAX_BACKLOG_BYTES = 4 * 2**20
"""On top of room for three of the viewer's largest sends, since a reconnect brings a list and a replay at once."""

Write: TypeAlias = Callable[[Sequence[bytes]], int]
"""Writes frames without waiting, and returns how many bytes the peer has yet to take."""


class Outlet:
    """With `write`, frames go straight to the socket. Without, a task collects them with `async for`."""

    def __init__(self, write: Write | None = None) -> None:
        self.closed: Literal["done", "restart", "dropped"] | None = None
        self.scope = anyio.CancelScope()
        """Cancelled when the viewer is dropped, to free a task that is stuck in sending."""
        self.while_open = anyio.CancelScope()
        """Cancelled when it is closed in any way."""
        self._write = write or self._enqueue
        self._frames: list[bytes] = []
        self._queued = 0
        self._taken = 0
        """The size of the frames that were collected last, which count as unsent until more are asked for."""
        self._largest = 0
        self._news: anyio.Event | None = None

    def send(self, frames: Sequence[bytes]) -> None:
        backlog = 0 if self.closed else self._write(frames)
        if not backlog:
            return
        self._largest = max(self._largest, sum(map(len, frames)))
        if backlog > MAX_BACKLOG_BYTES + 3 * self._largest:
            self.close("dropped")
            self._frames = []
            self.scope.cancel()

    def close(self, how: Literal["done", "restart", "dropped"]) -> None:
        self.closed = self.closed or how
        self.while_open.cancel()
        if self._news:
            self._news.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[bytes]:
        """The frames since the last call, once there are any. The loop ends when the outlet is closed and drained."""
        self._taken = 0
        while not self._frames and not self.closed:
            self._news = anyio.Event()
            await self._news.wait()
        if not self._frames:
            raise StopAsyncIteration
        frames = self._frames
        self._frames = []
        self._taken = self._queued
        self._queued = 0
        return frames

    def _enqueue(self, frames: Sequence[bytes]) -> int:
        self._frames += frames
        self._queued += sum(map(len, frames))
        if self._news:
            self._news.set()
        return self._queued + self._taken
