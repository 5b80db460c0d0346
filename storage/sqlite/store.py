"""The SQLite store: a `Writer` and a `Reader`, called on the store's own thread.

Arguments are copied first, because the caller's may change while the thread reads them.
"""

import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import TypeVar

import anyio

from perdure.core.log import Row, Span
from perdure.storage.bulletin import Bulletin
from perdure.storage.sqlite import lists
from perdure.storage.sqlite.address import file_of
from perdure.storage.sqlite.database import Database, explain
from perdure.storage.sqlite.reader import Reader
from perdure.storage.sqlite.thread import Kind, NoThread, StoreThread
from perdure.storage.sqlite.writer import Writer
from perdure.storage.store import (
    CLOSED,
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
)

T = TypeVar("T")


@asynccontextmanager
async def open_sqlite(url: str, observer: bool) -> AsyncIterator[Store]:
    store = SqliteStore(file_of(url))
    try:
        await store.open(observer)
        yield store
    finally:
        with anyio.CancelScope(shield=True):
            await store.close()


class SqliteStore:
    shared = False
    outages = 0
    _database: Database
    _reader: Reader

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._thread = StoreThread() if path else NoThread()
        self._writer_if_any: Writer | None = None
        self._closing = ExitStack()
        self._closed = False
        self.reachable = True
        self._bulletin = Bulletin(lambda agents: self._run(lambda: self._writer.survey(agents)))

    async def open(self, observer: bool) -> None:
        def job() -> None:
            database = Database(self._path, observer)
            self._database = database
            self._closing.callback(database.close)
            if observer:
                self._reader = Reader(database, journal=None)
                return
            self._writer_if_any = Writer(database)
            self._reader = self._writer.reader
            if self._path:
                self._closing.callback(self._writer.close)

        await self._run(job)

    @property
    def _writer(self) -> Writer:
        if self._writer_if_any is None:
            raise StoreError(READ_ONLY)
        return self._writer_if_any

    async def close(self) -> None:
        self._closed = True
        try:
            await self._thread.run(self._closing.close)
        finally:
            self._thread.stop()

    async def _run(self, job: Callable[[], T], kind: Kind | None = None) -> T:
        if self._closed:
            raise StoreError(CLOSED)
        try:
            return await self._thread.run(job, kind)
        except (sqlite3.Error, OSError) as error:
            raise explain(error, self._path) from error

    async def read(self, after: Mapping[Key, int]) -> dict[Key, list[Row]]:
        after = dict(after)
        return await self._run(lambda: self._reader.read(after), "read")

    async def read_kept(self, key: Key) -> list[Row]:
        return await self._run(lambda: self._reader.read_kept(key))

    async def find(self, key: Key, spans: Sequence[Span]) -> Found:
        spans = list(spans)
        return await self._run(lambda: self._reader.find(key, spans))

    async def claim(self, after: Mapping[Key, int]) -> dict[Key, Claim]:
        after = dict(after)
        try:
            return await self._run(lambda: self._writer.claim(after), "claim")
        except anyio.get_cancelled_exc_class():
            # Nobody learnt the epochs, so these must go on being reported as orphans.
            if not self._closed:
                await self._run(lambda: self._writer.disown(after))
            raise

    def presume(self, key: Key) -> None:
        return None

    async def commit(self, writes: Sequence[Write]) -> set[Key]:
        writes = list(writes)
        try:
            stale = await self._run(lambda: self._writer.commit(writes), "commit")
        except StoreUnavailable:
            self.reachable = False
            raise
        self.reachable = True
        return stale

    async def release(self, epochs: Mapping[Key, int]) -> None:
        epochs = dict(epochs)
        await self._run(lambda: self._writer.release(epochs))

    async def post(self, key: Key, id: str, body: bytes) -> None:
        await self._run(lambda: self._writer.post(key, id, body))
        self._bulletin.prompt()

    async def inbox(self, keys: Collection[Key]) -> dict[Key, list[bytes]]:
        keys = list(keys)
        return await self._run(lambda: self._reader.inbox(keys))

    async def news(self, agents: Collection[str]) -> News:
        return await self._bulletin.wait(agents)

    async def unserved(self, agents: Collection[str]) -> dict[str, int]:
        agents = set(agents)
        return await self._run(lambda: self._writer.unserved(agents))

    async def expire(self, age: float) -> int:
        before = time.time() - age
        total = 0
        while True:
            deleted = await self._run(lambda: self._writer.sweep(before))
            if deleted is None:
                return total
            total += deleted

    async def conversations(self, agent: str | None, *, after: Key | None = None, limit: int = 100) -> list[Overview]:
        return await self._run(lambda: lists.by_key(self._database, agent, after, limit))

    async def recent(self, agent: str, owner: str | None, after: Recency | None, limit: int) -> list[Overview]:
        return await self._run(lambda: lists.recent(self._database, agent, owner, after, limit))

    async def belonging_to(self, owner: str, after: Key, limit: int) -> list[Overview]:
        return await self._run(lambda: lists.belonging_to(self._database, owner, after, limit))

    async def usage(self, agent: str, owner: str | None, since: float, until: float) -> dict[str, Sums]:
        totals: dict[str, Sums] = {}
        while since < until:
            since = await self._run(partial(lists.add_usage, self._database, totals, agent, owner, since, until))
        return totals

    async def erase_usage(self, owner: str) -> None:
        await self._run(lambda: self._writer.erase_usage(owner))
