"""The store contract as blocking calls, for one thread. The process is the only node, so ownership is in memory.

A write that only adds small rows goes to the `Journal`. Any other is *direct*: it goes to the tables, and takes along
what the journal holds of its conversation. So a conversation's rows are those in `log`, followed by its unfiled ones.
"""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from sqlite3 import OperationalError
from typing import Any, NamedTuple

from attrs import define

from perdure.core.log import Append, Mark, Row, Span
from perdure.storage import payloads
from perdure.storage.sqlite.database import Database
from perdure.storage.sqlite.journal import Entry, Journal
from perdure.storage.store import READ_ONLY, Claim, Found, Key, News, StoreError, Summary, Write, first_key

READ_ALONE = 64 << 10
"""A body of this size is not selected with the others, as hexadecimal text, but afterwards by its rowid."""
SWEEP_CONVERSATIONS = 128
SWEEP_ROWS = 4096

BY_KEY = "{given} CROSS JOIN conversations ON agent = column1 AND name = column2"
BODY = f"iif(length(body) < {READ_ALONE}, hex(body), {{table}}.rowid)"
ROW = f"seq, kept, {BODY.format(table='log')}, hex(cuts)"
"""The columns that `_rows` takes."""


@define
class Owned:
    id: int
    epoch: int
    head: int
    """The highest `seq` stored. A write that does not pass it is a repeat."""
    stored: bool
    """False until a new conversation's first write: a claim costs no disk write."""


