"""The group commit: one transaction carries every conversation's pending rows.

Producers only fill lists. Their chunks enter the core just before a commit, so the busier the node, the more deltas
merge into each row and frame.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import anyio

from perdure.adapters.telemetry import Metrics, log
from perdure.core.events import Committed, Produced
from perdure.core.log import Append
from perdure.storage import Store, StoreUnavailable, Write

if TYPE_CHECKING:
    from perdure.adapters.runtime.room import Room

T = TypeVar("T")

REST_PER_STREAM = 250e-6
MIN_REST, MAX_REST = 0.004, 0.05
"""Seconds from one commit of chunks to the next, by the number of streams. On an idle node no chunk waits."""
FULL_ITEMS = 4096
FULL_BYTES = 2**20
"""A producer waits when it is this far ahead of the store."""


async def persistently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a store call until the store is back. Each is safe to repeat."""
    delay = 0.0
    while True:
        try:
            return await call()
        except StoreUnavailable as error:
            if not delay:
                log(logging.WARNING, "store unavailable", reason=str(error))
            delay = min(0.5, 2 * delay or 0.025)
            await anyio.sleep(delay)


class Feed:
    """What one attempt has produced and the core has not yet seen."""

    __slots__ = ("_committer", "_drained", "_started", "attempt", "items", "room", "size")

    def __init__(self, committer: "Committer", room: "Room", attempt: str) -> None:
        self._committer = committer
        self.room = room
        self.attempt = attempt
        self.items: list[Any] = []
        self.size = 0
        self._started = False
        self._drained: anyio.Event | None = None

    def add(self, item: Any, size: int) -> bool:
        """Returns whether the producer must now `wait`."""
        items = self.items
        if not items:
            self._committer.notice(self, urgent=not self._started)
        items.append(item)
        self.size += size
        return len(items) >= FULL_ITEMS or self.size >= FULL_BYTES

    async def wait(self) -> None:
        self._drained = anyio.Event()
        self._committer.notice(self, urgent=True)
        await self._drained.wait()

    def drain(self, now: float) -> None:
        if items := self.items:
            self.items, self.size, self._started = [], 0, True
            self.room.handle(Produced(now, self.attempt, items))
            if self._drained:
                self._drained.set()
                self._drained = None


class Committer:
    def __init__(self, store: Store, metrics: Metrics, now: Callable[[], float]) -> None:
        self._store = store
        self._metrics = metrics
        self._now = now
        self._appends: dict[Room, Append] = {}
        self._urgent: list[Feed] = []
        self._gathering: list[Feed] = []
        self._oldest = 0.0
        self._due = 0.0
        self._work = anyio.Event()

    def add(self, room: "Room", append: Append) -> None:
        if earlier := self._appends.get(room):
            earlier.extend(append)
        else:
            self._appends[room] = append
            self._work.set()

    def probe(self, room: "Room") -> None:
        """Find out whether a room is still the owner. If it is not, it is fenced."""
        self.add(room, Append([]))

    def discard(self, room: "Room") -> None:
        self._appends.pop(room, None)

    def notice(self, feed: Feed, *, urgent: bool) -> None:
        if urgent:
            self._urgent.append(feed)
            self._work.set()
            return
        if not self._gathering:
            self._oldest = self._now()
            self._work.set()
        self._gathering.append(feed)

    async def run(self) -> NoReturn:
        while True:
            await self._until_due()
            now = self._now()
            feeds, self._urgent, oldest = self._urgent, [], now
            if self._gathering and now >= self._due:
                self._due = now + min(MAX_REST, max(MIN_REST, REST_PER_STREAM * len(self._gathering)))
                feeds, self._gathering, oldest = feeds + self._gathering, [], self._oldest
            for feed in feeds:
                feed.drain(now)
            if self._appends:
                appends, self._appends = self._appends, {}
                await self._commit(list(appends), [Write(room.key, room.epoch, a) for room, a in appends.items()])
                if feeds:
                    self._metrics.viewer_lag.observe(self._now() - oldest)

    async def _until_due(self) -> None:
        while not (self._appends or self._urgent):
            self._work = anyio.Event()
            if not self._gathering:
                await self._work.wait()
            elif (rest := self._due - self._now()) > 0:
                with anyio.move_on_after(rest):
                    await self._work.wait()
            else:
                return

    async def _commit(self, rooms: list["Room"], writes: list[Write]) -> None:
        began = self._now()
        try:
            fenced = await persistently(lambda: self._store.commit(writes))
        except Exception as error:
            await self._single_out(rooms, writes, error)
            return
        now = self._now()
        self._metrics.commit_latency.observe(now - began)
        for room, (key, epoch, append) in zip(rooms, writes, strict=True):
            if room.epoch != epoch:
                continue  # it was fenced while this was in flight
            if fenced and key in fenced:
                room.fenced()
            elif append.rows:
                room.last = last = append.rows[-1]
                room.handle(Committed(now, last.seq))

    async def _single_out(self, rooms: list["Room"], writes: list[Write], error: Exception) -> None:
        """Find the write that the store refuses. If it refuses an empty one too, the fault is its own, and fatal."""
        if half := len(rooms) // 2:
            await self._commit(rooms[:half], writes[:half])
            await self._commit(rooms[half:], writes[half:])
            return
        await persistently(lambda: self._store.commit([writes[0]._replace(append=Append([]))]))
        if rooms[0].epoch == writes[0].epoch:
            rooms[0].abandon(error)
