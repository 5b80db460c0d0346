"""Recent rows, stored in the order they were committed.

Adding a row to each of 1,000 logs rewrites 1,000 pages. So a group commit is stored as one *entry* of the journal, and
its rows are *filed* into the table `log` later, many to a page. Until then they are *unfiled*, and read from memory.

A conversation's rows are filed with its next direct write, which for a stream is the next packing. That leaves the
entries as they are, so the column `conversations.filed` tells a later process which of them to ignore. When the
journal is full, a *trim* files what is left of the entries from before the previous trim, and deletes them.

`python -m benchmarks.journal` measures what this saves.
"""

import msgspec

from perdure.core.log import Row
from perdure.storage.sqlite.database import Database

MOST_ROWS = 32_768
MOST_BYTES = 4 << 20

BY_ID = "{given} CROSS JOIN conversations ON id = column1"

Entry = list[tuple[int, list[Row]]]
"""Rows by conversation id."""

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Entry).decode


class Journal:
    """Writing and remembering are separate steps, so that memory changes only once a transaction has committed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._position: int = database.run("SELECT coalesce(max(position), 0) FROM journal")[0][0]
        self.unfiled: dict[int, list[Row]] = {}
        """By conversation id."""
        self._rows_since_trim = 0
        self._bytes_since_trim = 0
        self._load()
        # Start-up counts as a trim, or a process that keeps dying young would never drop anything.
        self._trimmed_at = max(0, self._position - 1)
        self._unfiled_at_trim = self.unfiled.copy()

    def _load(self) -> None:
        stored = self._database.run("SELECT position, entry FROM journal ORDER BY position")
        entries = [(position, _decode(encoded), len(encoded)) for position, encoded in stored]
        ids = {(id,) for _, entry, _ in entries for id, _ in entry}
        filed = dict(self._database.select_many("id, filed", BY_ID, list(ids)))
        for position, entry, size in entries:
            self._hold([(id, rows) for id, rows in entry if position > filed[id]], size)

    @property
    def full(self) -> bool:
        return self._rows_since_trim > MOST_ROWS or self._bytes_since_trim > MOST_BYTES

    def write(self, entry: Entry) -> int:
        """Store an entry and return its size."""
        encoded = _encode(entry)
        position = self._position + 1
        self._database.run("INSERT OR REPLACE INTO journal (position, entry) VALUES (?, ?)", position, encoded)
        return len(encoded)

    def remember(self, entry: Entry, size: int) -> None:
        self._position += 1
        self._hold(entry, size)

    def forget(self, id: int) -> None:
        """Call once the transaction that filed a conversation's rows has committed."""
        self.unfiled.pop(id, None)

    def _hold(self, entry: Entry, size: int) -> None:
        unfiled = self.unfiled
        count = 0
        for id, rows in entry:
            count += len(rows)
            if id in unfiled:
                unfiled[id] += rows
            else:
                unfiled[id] = list(rows)
        self._rows_since_trim += count
        self._bytes_since_trim += size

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
        # A conversation that was filed since the last trim has a new list, or none.
        old = sorted((id, rows) for id, rows in self._unfiled_at_trim.items() if self.unfiled.get(id) is rows)
        with self._database.transaction():
            self._file(old)
            self.note_filed([id for id, _ in old])
            self._database.run("DELETE FROM journal WHERE position <= ?", self._trimmed_at)
        for id, _ in old:
            del self.unfiled[id]
        self._note_trim(self._position)

    def _note_trim(self, position: int) -> None:
        self._trimmed_at = position
        self._unfiled_at_trim = self.unfiled.copy()
        self._rows_since_trim = 0
        self._bytes_since_trim = 0

    def note_filed(self, ids: list[int]) -> None:
        """Store that the entries so far hold nothing unfiled of these conversations."""
        self._database.run_many(
            "UPDATE conversations SET filed = column2 FROM {given} WHERE id = column1",
            [(id, self._position) for id in ids],
        )

    def file_all(self) -> None:
        """Move every row into its log, in a transaction of its own."""
        already_empty = not self._bytes_since_trim and not self._trimmed_at
        if already_empty:
            return
        with self._database.transaction():
            self._file(sorted(self.unfiled.items()))
            self._database.run("DELETE FROM journal")
            # An empty entry keeps the position rising across restarts.
            self.write([])
        self._position += 1
        self.unfiled = {}
        self._note_trim(0)
