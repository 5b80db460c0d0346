"""Deleting old chunks, a bounded batch at a time, so that commits can run in between.

A conversation has `unswept_since`, the time of its oldest change that no sweep has covered, and `unswept_floor`, its
floor at that time. Once that change is old enough, the unkept rows go: below that floor if the conversation has changed
again since, below its present floor if a turn is unfinished, and otherwise all of them.
"""

from perdure.storage.sqlite.database import Database
from perdure.storage.sqlite.journal import Journal

MOST_CONVERSATIONS = 128
MOST_ROWS = 4096

BELOW = "CASE WHEN in_use THEN unswept_floor WHEN status IN ('running', 'waiting') THEN floor ELSE 1 << 62 END"
OLDEST_UNSWEPT = f"""(
    SELECT id, status, floor, unswept_floor, updated_at > ?1 AS in_use FROM conversations INDEXED BY unswept
    WHERE unswept_since <= ?1 ORDER BY unswept_since LIMIT {MOST_CONVERSATIONS}
)"""

# Both are given (id, below, in_use).
DELETE_CHUNKS = f"""
DELETE FROM log WHERE rowid IN (
    SELECT log.rowid FROM {{given}} CROSS JOIN log ON conversation = column1 AND seq < column2 AND NOT kept
    LIMIT {MOST_ROWS}
)
"""
NOTE_SWEPT = """
UPDATE conversations SET unswept_since = iif(column3, updated_at, NULL), unswept_floor = floor
FROM {given} WHERE id = column1
"""


def sweep(database: Database, journal: Journal, before: float) -> int | None:
    """Expire one batch and return the count of rows, or None if nothing is left to do."""
    batch = database.select(f"id, {BELOW}, in_use", OLDEST_UNSWEPT, before)
    if not batch:
        return None
    if any(id in journal.unfiled for id, _, _ in batch):
        journal.file_all()
    with database.transaction():
        changes_before = database.changes
        database.run_many(DELETE_CHUNKS, batch)
        deleted = database.changes - changes_before
        if deleted < MOST_ROWS:
            database.run_many(NOTE_SWEPT, batch)
    return deleted
