"""The Postgres store. Every call is one statement; the ones that lock are functions in `migrations/postgres_*.sql`."""

import asyncio
from collections.abc import AsyncIterator, Collection, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import accumulate, count
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import anyio
import msgspec

from perdure.core.log import Append, Row
from perdure.storage.bulletin import Bulletin
from perdure.storage.loops import asyncio_loop
from perdure.storage.paging import first_key
from perdure.storage.postgres.connections import FAILURES, Pool, explain, refuse_shared_sessions
from perdure.storage.postgres.guest import GuestLoop
from perdure.storage.postgres.node import EVERYONE, Node
from perdure.storage.postgres.schema import migrate
from perdure.storage.refusals import CLOSED, READ_ONLY
from perdure.storage.store import Claim, Key, News, Store, StoreError, Summary, Write

T = TypeVar("T")

NO_ROWS = [Row(0, False, b"")]

COMMIT = """
SELECT perdure.commit(
    $1, $2, $3::text::bigint[], $4::text::bigint[], $5::text::bigint[], $6::text::boolean[],
    $7::text::integer[], $8::text::integer[], $9, $10::text::jsonb
)
"""
CLAIM = "SELECT * FROM perdure.claim($1, $2, $3, $4, $5::text::bigint[])"
RELEASE = "SELECT perdure.release($1, $2, $3, $4::text::bigint[])"
READ = """
SELECT k.place, l.*
FROM unnest($1::text[], $2::text[], $3::text::bigint[]) WITH ORDINALITY k (agent, name, after, place),
LATERAL (SELECT id, floor FROM perdure.conversations c WHERE (c.agent, c.name) = (k.agent, k.name) OFFSET 0) c,
LATERAL perdure.rows_after(c.id, c.floor, k.after) l
ORDER BY k.place, l.seq
"""
POST = """
WITH posted AS (INSERT INTO perdure.inbox (agent, name, id, body) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING)
SELECT perdure.sign($5), (
    SELECT owner FROM perdure.conversations
    WHERE (agent, name) = ($1, $2) AND EXISTS (SELECT FROM perdure.nodes n WHERE n.id = owner)
)
"""
INBOX = """
SELECT k.agent, k.name, i.body FROM unnest($1::text[], $2::text[]) k (agent, name),
LATERAL (SELECT position, body FROM perdure.inbox i WHERE (i.agent, i.name) = (k.agent, k.name) OFFSET 0) i
ORDER BY i.position
"""
# Whatever needs an owner and has none but, perhaps, this node. $3 spares it the running turns that it knows about.
SURVEY = """
SELECT agent, name, owner = $1, mail FROM (
    SELECT agent, name, owner, false AS mail FROM perdure.conversations
    WHERE status = 'running' AND agent = ANY ($2)
        AND (owner IS DISTINCT FROM $1 OR id NOT IN (SELECT unnest($3::text::bigint[])))
    UNION ALL
    SELECT agent, name, (SELECT owner FROM perdure.conversations c WHERE (c.agent, c.name) = (i.agent, i.name)), true
    FROM (SELECT DISTINCT agent, name FROM perdure.inbox WHERE agent = ANY ($2)) i
) wanted
WHERE owner IS NULL OR owner <> ALL (ARRAY(SELECT id FROM perdure.nodes WHERE id <> $1))
"""
PAGE = """
SELECT agent, name, status, extract(epoch FROM updated_at)::float8 FROM perdure.conversations
WHERE status <> 'empty' AND {start} ORDER BY agent, name LIMIT $3
"""


@asynccontextmanager
async def open_postgres(url: str, lease: float, observer: bool) -> AsyncIterator[Store]:
    store = PostgresStore(url, lease, observer)
    try:
        await store.open()
        yield store
    finally:
        with anyio.CancelScope(shield=True):
            await store.close()


class Owned(NamedTuple):
    id: int
    epoch: int


