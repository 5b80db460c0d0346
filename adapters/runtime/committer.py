"""The group commit: one transaction carries every conversation's pending rows.

Producers only fill lists. Their chunks enter the core just before a commit, so the busier the node, the more deltas
merge into each row and frame.
"""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import anyio

from perdure.adapters.models.pacing import Sweeps, rest_for
from perdure.adapters.runtime.process import Process, persistently
from perdure.core.events import Event, Produced
from perdure.core.log import Append, Row
from perdure.core.model import Reasoning, ToolInput
from perdure.storage import Key, Write

FULL_BYTES = 2**20
"""A producer waits when it is this far ahead of the store."""
ITEM_BYTES = 256
"""What each item counts for, beyond its own size."""
REFUSALS = 3
"""A write that the store refuses is given up only after this many tries, since it may hold a tool's result."""


class Appender(Protocol):
    """A conversation that has something to commit."""

    key: Key
    epoch: int

    def stored(self, last: Row, now: float) -> None: ...

    def fenced(self) -> None: ...

    def abandon(self, error: Exception) -> None: ...


class Feed:
    """What one attempt has produced and the core has not yet seen."""

    __slots__ = ("_attempt", "_committer", "_drained", "_handle", "_items", "_room", "_started")

    def __init__(self, committer: "Committer", attempt: str, handle: Callable[[Event], None]) -> None:
        self._committer = committer
        self._attempt = attempt
        self._handle = handle
        self._items: list[Any] = []
        self._room = FULL_BYTES
        self._started = False
        self._drained: anyio.Event | None = None

    @property
    def is_full(self) -> bool:
        return self._room <= 0

    def add(self, item: Any, size: int) -> bool:
        """Returns whether the producer must now `wait`."""
        items = self._items
        if not items:
            self._committer.notice(self, urgent=not self._started)
        items.append(item)
        self._room -= size + ITEM_BYTES
        return self._room <= 0

    def add_deltas(self, events: list[Any]) -> bool:
        """Add a model's events, if there is room and they only extend what it is saying. Returns whether it did."""
        if self._room <= 0:
            return False
        try:
            text = "".join(events)
        except TypeError:  # not all text
            if not all(isinstance(event, str | Reasoning | ToolInput) for event in events):
                return False
            for event in events:
                self.add(event, 0)
        else:
            if text:
                self.add(text, len(text))
        return True

    async def wait(self) -> None:
        self._drained = anyio.Event()
        self._committer.notice(self, urgent=True)
        await self._drained.wait()

    def drain(self, now: float) -> None:
        items = self._items
        if not items:
            return
        self._items = []
        self._room = FULL_BYTES
        self._started = True
        self._handle(Produced(now, self._attempt, items))
        if self._drained:
            self._drained.set()
            self._drained = None

    def discard(self) -> None:
        self._items.clear()


class Committer:
    def __init__(self, process: Process) -> None:
        self._store = process.store
        self._metrics = process.metrics
        self._now = process.now
        self._appends: dict[Appender, Append] = {}
        self._urgent: list[Feed] = []
        self._gathering: list[Feed] = []
        self._gathering_since = 0.0
        self._due = 0.0
        self._streams = 0
        """How many the last batch had."""
        self._work = anyio.Event()

    def add(self, appender: Appender, append: Append) -> None:
        earlier = self._appends.get(appender)
        if earlier:
            earlier.extend(append)
        else:
            self._appends[appender] = append
            self._work.set()

    def probe(self, appender: Appender) -> None:
        """Find out whether a conversation is still ours. If it is not, it is fenced."""
        self.add(appender, Append([]))

    def discard(self, appender: Appender) -> None:
        self._appends.pop(appender, None)

    def notice(self, feed: Feed, *, urgent: bool) -> None:
        if urgent:
            self._urgent.append(feed)
            self._work.set()
            return
        if not self._gathering:
            self._gathering_since = self._now()
            self._work.set()
        self._gathering.append(feed)

    async def run(self) -> NoReturn:
        listeners = Sweeps.current().listeners
        listeners.append(self._follow_sweep)
        try:
            while True:
                await self._until_due()
                await self._commit_what_is_due()
        finally:
            listeners.remove(self._follow_sweep)

    def _follow_sweep(self, streams: int) -> None:
        """The sweeps set the pace, unless most streams come from elsewhere."""
        if 2 * streams >= self._streams:
            self._due = 0.0
            self._work.set()

    async def _commit_what_is_due(self) -> None:
        oldest = self._drain_feeds()
        if not self._appends:
            return
        writes = {appender: Write(appender.key, appender.epoch, append) for appender, append in self._appends.items()}
        self._appends = {}
        await self._commit(writes)
        if oldest is not None:
            self._metrics.viewer_lag.observe(self._now() - oldest)

    async def _until_due(self) -> None:
        while not (self._appends or self._urgent):
            self._work = anyio.Event()
            if not self._gathering:
                await self._work.wait()
                continue
            rest = self._due - self._now()
            if rest <= 0:
                return
            with anyio.move_on_after(rest):
                await self._work.wait()

    def _drain_feeds(self) -> float | None:
        """Give the core what is due. Returns when the oldest of it was produced, if there was any."""
        now = self._now()
        feeds = self._urgent
        self._urgent = []
        oldest = now
        if self._gathering and now >= self._due:
            self._streams = len(self._gathering)
            self._due = now + rest_for(self._streams)
            oldest = self._gathering_since
            feeds += self._gathering
            self._gathering = []
        for feed in feeds:
            feed.drain(now)
        return oldest if feeds else None

    async def _commit(self, writes: dict[Appender, Write], refusals: int = 0) -> None:
        began = self._now()
        try:
            fenced = await persistently(lambda: self._store.commit(list(writes.values())))
        except Exception as error:
            await self._single_out(writes, error, refusals + 1)
            return
        now = self._now()
        self._metrics.commit_latency.observe(now - began)
        for appender, (key, epoch, append) in writes.items():
            if appender.epoch != epoch:
                continue  # it was fenced while this was in flight
            if fenced and key in fenced:
                appender.fenced()
            elif append.rows:
                appender.stored(append.rows[-1], now)

    async def _single_out(self, writes: dict[Appender, Write], error: Exception, refusals: int) -> None:
        """Find the write that the store refuses. If it refuses an empty one too, the fault is its own, and fatal."""
        pairs = list(writes.items())
        half = len(pairs) // 2
        if half:
            await self._commit(dict(pairs[:half]))
            await self._commit(dict(pairs[half:]))
        elif refusals < REFUSALS:
            await self._commit(writes, refusals)
        else:
            [(appender, write)] = pairs
            await persistently(lambda: self._store.commit([write._replace(append=Append([]))]))
            if appender.epoch == write.epoch:
                appender.abandon(error)