class Direct(NamedTuple):
    key: Key
    owned: Owned
    append: Append
    rows: list[Row]
    """Those of the append's rows that are not stored yet."""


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
        self._needs_scrub = not observer  # the last process may have died between a deletion and its scrub

    @contextmanager
    def _snapshot(self) -> Iterator[None]:
        """Only an observer needs this: nothing is written while the writer's own thread reads."""
        if not self._observer:
            yield
            return
        with self._database.transaction():
            self._journal = Journal(self._database)
            yield

    def read(self, after: Mapping[Key, int]) -> dict[Key, list[Row]]:
        keys = list(after)
        with self._snapshot():
            # The left join names each conversation, since its rows may all be in the journal.
            selected = self._database.select_many(
                f"column4, id, floor, {ROW}",
                f"{BY_KEY} LEFT JOIN log ON conversation = id AND seq > iif(column3, column3, base - 1) "
                "AND (column3 OR seq >= floor OR kept)",
                [(*key, after[key], index) for index, key in enumerate(keys)],
            )
            filed: dict[tuple[int, int, int], list[Any]] = {}
            for record in selected:
                records = filed.setdefault((record[0], record[1], record[2]), [])
                if record[3] is not None:
                    records.append(record[3:])
            found = {}
            for (index, id, floor), records in filed.items():
                key = keys[index]
                start = after[key]
                unfiled = self._journal.unfiled.get(id, ())
                rows = self._rows(key, id, records)
                rows += [row for row in unfiled if row.seq > start and (start or row.seq >= floor or row.kept)]
                if rows:
                    found[key] = rows
            return found

    def read_kept(self, key: Key) -> list[Row]:
        with self._snapshot():
            id = self._id(key)
            rows = self._rows(key, id, self._database.select(ROW, "log WHERE conversation = ? AND kept", id))
            return rows + [row for row in self._journal.unfiled.get(id, ()) if row.kept]

    def find(self, key: Key, spans: Sequence[Span]) -> Found:
        with self._snapshot():
            id = self._id(key)
            selected = self._database.select_many(
                "hex(name), seq, hex(note)",
                "{given} CROSS JOIN marks ON conversation = column1 AND name BETWEEN column2 AND column3",
                [(id, span.first.encode(), span.last.encode()) for span in spans],
            )
            marks = {Mark(bytes.fromhex(name).decode(), seq, bytes.fromhex(note)) for name, seq, note in selected}
            # A write with marks is direct, so the rows that they name are filed.
            records = self._database.select_many(
                ROW,
                "{given} CROSS JOIN log ON conversation = column1 AND seq = column2",
                [*{(id, mark.seq) for mark in marks}],
            )
            return Found(sorted(marks), self._rows(key, id, records))

    def _id(self, key: Key) -> int:
        """0, which no row has, if the conversation was never written."""
        ids = self._database.run("SELECT id FROM conversations WHERE agent = ? AND name = ?", *key)
        return int(ids[0][0]) if ids else 0

    def _rows(self, key: Key, id: int, records: list[Any]) -> list[Row]:
        """Whole rows, in order, from one conversation's `ROW` columns."""
        loaded: dict[bytes, bytes] = {}
        rows = []
        for seq, kept, selected, hex_cuts in records:
            body = self._body("log", selected)
            if hex_cuts:
                cuts = bytes.fromhex(hex_cuts)
                for digest in payloads.digests([cuts]).difference(loaded):
                    loaded[digest] = self._payload(key, id, digest)
                body = payloads.restore(body, cuts, loaded)
            rows.append(Row(seq, bool(kept), body))
        return sorted(rows)

    def _payload(self, key: Key, id: int, digest: bytes) -> bytes:
        found = self._database.run("SELECT body FROM payloads WHERE conversation = ? AND digest = ?", id, digest)
        if not found:
            raise StoreError(payloads.describe_loss(key))
        body: bytes = found[0][0]
        return body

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
        rows = self.read({key: after[key] for key in stored})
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
        direct: list[Direct] = []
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
            if append.only_adds_rows and rows and owned.stored and not payloads.any_large(rows):
                entry.append((owned.id, rows))
            else:
                direct.append(Direct(key, owned, append, rows))

        erases = any(write.append.erased_below for write in direct)
        if erases:
            self._journal.file_all()  # its entries hold copies of rows, even of filed ones
        self._store(direct, entry)
        for owned, head in advanced:
            owned.head = head
        if erases:
            self._needs_scrub = True
            self._scrub()
        return stale

    def _store(self, direct: list[Direct], entry: Entry) -> None:
        """Write in one transaction, and change what is in memory only once it has committed."""
        size = 0
        if direct:
            with self._database.transaction():
                self._apply(direct)
                size = self._journal.write(entry) if entry else 0
        elif entry:
            size = self._journal.write(entry)
        if entry:
            self._journal.remember(entry, size)
        for write in direct:
            write.owned.stored = True
            self._journal.unfiled.pop(write.owned.id, None)

    def _apply(self, writes: list[Direct]) -> None:
        self._update_conversations(writes)
        self._add_rows(writes)
        self._database.run_many(
            "INSERT OR REPLACE INTO marks (conversation, name, seq, note) SELECT * FROM {given}",
            [(write.owned.id, name.encode(), seq, note) for write in writes for name, seq, note in write.append.marks],
        )
        self._database.run_many(
            "DELETE FROM log WHERE rowid IN (SELECT log.rowid FROM {given} "
            "CROSS JOIN log ON conversation = column1 AND seq >= column2 AND seq < column3)",
            [(write.owned.id, *drop) for write in writes for drop in write.append.drops],
        )
        for write in writes:
            if write.append.erased_below:
                self._erase(write.owned.id, write.append.erased_below)
        self._database.run_many(
            "DELETE FROM inbox WHERE position IN (SELECT position FROM {given} "
            "CROSS JOIN inbox ON agent = column1 AND name = column2 AND id = column3)",
            [(*write.key, id) for write in writes for id in write.append.consumed],
        )

    def _update_conversations(self, writes: list[Direct]) -> None:
        now = time.time()
        appends = [(write.owned.id, write.append) for write in writes]
        self._database.run_many(
            "INSERT OR IGNORE INTO conversations (id, agent, name) SELECT * FROM {given}",
            [(write.owned.id, *write.key) for write in writes if not write.owned.stored],
        )
        self._database.run_many(
            "UPDATE conversations SET status = coalesce(column2, status), floor = coalesce(column3, floor), "
            "updated_at = column4, marked_at = coalesce(marked_at, column4), "
            "marked_floor = iif(marked_at IS NULL, coalesce(column3, floor), marked_floor) "
            "FROM {given} WHERE id = column1",
            [(id, new.status, new.floor, now) for id, new in appends if new.status or new.floor is not None],
        )
        self._database.run_many(
            "UPDATE conversations SET base = column2 FROM {given} WHERE id = column1",
            [(id, new.base) for id, new in appends if new.base is not None],
        )
        self._database.run_many(
            "UPDATE conversations SET due_at = column2 FROM {given} WHERE id = column1",
            [(id, None if new.due == math.inf else new.due) for id, new in appends if new.due is not None],
        )

    def _add_rows(self, writes: list[Direct]) -> None:
        unfiled = self._journal.unfiled
        new_rows: list[tuple[object, ...]] = []
        new_payloads: list[tuple[object, ...]] = []
        for write in writes:
            id = write.owned.id
            cut = payloads.cut(write.rows)
            for seq, kept, body in unfiled.get(id, []) + cut.rows:
                new_rows.append((id, seq, int(kept), body, cut.cuts.get(seq)))
            new_payloads += [(id, digest, body) for digest, body in cut.payloads.items()]
        self._journal.note_filed([write.owned.id for write in writes if write.owned.id in unfiled])
        self._database.run_many(
            "INSERT OR IGNORE INTO log (conversation, seq, kept, body, cuts) SELECT * FROM {given}", new_rows
        )
        self._database.run_many(
            "INSERT OR IGNORE INTO payloads (conversation, digest, body) SELECT * FROM {given}", new_payloads
        )

    def _erase(self, id: int, below: int) -> None:
        """Delete what belonged to the rows that a user's deletion has just dropped."""
        self._database.run("DELETE FROM marks WHERE conversation = ? AND seq < ?", id, below)
        surviving = self._database.select("hex(cuts)", "log WHERE conversation = ? AND cuts IS NOT NULL", id)
        used = payloads.digests(bytes.fromhex(cuts) for (cuts,) in surviving)
        stored = self._database.select("rowid, hex(digest)", "payloads WHERE conversation = ?", id)
        self._database.run_many(
            "DELETE FROM payloads WHERE rowid IN {given}",
            [(rowid,) for rowid, digest in stored if bytes.fromhex(digest) not in used],
        )

    def _scrub(self) -> None:
        """Leave no copy of what was erased. If a reader is in the way, the next survey tries again."""
        if self._needs_scrub:
            self._needs_scrub = not self._database.scrub()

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
        self._scrub()
        posted = self._keys("inbox")
        return News(
            mail={key for key in posted if key[0] in agents and key in self._owned},
            orphans={key for key in self._orphans(posted) if key[0] in agents},
        )

    def unserved(self, agents: Collection[str]) -> dict[str, int]:
        orphans = self._orphans(posted=self._keys("inbox"))
        return dict(Counter(agent for agent, _ in orphans if agent not in agents))

    def _orphans(self, posted: set[Key]) -> set[Key]:
        running = self._keys("conversations INDEXED BY running WHERE status = 'running'")
        due = self._keys("conversations INDEXED BY due WHERE due_at <= ?", time.time())
        return (posted | running | due).difference(self._owned)

    def _keys(self, source: str, *parameters: object) -> set[Key]:
        return {(agent, name) for agent, name in self._database.select("agent, name", source, *parameters)}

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