class HostLoop:
    """What `GuestLoop` is under trio, when the caller is on asyncio already."""

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.shield(work)

    def close(self) -> None:
        pass


class PostgresStore:
    shared = True

    def __init__(self, url: str, lease: float, observer: bool) -> None:
        self._url = url
        self._observer = observer
        self._loop = HostLoop() if asyncio_loop() else GuestLoop()
        self._patience = max(2 * lease, 3.0)
        # Apart, so that a commit never waits for a connection behind viewers' reads.
        self._commits = Pool(url, 2, self._patience)
        self._queries = Pool(url, 4, self._patience)
        self._bulletin = Bulletin(self._survey)
        self._node = Node(url, lease, self._bulletin, self._drop_idle)
        self._calls = count(1)
        self._running: set[asyncio.Task[Any]] = set()
        self._closed = False
        self._owned: dict[Key, Owned] = {}
        """The claims that the caller knows of. Any other that the database has for this node counts as an orphan."""

    @property
    def reachable(self) -> bool:
        return self._node.reachable

    @property
    def outages(self) -> int:
        return self._node.outages

    async def open(self) -> None:
        await self._run(self._open())

    async def _open(self) -> None:
        async with asyncio.timeout(self._patience):
            await refuse_shared_sessions(self._url)
        async with self._queries.connection() as connection:
            await migrate(connection, self._observer)
        if not self._observer:
            async with asyncio.timeout(self._patience):
                await self._node.start()
            # An empty commit opens its connection and compiles its statements, so that the first turn need not.
            await self._commits.fetch(COMMIT, self._id, 0, *["{}"] * 6, b"", "[]")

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
        await asyncio.gather(*self._running, return_exceptions=True)
        await self._node.stop()
        self._drop_idle()

    def _drop_idle(self) -> None:
        self._commits.drop_idle()
        self._queries.drop_idle()

    async def _run(self, work: Coroutine[Any, Any, T]) -> T:
        if self._closed:
            work.close()
            raise StoreError(CLOSED)
        return await self._loop.run(self._perform(work))

    async def _perform(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        assert task is not None
        self._running.add(task)
        try:
            return await work
        except FAILURES as error:
            raise explain(error) from None
        except asyncio.CancelledError:
            raise StoreError(CLOSED) from None
        finally:
            self._running.remove(task)

    @property
    def _id(self) -> int:
        if self._node.id is None:
            raise StoreError(READ_ONLY)
        return self._node.id

    async def read(self, after: Mapping[Key, int]) -> dict[Key, list[Row]]:
        keys = list(after)
        found: dict[Key, list[Row]] = {}
        for place, seq, kept, body in await self._run(self._queries.fetch(READ, *_columns_with(after))):
            found.setdefault(keys[place - 1], []).append(Row(seq, kept, body))
        return found

    async def claim(self, after: Mapping[Key, int]) -> dict[Key, Claim]:
        keys = list(after)
        for key in keys:
            self._owned.pop(key, None)
        records = await self._run(self._queries.fetch(CLAIM, self._id, next(self._calls), *_columns_with(after)))
        claims: dict[Key, Claim] = {}
        for place, part, number, value, body in records:
            key = keys[place - 1]
            if part == 0:
                self._owned[key] = max(Owned(number, value), self._owned.get(key, Owned(0, 0)))
                claims[key] = Claim(value, [], [])
            elif part == 1:
                claims[key].rows.append(Row(number, bool(value), body))
            else:
                claims[key].inbox.append(body)
        return claims

    async def commit(self, writes: Sequence[Write]) -> set[Key]:
        stale = set()
        keys: dict[int, Key] = {}
        rows = []
        changes = []
        for key, epoch, append in writes:
            id, known = self._owned.get(key) or (0, None)
            if epoch != known:
                stale.add(key)
                continue
            keys[id] = key
            for seq, kept, body in append.rows or NO_ROWS:
                rows.append((id, epoch, seq, kept, body))
            if append.status or append.drops or append.consumed or append.floor is not None:
                changes.append(_describe(id, append))
        if not rows:
            return stale
        rows.sort(key=itemgetter(0))
        *numbers, bodies = zip(*rows, strict=True)
        sizes = list(map(len, bodies))
        arrays = map(_array, (*numbers, list(accumulate(sizes[:-1], initial=1)), sizes))
        arguments = (self._id, next(self._calls), *arrays, b"".join(bodies), msgspec.json.encode(changes).decode())
        lost = {keys[id] for id in await self._run(self._commit(arguments, keys.values()))}
        if lost:
            self._forget({key: epoch for key, epoch, _ in writes if key in lost})
        return stale | lost

    async def _commit(self, arguments: Sequence[object], keys: Collection[Key]) -> list[int]:
        stale = await self._commits.fetch(COMMIT, *arguments)
        self._node.announce(keys)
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
        [(orphaned,)] = await self._queries.fetch(RELEASE, self._id, *_columns_with(epochs))
        if orphaned:
            self._node.prompt(EVERYONE)

    async def post(self, key: Key, id: str, body: bytes) -> None:
        await self._run(self._post(key, id, body))

    async def _post(self, key: Key, id: str, body: bytes) -> None:
        [(_, owner)] = await self._queries.fetch(POST, *key, id, body, self._id)
        if owner != self._id:
            self._node.prompt(owner or EVERYONE)
        if owner in (self._id, None):
            self._bulletin.prompt()

    async def inbox(self, keys: Collection[Key]) -> dict[Key, list[bytes]]:
        found: dict[Key, list[bytes]] = {}
        for agent, name, body in await self._run(self._queries.fetch(INBOX, *_columns(set(keys)))):
            found.setdefault((agent, name), []).append(body)
        return found

    async def news(self, agents: Collection[str]) -> News:
        return await self._bulletin.wait(agents)

    async def _survey(self, agents: Collection[str]) -> News:
        known = dict(self._owned)
        ids = _array([owned.id for owned in known.values()])
        news = News()
        for agent, name, ours, mail in await self._run(self._queries.fetch(SURVEY, self._id, [*agents], ids)):
            key = (agent, name)
            owned = self._owned.get(key)
            if owned is None or (not ours and owned == known.get(key)):
                news.orphans.add(key)
            elif mail:
                news.mail.add(key)
        return news

    async def expire(self, age: float) -> int:
        total = 0
        while True:
            [(deleted,)] = await self._run(self._queries.fetch("SELECT perdure.sweep($1, $2)", self._id, age))
            if deleted is None:
                return total
            total += deleted

    async def conversations(self, agent: str | None, *, after: Key | None = None, limit: int = 100) -> list[Summary]:
        first = first_key(agent, after)
        if agent is not None and first[0] != agent:
            return []
        start = "(agent, name) >= ($1, $2)" if agent is None else "agent = $1 AND name >= $2"
        return [Summary(*row) for row in await self._run(self._queries.fetch(PAGE.format(start=start), *first, limit))]


def _columns(keys: Collection[Key]) -> tuple[list[str], list[str]]:
    return [agent for agent, _ in keys], [name for _, name in keys]


def _columns_with(numbers: Mapping[Key, int]) -> tuple[list[str], list[str], str]:
    return *_columns(numbers), _array([*numbers.values()])


def _array(values: Sequence[int]) -> str:
    """An array literal. asyncpg's arrays cost more per element, and a catalogue query per connection."""
    return f"{{{msgspec.json.encode(values)[1:-1].decode()}}}"


def _describe(id: int, append: Append) -> dict[str, object]:
    return {
        "id": id,
        "last": append.rows[-1].seq if append.rows else None,
        "status": append.status,
        "floor": append.floor,
        "drops": append.drops,
        "consumed": append.consumed,
    }
