"""Recent rows, stored in the order they were committed.

Adding a row to each of 1,000 logs rewrites 1,000 pages. So a group commit is stored as a single journal entry, and
its rows are filed into the logs later, many to a page. Until then they are read from memory.
"""

import msgspec

from perdure.core.log import Row
from perdure.storage.sqlite.database import Database

MOST_ROWS = 32_768
MOST_BYTES = 4 << 20

Entry = list[tuple[int, list[Row]]]
"""Rows by conversation id."""

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Entry).decode


class Journal:
    """Writing and remembering are separate steps, so that memory changes only once a transaction has committed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.position: int = database.run("SELECT coalesce(max(position), 0) FROM journal")[0][0]
        self.unfiled: dict[int, list[Row]] = {}
        self._rows = self._bytes = 0  # since the last trim
        stored = database.run("SELECT position, entry FROM journal ORDER BY position")
        entries = [(position, _decode(encoded), len(encoded)) for position, encoded in stored]
        ids = {(id,) for _, entry, _ in entries for id, _ in entry}
        filed = dict(database.select_many("id, filed", "{given} CROSS JOIN conversations ON id = column1", [*ids]))
        for position, entry, size in entries:
            self._hold([(id, rows) for id, rows in entry if position > filed[id]], size)
        # Start-up counts as a trim, or a process that keeps dying young would never drop anything.
        self._trimmed_at = max(0, self.position - 1)
        self._older = self.unfiled.copy()

    @property
    def full(self) -> bool:
        return self._rows > MOST_ROWS or self._bytes > MOST_BYTES

    def write(self, entry: Entry) -> int:
        """Store an entry and return its size."""
        encoded = _encode(entry)
        self._database.run("INSERT OR REPLACE INTO journal (position, entry) VALUES (?, ?)", self.position + 1, encoded)
        return len(encoded)

    def remember(self, entry: Entry, size: int) -> None:
        self.position += 1
        self._hold(entry, size)

    def _hold(self, entry: Entry, size: int) -> None:
        unfiled = self.unfiled
        count = 0
        for id, rows in entry:
            count += len(rows)
            if id in unfiled:
                unfiled[id] += rows
            else:
                unfiled[id] = list(rows)
        self._rows += count
        self._bytes += size

    def _file(self, entry: Entry) -> None:
        self._database.run_many(
            "INSERT OR IGNORE INTO log (conversation, seq, kept, body) SELECT * FROM {given}",
            [(id, seq, int(kept), body) for id, rows in entry for seq, kept, body in rows],
        )

    def trim(self) -> None:
        """Drop the entries from before the last trim, in a transaction of its own.

        A streaming conversation files its own rows whenever it packs them, so few that old are left. Filing them all
        at once would pause every stream.
        """
        old = sorted((id, rows) for id, rows in self._older.items() if self.unfiled.get(id) is rows)
        with self._database.transaction():
            self._file(old)
            self.note_filed([id for id, _ in old])
            self._database.run("DELETE FROM journal WHERE position <= ?", self._trimmed_at)
        for id, _ in old:
            del self.unfiled[id]
        self._trimmed_at, self._older = self.position, self.unfiled.copy()
        self._rows = self._bytes = 0

    def note_filed(self, ids: list[int]) -> None:
        self._database.run_many(
            "UPDATE conversations SET filed = column2 FROM {given} WHERE id = column1",
            [(id, self.position) for id in ids],
        )

    def file_all(self) -> None:
        """Move every row into its log, in a transaction of its own."""
        if not self._bytes and not self._trimmed_at:
            return
        with self._database.transaction():
            self._file(sorted(self.unfiled.items()))
            self._database.run("DELETE FROM journal")
            # An empty entry keeps the position rising across restarts.
            self.write([])
        self.position += 1
        self.unfiled, self._older = {}, {}
        self._rows = self._bytes = self._trimmed_at = 0
