"""Writes that go straight to the tables. Each takes along what the journal holds of its conversation."""

import math
import time
from typing import NamedTuple

from perdure.core.log import Append, Row
from perdure.storage import payloads
from perdure.storage.sqlite.database import Database
from perdure.storage.sqlite.journal import Journal
from perdure.storage.store import Key, storable

# Each statement is for `Database.run_many`. Its comment names the given columns.

# id, agent, name
ADD_CONVERSATIONS = "INSERT OR IGNORE INTO conversations (id, agent, name) SELECT * FROM {given}"
# id, status, floor, the time
SET_STATUS_AND_FLOOR = """
UPDATE conversations SET
    status = coalesce(column2, status),
    floor = coalesce(column3, floor),
    updated_at = column4,
    unswept_since = coalesce(unswept_since, column4),
    unswept_floor = iif(unswept_since IS NULL, coalesce(column3, floor), unswept_floor)
FROM {given} WHERE id = column1
"""
# id, base
SET_BASE = "UPDATE conversations SET base = column2 FROM {given} WHERE id = column1"
# id, due time
SET_DUE = "UPDATE conversations SET due_at = column2 FROM {given} WHERE id = column1"
# id, owner, title, metadata
SET_LISTING = """
UPDATE conversations SET belongs_to = column2, title = column3, metadata = column4 FROM {given} WHERE id = column1
"""
# id, the owner that the write names, and the fields of `Usage`
ADD_USAGE = """
INSERT INTO usage
SELECT agent, coalesce(column2, belongs_to), column3, column4, column5, column6, column7, column8, column9, column10
FROM {given} CROSS JOIN conversations ON id = column1
"""
# id, low, high
DROP_ROWS = """
DELETE FROM log WHERE rowid IN (
    SELECT log.rowid FROM {given} CROSS JOIN log ON conversation = column1 AND seq >= column2 AND seq < column3
)
"""
# agent, name, the input's id
CONSUME = """
DELETE FROM inbox WHERE position IN (
    SELECT position FROM {given} CROSS JOIN inbox ON agent = column1 AND name = column2 AND id = column3
)
"""
ADD_ROWS = "INSERT OR IGNORE INTO log (conversation, seq, kept, body, cuts) SELECT * FROM {given}"
ADD_PAYLOADS = "INSERT OR IGNORE INTO payloads (conversation, digest, body) SELECT * FROM {given}"
ADD_MARKS = "INSERT OR REPLACE INTO marks (conversation, name, seq, note) SELECT * FROM {given}"


class Direct(NamedTuple):
    key: Key
    id: int
    first: bool
    """Whether this write creates the conversation."""
    append: Append
    rows: list[Row]
    """Those of the append's rows that are not stored yet."""


def apply(database: Database, journal: Journal, writes: list[Direct]) -> None:
    """Call inside a transaction. Each step is one statement for the whole group."""
    _update_conversations(database, writes)
    _add_usage_and_listings(database, writes)
    _add_rows(database, journal, writes)
    marks = [(write.id, name.encode(), seq, note) for write in writes for name, seq, note in write.append.marks]
    database.run_many(ADD_MARKS, marks)
    database.run_many(DROP_ROWS, [(write.id, *drop) for write in writes for drop in write.append.drops])
    for write in writes:
        if write.append.erased_below:
            _erase(database, write.id, write.append.erased_below)
    database.run_many(CONSUME, [(*write.key, id) for write in writes for id in write.append.consumed])


def _update_conversations(database: Database, writes: list[Direct]) -> None:
    now = time.time()
    statuses = []
    bases = []
    dues = []
    for write in writes:
        append = write.append
        if append.status or append.floor is not None:
            statuses.append((write.id, append.status, append.floor, now))
        if append.base is not None:
            bases.append((write.id, append.base))
        if append.due is not None:
            dues.append((write.id, None if append.due == math.inf else append.due))
    database.run_many(ADD_CONVERSATIONS, [(write.id, *write.key) for write in writes if write.first])
    database.run_many(SET_STATUS_AND_FLOOR, statuses)
    database.run_many(SET_BASE, bases)
    database.run_many(SET_DUE, dues)


def _add_usage_and_listings(database: Database, writes: list[Direct]) -> None:
    usage: list[tuple[object, ...]] = []
    listings: list[tuple[object, ...]] = []
    for write in writes:
        listing = write.append.listing
        owner = listing.owner if listing else None
        usage += [(write.id, owner, *storable(request)) for request in write.append.usage]
        if listing:
            listings.append((write.id, owner, listing.title, listing.metadata.decode()))
    database.run_many(ADD_USAGE, usage)  # first, while an owner that the write takes away is still there
    database.run_many(SET_LISTING, listings)


def _add_rows(database: Database, journal: Journal, writes: list[Direct]) -> None:
    small: list[tuple[object, ...]] = []
    large: list[tuple[object, ...]] = []
    new_payloads: list[tuple[object, ...]] = []
    for write in writes:
        id = write.id
        unfiled = journal.unfiled.get(id, [])
        for low, high in write.append.drops:  # packing drops most of them, so they need never be filed
            unfiled = [row for row in unfiled if not low <= row.seq < high]
        small += [(id, seq, int(kept), body, None) for seq, kept, body in unfiled]
        if payloads.any_large(write.rows):
            cut = payloads.cut(write.rows)
            large += [(id, seq, int(kept), body, cut.cuts.get(seq)) for seq, kept, body in cut.rows]
            new_payloads += [(id, digest, body) for digest, body in cut.payloads.items()]
        else:
            small += [(id, seq, int(kept), body, None) for seq, kept, body in write.rows]
    journal.note_filed([write.id for write in writes if write.id in journal.unfiled])
    database.run_many(ADD_ROWS, small)
    database.insert_large(ADD_ROWS, large)
    database.insert_large(ADD_PAYLOADS, new_payloads)


def _erase(database: Database, id: int, below: int) -> None:
    """Delete what belonged to the rows that a user's deletion has just dropped."""
    database.run("DELETE FROM marks WHERE conversation = ? AND seq < ?", id, below)
    surviving = database.select("hex(cuts)", "log WHERE conversation = ? AND cuts IS NOT NULL", id)
    used = payloads.digests(bytes.fromhex(cuts) for (cuts,) in surviving)
    stored = database.select("rowid, hex(digest)", "payloads WHERE conversation = ?", id)
    unused = [(rowid,) for rowid, digest in stored if bytes.fromhex(digest) not in used]
    database.run_many("DELETE FROM payloads WHERE rowid IN {given}", unused)
