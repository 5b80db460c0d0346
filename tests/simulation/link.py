"""One node's `Store`. A call reaches the database in one step, and its answer comes back in another, or does not."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import trio

from perdure.core.log import Row, Span
from perdure.storage import StoreError, StoreUnavailable
from perdure.storage.store import Claim, Found, Key, News, Overview, Write
from tests.simulation.pauses import Injected, Pauses
from tests.simulation.store import Database, Handle, in_order

T = TypeVar("T")

CALLS = ("write", "read", "claim", "post", "mail", "release", "recall")
"""The steps in which a call reaches the database."""
SURVEY_SECONDS = 0.5


class Refusal(StoreError, Injected):
    """As from a trigger in the database."""


class Link(Handle):
    """What the database sees is a `Handle`. What the runtime sees is `store`."""

    def __init__(self, database: Database, name: str, pauses: Pauses, slow: Collection[str]) -> None:
        super().__init__(database, name)
        self.store = LinkedStore(self, database.shared)
        self.cut = False
        """While the node is cut off, every call fails."""
        self.outages = 0
        self.epochs: dict[Key, int] = {}
        """The claims that the node has heard of."""
        self.presumed: set[Key] = set()
        self.changed: dict[Key, None] = {}
        self.refusals = 0
        self.survey_at = 0.0
        self._pauses = pauses
        self.slow = slow
        self._listener: tuple[Collection[str], trio.Event] | None = None

    async def call(self, step: str, act: Callable[[], T], *, refusable: bool = False) -> T:
        slow = step in self.slow
        order = step
        if slow:
            order, *_ = await self._pauses.wait(step, [("drop",), ("reject",)] if refusable else [("drop",)])
        else:
            await trio.lowlevel.checkpoint()
        if order == "drop" or self.cut:
            raise StoreUnavailable("the call was lost")
        if order == "reject":
            self.refusals += 1
            raise Refusal("the write was refused")
        answer = act()
        if slow and await self._pauses.wait("hear", [("lose",)]) == ("lose",):
            raise StoreUnavailable("the answer was lost")
        return answer

    # News

    @property
    def has_news(self) -> bool:
        if self._listener is None or self.cut:
            return False
        if self.changed:
            return True
        news = self.survey(self._listener[0], self.epochs)
        return self._database.now() >= self.survey_at and bool(news.mail or news.orphans)

    def notify(self) -> None:
        if self._listener and not self.cut:
            self._listener[1].set()

    async def listen(self, agents: Collection[str]) -> News:
        while True:
            self._listener = agents, trio.Event()
            try:
                await self._listener[1].wait()
            finally:
                self._listener = None
            news = self.survey(agents, self.epochs)
            news.changed = in_order(self.changed)
            self.changed = {}
            self.survey_at = self._database.now() + SURVEY_SECONDS
            if news.changed or news.mail or news.orphans:
                return news


class LinkedStore:
    def __init__(self, link: Link, shared: bool) -> None:
        self._link = link
        self.shared = shared

    @property
    def reachable(self) -> bool:
        return self._link.leased or not self._link.cut

    @property
    def outages(self) -> int:
        return self._link.outages

    async def read(self, after: Mapping[Key, int]) -> dict[Key, list[Row]]:
        return await self._link.call("read", lambda: self._link.read(after))

    async def read_kept(self, key: Key) -> list[Row]:
        return await self._link.call("recall", lambda: self._link.read_kept(key))

    async def find(self, key: Key, spans: Sequence[Span]) -> Found:
        return await self._link.call("recall", lambda: self._link.find(key, spans))

    async def claim(self, after: Mapping[Key, int]) -> dict[Key, Claim]:
        self._forget(after)
        claims = await self._link.call("claim", lambda: self._link.claim(after))
        self._link.epochs |= {key: claim.epoch for key, claim in claims.items()}
        return claims

    def presume(self, key: Key) -> Claim | None:
        if not self.shared:
            return None
        self._link.presumed.add(key)
        self._link.epochs[key] = 1
        return Claim(1, [], [])

    async def commit(self, writes: Sequence[Write]) -> set[Key]:
        has_rows = any(write.append.rows for write in writes)
        creates = [write.key for write in writes if write.key in self._link.presumed]
        return await self._link.call("write", lambda: self._link.commit(writes, creates), refusable=has_rows)

    async def release(self, epochs: Mapping[Key, int]) -> None:
        self._forget([key for key, epoch in epochs.items() if self._link.epochs.get(key) == epoch])
        await self._link.call("release", lambda: self._link.release(epochs))

    async def post(self, key: Key, id: str, body: bytes) -> None:
        await self._link.call("post", lambda: self._link.post(key, id, body))

    async def inbox(self, keys: Collection[Key]) -> dict[Key, list[bytes]]:
        return await self._link.call("mail", lambda: self._link.inbox(keys))

    async def news(self, agents: Collection[str]) -> News:
        return await self._link.listen(agents)

    async def unserved(self, agents: Collection[str]) -> dict[str, int]:
        return await self._link.call("count", lambda: self._link.unserved(agents))

    async def expire(self, age: float) -> int:
        return await self._link.call("sweep", lambda: self._link.expire(age))

    async def conversations(self, agent: str | None, *, after: Key | None = None, limit: int = 100) -> list[Overview]:
        return await self._link.call("list", lambda: self._link.conversations(agent, after, limit))

    def _forget(self, keys: Collection[Key]) -> None:
        for key in keys:
            self._link.epochs.pop(key, None)
            self._link.presumed.discard(key)
