"""Owning and writing conversations. The process is the store's only node, so ownership is kept in memory.

A group commit is one transaction. The writes in it that only add small rows become one entry of the `Journal`, and
every other is `Direct`. What is in memory changes only once the transaction has committed, so a failed commit can be
repeated.

A user's deletion must leave no copy. So the journal is emptied before it, and the files are scrubbed after it.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from sqlite3 import OperationalError

from msgspec import Struct

from perdure.storage import payloads
from perdure.storage.sqlite import expiry
from perdure.storage.sqlite.database import Database
from perdure.storage.sqlite.direct import Direct, apply
from perdure.storage.sqlite.journal import Entry, Journal
from perdure.storage.sqlite.reader import BY_KEY, Reader
from perdure.storage.store import DUE_AT_ONCE, Claim, Key, News, Write

POST = "INSERT OR IGNORE INTO inbox (agent, name, id, body) SELECT * FROM {given}"


class Owned(Struct):
    id: int
    epoch: int
    head: int
    """The highest `seq` stored. A write that does not pass it is a repeat."""
    stored: bool
    """False until a new conversation's first write: a claim costs no disk write."""


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._owned: dict[Key, Owned] = {}
        with database.transaction():
            database.run("UPDATE openings SET count = count + 1")
            [(openings, last_id)] = database.run("SELECT count, (SELECT max(id) FROM conversations) FROM openings")
            self._journal = Journal(database)
        self.reader = Reader(database, self._journal)
        self._epochs = count(openings << 32)
        self._ids = count((last_id or 0) + 1)
        self._wal_holds_erased = True  # the last process may have died between a deletion and its scrub

    def claim(self, after: Mapping[Key, int]) -> dict[Key, Claim]:
        self.disown(after)
        selected = self._database.select_many(
            "agent, name, id, (SELECT coalesce(max(seq), 0) FROM log WHERE conversation = id)", BY_KEY, list(after)
        )
        stored = {(agent, name): (id, head) for agent, name, id, head in selected}
        rows = self.reader.read({key: after[key] for key in stored})
        inbox = self.reader.inbox(after)
        claims = {}
        for key in after:
            id, head = stored.get(key) or (next(self._ids), 0)
            if id in self._journal.unfiled:
                head = self._journal.unfiled[id][-1].seq
            epoch = next(self._epochs)
            self._owned[key] = Owned(id, epoch, head, stored=key in stored)
            claims[key] = Claim(epoch, rows.get(key, []), inbox.get(key, []))
        return claims

    def release(self, epochs: Mapping[Key, int]) -> None:
        self.disown([key for key, epoch in epochs.items() if key in self._owned and self._owned[key].epoch == epoch])

    def disown(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._owned.pop(key, None)

    def commit(self, writes: Sequence[Write]) -> set[Key]:
        if self._journal.full:
            self._journal.trim()
        stale = set()
        entry: Entry = []
        direct: list[Direct] = []
        new_heads: list[tuple[Owned, int]] = []
        for key, epoch, append in writes:
            owned = self._owned.get(key)
            if owned is None or owned.epoch != epoch:
                stale.add(key)
                continue
            rows = append.rows
            if rows and rows[0].seq <= owned.head:
                rows = [row for row in rows if row.seq > owned.head]
                if not rows:
                    continue  # a repeat
            if rows:
                new_heads.append((owned, rows[-1].seq))
            fits_journal = rows and owned.stored and append.only_adds_rows and not payloads.any_large(rows)
            if fits_journal:
                entry.append((owned.id, rows))
            else:
                direct.append(Direct(key, owned.id, not owned.stored, append, rows))

        erases = any(write.append.erased_below for write in direct)
        if erases:
            self._journal.file_all()  # its entries hold copies of rows, even of filed ones
        self._store(direct, entry)
        for owned, head in new_heads:
            owned.head = head
        if erases:
            self._scrub()
        return stale

    def _store(self, direct: list[Direct], entry: Entry) -> None:
        size = 0
        if direct:
            with self._database.transaction():
                apply(self._database, self._journal, direct)
                if entry:
                    size = self._journal.write(entry)
        elif entry:
            size = self._journal.write(entry)  # one statement is its own transaction
        if entry:
            self._journal.remember(entry, size)
        for write in direct:
            self._owned[write.key].stored = True
            self._journal.forget(write.id)

    def _scrub(self) -> None:
        """The deletion has committed, so a failure here is not reported."""
        self._database.rebuild_if_small()
        self._wal_holds_erased = not self._database.empty_wal()

    def erase_usage(self, owner: str) -> None:
        self._database.run("DELETE FROM usage WHERE belongs_to = ?", owner)
        self._scrub()

    def post(self, key: Key, id: str, body: bytes) -> None:
        self._database.insert_large(POST, [(*key, id, body)])

    def survey(self, agents: Collection[str]) -> News:
        if self._wal_holds_erased:  # an observer was in the way
            self._wal_holds_erased = not self._database.empty_wal()
        with_mail = self.reader.with_mail()
        urgent = {key for key in with_mail | self.reader.running() if key[0] in agents and key not in self._owned}
        due = self.reader.longest_due(time.time(), agents, DUE_AT_ONCE + len(self._owned))
        only_due = set([key for key in due if key not in self._owned and key not in urgent][:DUE_AT_ONCE])
        return News(
            mail={key for key in with_mail if key[0] in agents and key in self._owned},
            orphans=urgent | only_due,
            only_due=only_due,
        )

    def unserved(self, agents: Collection[str]) -> dict[str, int]:
        wanted = self.reader.with_mail() | self.reader.running() | self.reader.due(time.time())
        return dict(Counter(agent for agent, _ in wanted.difference(self._owned) if agent not in agents))

    def sweep(self, before: float) -> int | None:
        return expiry.sweep(self._database, self._journal, before)

    def close(self) -> None:
        """Spares the next start-up from reading the journal."""
        with suppress(OperationalError):
            self._journal.file_all()
