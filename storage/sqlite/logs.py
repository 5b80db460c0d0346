"""The store contract as blocking calls, for one thread. The process is the only node, so ownership is in memory."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from sqlite3 import OperationalError

from attrs import define

from perdure.core.log import Append, Row
from perdure.storage.paging import first_key
from perdure.storage.refusals import READ_ONLY
from perdure.storage.sqlite.database import Database
from perdure.storage.sqlite.journal import Entry, Journal
from perdure.storage.store import Claim, Key, News, StoreError, Summary, Write

LARGE = 64 << 10
"""A row above this size goes straight to its log, so as to be written once, and is read by itself."""
SWEEP_CONVERSATIONS = 128
SWEEP_ROWS = 4096

BY_KEY = "{given} CROSS JOIN conversations ON agent = column1 AND name = column2"
BODY = f"iif(length(body) < {LARGE}, hex(body), {{table}}.rowid)"


@define
class Owned:
    id: int
    epoch: int
    head: int
    """The highest `seq` stored. A write that does not pass it is a repeat."""
    stored: bool
    """False until a new conversation's first write: a claim costs no disk write."""


class Logs:
    def __init__(self, database: Database, observer: bool) -> None:
        self._database = database
        self._observer = observer
        self._owned: dict[Key, Owned] = {}
        with database.transaction():
            if not observer:
                database.run("UPDATE openings SET count = count + 1")
            [(openings, last_id)] = database.run("SELECT count, (SELECT max(id) FROM conversations) FROM openings")
            self._journal = Journal(database)
        self._epochs = count(openings << 32)
        self._ids = count((last_id or 0) + 1)

    def read(self, after: Mapping[Key, int]) -> dict[Key, list[Row]]:
        if not self._observer:
            return self._read(after)
        with self._database.transaction():
            self._journal = Journal(self._database)
            return self._read(after)

    def _read(self, after: Mapping[Key, int]) -> dict[Key, list[Row]]:
        found: dict[Key, list[Row]] = {}
        keys = list(after)
        # The left join names each conversation, since its rows may all be in the journal.
        for index, id, floor, seq, kept, body in self._database.select_many(
            f"column4, id, floor, seq, kept, {BODY.format(table='log')}",
            f"{BY_KEY} LEFT JOIN log ON conversation = id AND seq > column3 AND (column3 > 0 OR seq >= floor OR kept)",
            [(*key, after[key], index) for index, key in enumerate(keys)],
        ):
            key = keys[index]
            if key not in found:
                start = after[key]
                unfiled = self._journal.unfiled.get(id, ())
                found[key] = [row for row in unfiled if row.seq > start and (start or row.seq >= floor or row.kept)]
            if seq is not None:
                found[key].append(Row(seq, bool(kept), self._body("log", body)))
        return {key: sorted(rows) for key, rows in found.items() if rows}

    def _body(self, table: str, selected: str | int) -> bytes:
        if isinstance(selected, str):
            return bytes.fromhex(selected)
        body: bytes = self._database.run(f"SELECT body FROM {table} WHERE rowid = ?", selected)[0][0]
        return body

    def claim(self, after: Mapping[Key, int]) -> dict[Key, Claim]:
        if self._observer:
            raise StoreError(READ_ONLY)
        self.disown(after)
        stored = {
            (agent, name): (id, head or 0)
            for agent, name, id, head in self._database.select_many(
                "agent, name, id, (SELECT max(seq) FROM log WHERE conversation = id)", BY_KEY, [*after]
            )
        }
        rows = self._read({key: after[key] for key in stored})
        inbox = self.inbox(after)
        claims = {}
        for key in after:
            id, head = stored.get(key) or (next(self._ids), 0)
            if unfiled := self._journal.unfiled.get(id):
                head = unfiled[-1].seq
            owned = self._owned[key] = Owned(id, next(self._epochs), head, key in stored)
            claims[key] = Claim(owned.epoch, rows.get(key, []), inbox.get(key, []))
        return claims

    def commit(self, writes: Sequence[Write]) -> set[Key]:
        if self._journal.full:
            self._journal.trim()
        stale = set()
        entry: Entry = []
        direct: list[tuple[Key, Owned, list[Row], Append]] = []
        advanced: list[tuple[Owned, int]] = []
        for key, epoch, append in writes:
            owned = self._owned.get(key)
            if owned is None or owned.epoch != epoch:
                stale.add(key)
                continue
            rows = append.rows
            if rows and rows[0].seq <= owned.head:
                rows = [row for row in rows if row.seq > owned.head]
                if not rows:
                    continue
            if rows:
                advanced.append((owned, rows[-1].seq))
            plain = not (append.status or append.drops or append.consumed) and append.floor is None
            if plain and rows and owned.stored and all(len(row.body) < LARGE for row in rows):
                entry.append((owned.id, rows))
            else:
                direct.append((key, owned, rows, append))

        size = 0
        if direct:
            with self._database.transaction():
                self._apply(direct)
                size = self._journal.write(entry) if entry else 0
        elif entry:
            size = self._journal.write(entry)

        if entry:
            self._journal.remember(entry, size)
        for owned, head in advanced:
            owned.head = head
        for _, owned, _, _ in direct:
            owned.stored = True
            self._journal.unfiled.pop(owned.id, None)
        if any(append.status == "empty" for *_, append in direct):
            self._scrub()
        return stale

    def _apply(self, writes: list[tuple[Key, Owned, list[Row], Append]]) -> None:
        """Write to the tables themselves, after filing what the journal holds of these conversations."""
        run_many, journal, now = self._database.run_many, self._journal, time.time()
        run_many(
            "INSERT OR IGNORE INTO conversations (id, agent, name) SELECT * FROM {given}",
            [(owned.id, *key) for key, owned, _, _ in writes if not owned.stored],
        )
        journal.mark_filed([owned.id for _, owned, _, _ in writes if owned.id in journal.unfiled])
        journal.file([(owned.id, journal.unfiled.get(owned.id, []) + rows) for _, owned, rows, _ in writes])
        run_many(
            "UPDATE conversations SET status = coalesce(column2, status), floor = coalesce(column3, floor), "
            "updated_at = column4, marked_at = coalesce(marked_at, column4), "
            "marked_floor = iif(marked_at IS NULL, coalesce(column3, floor), marked_floor) "
            "FROM {given} WHERE id = column1",
            [(owned.id, a.status, a.floor, now) for _, owned, _, a in writes if a.status or a.floor is not None],
        )
        run_many(
            "DELETE FROM log WHERE rowid IN (SELECT log.rowid FROM {given} "
            "CROSS JOIN log ON conversation = column1 AND seq >= column2 AND seq < column3)",
            [(owned.id, *drop) for _, owned, _, append in writes for drop in append.drops],
        )
        run_many(
            "DELETE FROM inbox WHERE position IN (SELECT position FROM {given} "
            "CROSS JOIN inbox ON agent = column1 AND name = column2 AND id = column3)",
            [(*key, id) for key, _, _, append in writes for id in append.consumed],
        )

    def _scrub(self) -> None:
        """Leave no copy of a cleared conversation. The clearing is already committed, so a failure is not reported."""
        with suppress(OperationalError):
            self._journal.file_all()
            self._database.scrub()

    def release(self, epochs: Mapping[Key, int]) -> None:
        self.disown([key for key, epoch in epochs.items() if key in self._owned and self._owned[key].epoch == epoch])

    def disown(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._owned.pop(key, None)

    def post(self, key: Key, id: str, body: bytes) -> None:
        self._database.run("INSERT OR IGNORE INTO inbox (agent, name, id, body) VALUES (?, ?, ?, ?)", *key, id, body)

    def inbox(self, keys: Collection[Key]) -> dict[Key, list[bytes]]:
        found: dict[Key, list[bytes]] = {}
        for _, agent, name, body in sorted(
            self._database.select_many(
                f"position, agent, name, {BODY.format(table='inbox')}",
                "{given} CROSS JOIN inbox ON agent = column1 AND name = column2",
                [*set(keys)],
            )
        ):
            found.setdefault((agent, name), []).append(self._body("inbox", body))
        return found

    def survey(self, agents: Collection[str]) -> News:
        posted, running = (
            {(agent, name) for agent, name in self._database.select("agent, name", source) if agent in agents}
            for source in ("inbox", "conversations INDEXED BY running WHERE status = 'running'")
        )
        return News(mail=posted & self._owned.keys(), orphans=(posted | running).difference(self._owned))

    def sweep(self, before: float) -> int | None:
        """Expire one bounded batch and return the count of rows, or None if nothing is left to do."""
        due = self._database.select(
            "id, CASE WHEN in_use THEN marked_floor WHEN status IN ('running', 'waiting') THEN floor ELSE 1 << 62 END, "
            "in_use",
            "(SELECT *, updated_at > ? AS in_use FROM conversations INDEXED BY unswept WHERE marked_at <= ? "
            "ORDER BY marked_at LIMIT ?)",
            before,
            before,
            SWEEP_CONVERSATIONS,
        )
        if not due:
            return None
        if any(id in self._journal.unfiled for id, *_ in due):
            self._journal.file_all()
        with self._database.transaction():
            [(changes,)] = self._database.run("SELECT total_changes()")
            self._database.run_many(
                "DELETE FROM log WHERE rowid IN (SELECT log.rowid FROM {given} "
                f"CROSS JOIN log ON conversation = column1 AND seq < column2 AND NOT kept LIMIT {SWEEP_ROWS})",
                due,
            )
            deleted: int = self._database.run("SELECT total_changes()")[0][0] - changes
            if deleted < SWEEP_ROWS:
                self._database.run_many(
                    "UPDATE conversations SET marked_at = iif(column3, updated_at, NULL), marked_floor = floor "
                    "FROM {given} WHERE id = column1",
                    due,
                )
        return deleted

    def conversations(self, agent: str | None, after: Key | None, limit: int) -> list[Summary]:
        first = first_key(agent, after)
        if agent is not None and first[0] != agent:
            return []
        start = "(agent, name) >= (?, ?)" if agent is None else "agent = ? AND name >= ?"
        page = self._database.select(
            "agent, name, status, updated_at",
            f"(SELECT * FROM conversations INDEXED BY listed WHERE status <> 'empty' AND {start} "
            "ORDER BY agent, name LIMIT ?)",
            *first,
            limit,
        )
        return [Summary(*row) for row in sorted(page)]

    def close(self) -> None:
        # Spares the next start-up from reading the journal.
        with suppress(OperationalError):
            if not self._observer:
                self._journal.file_all()
