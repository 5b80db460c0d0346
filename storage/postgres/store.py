"""The Postgres store, which any number of nodes share.

A call is one statement, so no transaction ever waits for this process. Those that lock rows are functions in
`migrations/postgres_*.sql`. A write is fenced by its conversation's epoch, and `Lease` decides when a conversation may
move. Only a read that meets payloads takes a second statement, to fetch each of them once.

asyncpg needs asyncio, so every statement runs through `_run`: on the caller's loop, or on a `GuestLoop` under trio.
"""

import asyncio
import math
import secrets
import ssl
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import count
from typing import Any, TypeVar

import anyio

from perdure.core.log import Mark, Row, Span
from perdure.storage import payloads
from perdure.storage.bulletin import Bulletin
from perdure.storage.loops import asyncio_loop
from perdure.storage.postgres import statements as sql
from perdure.storage.postgres.address import Address, parse
from perdure.storage.postgres.connections import FAILURES, Pool, distrust, explain
from perdure.storage.postgres.group import Group, Owned
from perdure.storage.postgres.lease import EVERYONE, Lease
from perdure.storage.postgres.loops import GuestLoop, HostLoop
from perdure.storage.postgres.schema import migrate
from perdure.storage.store import (
    CLOSED,
    DUE_AT_ONCE,
    READ_ONLY,
    Claim,
    Found,
    Key,
    News,
    Overview,
    Recency,
    Store,
    StoreError,
    StoreUnavailable,
    Sums,
    Write,
    first_key,
    overview,
)

T = TypeVar("T")

FIRST_EPOCH = 1


@asynccontextmanager
async def open_postgres(url: str, lease: float, observer: bool) -> AsyncIterator[Store]:
    store = PostgresStore(parse(url), lease, observer)
    try:
        await store.open()
        yield store
    finally:
        with anyio.CancelScope(shield=True):
            await store.close()


