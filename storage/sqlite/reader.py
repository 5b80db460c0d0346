"""Reading the SQLite store. A conversation's rows are those in the table `log`, followed by its unfiled ones."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from perdure.core.log import Mark, Row, Span
from perdure.core.text import dumps
from perdure.storage import payloads
from perdure.storage.sqlite.database import Database
from perdure.storage.sqlite.journal import Journal
from perdure.storage.store import Found, Key, StoreError

READ_ALONE = 64 << 10
"""A body of this size is not selected with the others, as hexadecimal text, but afterwards by its rowid."""

BY_KEY = "{given} CROSS JOIN conversations ON agent = column1 AND name = column2"
BODY = f"iif(length(body) < {READ_ALONE}, hex(body), {{table}}.rowid)"
ROW = f"seq, kept, {BODY.format(table='log')}, hex(cuts)"
"""The columns that `_rows` takes."""

# Given (agent, name, after, place). The left join names each conversation, since its rows may all be unfiled.
ROWS_AFTER = f"""
{BY_KEY} LEFT JOIN log ON conversation = id
    AND seq > iif(column3 > 0, column3, base - 1) AND (column3 > 0 OR seq >= floor OR kept)
"""


class Reader:
    def __init__(self, database: Database, journal: Journal | None) -> None:
        """An observer has no `journal`: another process writes it, so each read loads it afresh."""
        self._database = database
        self._journal = journal

    @contextmanager
    def _snapshot(self) -> Iterator[Mapping[int, list[Row]]]:
        """Holds the store still, and gives the unfiled rows by conversation id."""
        if self._journal:
            yield self._journal.unfiled  # nothing is written while the writer's own thread reads
        else:
            with self._database.transaction():
                yield Journal(self._database).unfiled

    def read(self, after: Mapping[Key, int]) -> dict[Key, list[Row]]:
        keys = list(after)
        given = [(*key, after[key], place) for place, key in enumerate(keys)]
        with self._snapshot() as unfiled:
            selected = self._database.select_many(f"column4, id, floor, {ROW}", ROWS_AFTER, given)
            filed: dict[tuple[int, int, int], list[Any]] = {}
            for place, id, floor, *columns in selected:
                of_conversation = filed.setdefault((place, id, floor), [])
                if columns[0] is not None:
                    of_conversation.append(columns)
            found = {}
            for (place, id, floor), of_conversation in filed.items():
                key = keys[place]
                rows = self._rows(key, id, of_conversation) + _past(unfiled.get(id, ()), after[key], floor)
                if rows:
                    found[key] = rows
            return found

    def read_kept(self, key: Key) -> list[Row]:
        with self._snapshot() as unfiled:
            id = self._id(key)
            selected = self._database.select(ROW, "log WHERE conversation = ? AND kept", id)
            return self._rows(key, id, selected) + [row for row in unfiled.get(id, ()) if row.kept]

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
            selected = self._database.select_many(
                ROW,
                "{given} CROSS JOIN log ON conversation = column1 AND seq = column2",
                list({(id, mark.seq) for mark in marks}),
            )
            return Found(sorted(marks), self._rows(key, id, selected))

    def inbox(self, keys: Collection[Key]) -> dict[Key, list[bytes]]:
        found: dict[Key, list[bytes]] = {}
        with self._snapshot():
            selected = self._database.select_many(
                f"position, agent, name, {BODY.format(table='inbox')}",
                "{given} CROSS JOIN inbox ON agent = column1 AND name = column2",
                list(set(keys)),
            )
            for _, agent, name, body in sorted(selected):
                found.setdefault((agent, name), []).append(self._body("inbox", body))
        return found

    def with_mail(self) -> set[Key]:
        return self._keys("inbox")

    def running(self) -> set[Key]:
        return self._keys("conversations INDEXED BY running WHERE status = 'running'")

    def due(self, now: float) -> set[Key]:
        return self._keys("conversations INDEXED BY due WHERE due_at <= ?", now)

    def longest_due(self, now: float, agents: Collection[str], limit: int) -> list[Key]:
        source = """(
            SELECT agent, name, due_at FROM conversations INDEXED BY due
            WHERE due_at <= ? AND agent IN (SELECT value FROM json_each(?)) ORDER BY due_at LIMIT ?
        )"""
        rows = self._database.select("due_at, agent, name", source, now, dumps([*agents]).decode(), limit)
        return [(agent, name) for _, agent, name in sorted(rows)]

    def _keys(self, source: str, *parameters: object) -> set[Key]:
        return {(agent, name) for agent, name in self._database.select("agent, name", source, *parameters)}

    def _id(self, key: Key) -> int:
        """0, which no row has, if the conversation was never written."""
        ids = self._database.run("SELECT id FROM conversations WHERE agent = ? AND name = ?", *key)
        return int(ids[0][0]) if ids else 0

    def _rows(self, key: Key, id: int, selected: list[Any]) -> list[Row]:
        """Whole rows, in order, from one conversation's `ROW` columns."""
        loaded: dict[bytes, bytes] = {}
        rows = []
        for seq, kept, hex_or_rowid, hex_cuts in selected:
            body = self._body("log", hex_or_rowid)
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

    def _body(self, table: str, hex_or_rowid: str | int) -> bytes:
        if isinstance(hex_or_rowid, str):
            return bytes.fromhex(hex_or_rowid)
        body: bytes = self._database.run(f"SELECT body FROM {table} WHERE rowid = ?", hex_or_rowid)[0][0]
        return body


def _past(unfiled: Sequence[Row], after: int, floor: int) -> list[Row]:
    """The unfiled rows that a read wants. A write that moves the base is direct, so none lies below it."""
    if after > 0:
        return [row for row in unfiled if row.seq > after]
    return [row for row in unfiled if row.kept or row.seq >= floor]