class PostgresStore:
    shared = True

    def __init__(self, address: Address, lease: float, observer: bool) -> None:
        self._address = address
        self._observer = observer
        self._loop = HostLoop() if asyncio_loop() else GuestLoop()
        self._patience = max(2 * lease, 3.0)
        # Apart, so that a commit never waits for a connection behind viewers' reads.
        self._commits = Pool(address, 2, self._patience)
        self._queries = Pool(address, 4, self._patience)
        self._bulletin = Bulletin(self._survey)
        self._lease = Lease(address, lease, self._bulletin, self._drop_idle)
        self._calls = count(1)
        # Far above the database's own ids. One that another node has used too only makes the write stale.
        self._new_ids = count(2**61 + secrets.randbits(61))
        self._running: set[asyncio.Task[Any]] = set()
        self._closed = False
        self._failing_since = math.inf
        """When the first of the commits that have failed in a row did."""
        self._owned: dict[Key, Owned] = {}
        """The claims that the caller knows of. Any other that the database has for this node counts as an orphan."""

    @property
    def reachable(self) -> bool:
        has_failed_for_long = time.monotonic() > self._failing_since + self._lease.period
        return self._lease.reachable and not has_failed_for_long

    @property
    def outages(self) -> int:
        return self._lease.outages

    async def open(self) -> None:
        await self._run(self._open())

    async def _open(self) -> None:
        try:
            await self._queries.open_one(check=True)
        except ssl.SSLCertVerificationError as error:
            raise distrust(error) from None
        if self._observer:
            await migrate(self._queries, observer=True)
            return
        for outcome in await asyncio.gather(self._join(), self._commits.open_one(), return_exceptions=True):
            if outcome is not None:
                raise outcome
        # An empty commit compiles its statements, so that the first turn need not.
        await self._commits.fetch(sql.COMMIT, self._node, 0, *["{}"] * 6, b"", "[]")

    async def _join(self) -> None:
        await migrate(self._queries, observer=False)
        async with asyncio.timeout(self._patience):
            await self._lease.start()

    async def close(self) -> None:
        self._closed = True
        try:
            await self._loop.run(self._close())
        finally:
            self._loop.close()

    async def _close(self) -> None:
        await asyncio.sleep(0)  # lets every call already made begin
        for task in self._running:
            task.cancel()
        while self._running:  # not until the tasks end, since a commit runs in its caller's
            await asyncio.sleep(0.001)
        await self._lease.stop()
        self._drop_idle()

    def _drop_idle(self) -> None:
        self._commits.drop_idle()
        self._queries.drop_idle()

    async def _run(self, work: Coroutine[Any, Any, T], *, at_once: bool = False) -> T:
        if self._closed:
            work.close()
            raise StoreError(CLOSED)
        run = self._loop.run_at_once if at_once else self._loop.run
        return await run(self._perform(work))

    async def _perform(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        assert task is not None
        self._running.add(task)
        try:
            return await work
        except FAILURES as error:
            raise explain(error) from None
        except asyncio.CancelledError:
            only_by_closing = self._closed and task.uncancel() == 0
            if only_by_closing:
                raise StoreError(CLOSED) from None
            raise
        finally:
            self._running.remove(task)

    @property
    def _node(self) -> int:
        if self._lease.node is None:
            raise StoreError(READ_ONLY)
        return self._lease.node

    async def read(self, after: Mapping[Key, int]) -> dict[Key, list[Row]]:
        keys = list(after)
        arguments = _columns_with(after)
        results = await self._fetch_whole(keys, lambda: self._queries.fetch(sql.READ, *arguments))
        found: dict[Key, list[Row]] = {}
        for place, _, seq, kept, body, _ in results:
            found.setdefault(keys[place - 1], []).append(Row(seq, kept, body))
        return found

    async def read_kept(self, key: Key) -> list[Row]:
        results = await self._fetch_whole([key], lambda: self._queries.fetch(sql.READ_KEPT, *key))
        return [Row(seq, kept, body) for _, _, seq, kept, body, _ in results]

    async def find(self, key: Key, spans: Sequence[Span]) -> Found:
        firsts = [span.first.encode().hex() for span in spans]
        lasts = [span.last.encode().hex() for span in spans]
        results = await self._fetch_whole([key], lambda: self._queries.fetch(sql.FIND, *key, firsts, lasts))
        marks = [Mark(name.decode(), seq, note) for _, part, seq, name, note, _ in results if part == sql.MARK]
        rows = [Row(seq, True, body) for _, part, seq, _, body, _ in results if part == sql.ROW]
        return Found(sorted(marks), sorted(rows))

    async def claim(self, after: Mapping[Key, int]) -> dict[Key, Claim]:
        keys = list(after)
        for key in keys:
            self._owned.pop(key, None)
        node = self._node
        arguments = _columns_with(after)
        results = await self._fetch_whole(
            keys, lambda: self._queries.fetch(sql.CLAIM, node, next(self._calls), *arguments)
        )
        claims: dict[Key, Claim] = {}
        won: dict[Key, Owned] = {}
        for place, part, number, value, body, cuts in results:
            key = keys[place - 1]
            if part == sql.OWNED:
                won[key] = Owned(id=number, epoch=value)
                claims[key] = Claim(epoch=value, rows=[], inbox=[])
            elif part == sql.ROW:
                claims[key].rows.append(Row(number, bool(value), body))
                if cuts:
                    won[key].stored({number: cuts})
            elif part == sql.INPUT:
                claims[key].inbox.append(body)
        for key, owned in won.items():
            # An overlapping claim may have been made later and answered sooner.
            if key not in self._owned or self._owned[key].epoch < owned.epoch:
                self._owned[key] = owned
        return claims

    def presume(self, key: Key) -> Claim:
        self._owned[key] = Owned(next(self._new_ids), FIRST_EPOCH, creates=key)
        return Claim(FIRST_EPOCH, rows=[], inbox=[])

    async def _fetch_whole(self, keys: Sequence[Key], fetch: Callable[[], Coroutine[Any, Any, list[Any]]]) -> list[Any]:
        """Fetch results of the shape that `statements` describes, and put the payloads back into their bodies.

        A payload never changes, so the second statement needs no common snapshot. It can only have been erased
        meanwhile, with its row, and then the rows are fetched again.
        """
        incomplete = None
        while True:
            results = await self._run(fetch())
            cut_rows = [(place, seq, cuts) for place, _, seq, _, _, cuts in results if cuts]
            if not cut_rows:
                return results
            wanted = {digest: keys[place - 1] for place, _, cuts in cut_rows for digest in payloads.digests([cuts])}
            hexes = [digest.hex() for digest in wanted]
            found = dict(await self._run(self._queries.fetch(sql.PAYLOADS, *_columns(wanted.values()), hexes)))
            missing = wanted.keys() - found.keys()
            if not missing:
                return [
                    (*start, payloads.restore(body, cuts, found) if cuts else body, cuts)
                    for *start, body, cuts in results
                ]
            if cut_rows == incomplete:  # the same rows twice, so no deletion explains it
                raise StoreError(payloads.describe_loss(wanted[missing.pop()]))
            incomplete = cut_rows

    async def commit(self, writes: Sequence[Write]) -> set[Key]:
        stale = set()
        keys: dict[int, Key] = {}
        group = Group()
        for key, epoch, append in writes:
            owned = self._owned.get(key)
            if owned is None or owned.epoch != epoch:
                stale.add(key)
            else:
                keys[owned.id] = key
                group.add(owned, append)
        if not keys:
            self._failing_since = math.inf
            return stale
        arguments = [self._node, next(self._calls), *group.arguments()]
        try:
            lost = {keys[id] for id in await self._run(self._commit(arguments, keys.values()), at_once=True)}
        except StoreUnavailable:
            self._failing_since = min(self._failing_since, time.monotonic())
            raise
        self._failing_since = math.inf
        if lost:
            self._forget({key: epoch for key, epoch, _ in writes if key in lost})
        for owned in group.created:
            owned.creates = None
        for owned, cuts in group.cuts:
            owned.stored(cuts)
        return stale | lost

    async def _commit(self, arguments: Sequence[object], keys: Collection[Key]) -> list[int]:
        stale = await self._commits.fetch(sql.COMMIT, *arguments)
        self._lease.announce(keys)
        return [id for (id,) in stale]

    def _forget(self, epochs: Mapping[Key, int]) -> None:
        for key, epoch in epochs.items():
            if key in self._owned and self._owned[key].epoch == epoch:
                del self._owned[key]

    async def release(self, epochs: Mapping[Key, int]) -> None:
        self._forget(epochs)
        if epochs:
            await self._run(self._release(dict(epochs)))

    async def _release(self, epochs: Mapping[Key, int]) -> None:
        [(orphaned,)] = await self._queries.fetch(sql.RELEASE, self._node, *_columns_with(epochs))
        if orphaned:
            self._lease.prompt(EVERYONE)

    async def post(self, key: Key, id: str, body: bytes) -> None:
        await self._run(self._post(key, id, body))

    async def _post(self, key: Key, id: str, body: bytes) -> None:
        [(_, owner)] = await self._queries.fetch(sql.POST, *key, id, body, self._node)
        if owner != self._node:
            self._lease.prompt(owner or EVERYONE)
        if owner in (self._node, None):
            self._bulletin.prompt()

    async def inbox(self, keys: Collection[Key]) -> dict[Key, list[bytes]]:
        found: dict[Key, list[bytes]] = {}
        for agent, name, body in await self._run(self._queries.fetch(sql.INBOX, *_columns(set(keys)))):
            found.setdefault((agent, name), []).append(body)
        return found

    async def news(self, agents: Collection[str]) -> News:
        return await self._bulletin.wait(agents)

    async def _survey(self, agents: Collection[str]) -> News:
        known = dict(self._owned)
        ids = sql.array([owned.id for owned in known.values()])
        results = await self._run(self._queries.fetch(sql.SURVEY, self._node, [*agents], ids, time.time(), DUE_AT_ONCE))
        news = News()
        for agent, name, ours, why in results:
            key = (agent, name)
            owned = self._owned.get(key)
            taken_away = not ours and owned is known.get(key)  # and not claimed again since the survey began
            if owned is None or taken_away:
                news.orphans.add(key)
            elif why == "mail":
                news.mail.add(key)
        news.only_due = news.orphans - {(agent, name) for agent, name, _, why in results if why != "due"}
        return news

    async def unserved(self, agents: Collection[str]) -> dict[str, int]:
        return dict(await self._run(self._queries.fetch(sql.UNSERVED, [*agents], time.time())))

    async def expire(self, age: float) -> int:
        total = 0
        while True:
            [(deleted,)] = await self._run(self._queries.fetch(sql.SWEEP, self._node, age))
            if deleted is None:
                return total
            total += deleted

    async def conversations(self, agent: str | None, *, after: Key | None = None, limit: int = 100) -> list[Overview]:
        first = first_key(agent, after)
        if agent is not None and first[0] != agent:
            return []
        start = "(agent, name) >= ($1, $2)" if agent is None else "agent = $1 AND name >= $2"
        return await self._page(sql.PAGE.format(start=start), *first, limit)

    async def recent(self, agent: str, owner: str | None, after: Recency | None, limit: int) -> list[Overview]:
        start = after or Recency(math.inf, "")
        return await self._page(sql.RECENT.format(whose=sql.whose(owner)), owner, agent, *start, limit)

    async def belonging_to(self, owner: str, after: Key, limit: int) -> list[Overview]:
        return await self._page(sql.BELONGING_TO, owner, *after, limit)

    async def _page(self, statement: str, *arguments: object) -> list[Overview]:
        return [overview(*columns) for columns in await self._run(self._queries.fetch(statement, *arguments))]

    async def usage(self, agent: str, owner: str | None, since: float, until: float) -> dict[str, Sums]:
        statement = sql.USAGE.format(whose=sql.whose(owner))
        found = await self._run(self._queries.fetch(statement, owner, agent, since, until))
        return {model: Sums(*sums) for model, *sums in found}

    async def erase_usage(self, owner: str) -> None:
        node = self._node
        await self._run(self._queries.fetch(sql.ERASE_USAGE, owner, node))


def _columns(keys: Collection[Key]) -> tuple[list[str], list[str]]:
    return [agent for agent, _ in keys], [name for _, name in keys]


def _columns_with(numbers: Mapping[Key, int]) -> tuple[list[str], list[str], str]:
    return *_columns(numbers), sql.array([*numbers.values()])
