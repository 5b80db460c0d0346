"""A SQLite connection: opening, locking and migrating the file, and running statements on many rows at once.

`sqlite3` gives up the GIL for each row that it writes with `executemany` or fetches, and a busy event loop takes
milliseconds to give it back. So many rows go in as one VALUES list, and come out as one JSON value.
"""

import errno
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from perdure.storage import migrations
from perdure.storage.store import StoreError, StoreUnavailable

APPLICATION_ID = int.from_bytes(b"Prdr")
MOST_ROWS = 1024
REBUILD_UP_TO = 8 << 20
"""Bytes in use. Every commit waits during a rebuild, whose time grows with the store."""
PASSING = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_PROTOCOL,
}
SETTINGS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",
    "secure_delete = ON",
    "cache_size = -16384",
    "wal_autocheckpoint = 4096",
    "journal_size_limit = 33554432",
)


def explain(error: sqlite3.Error | OSError, path: str | None) -> StoreError | StoreUnavailable:
    if isinstance(error, OSError):
        passing = error.errno in (errno.ENOSPC, errno.EDQUOT)
    else:
        passing = getattr(error, "sqlite_errorcode", 0) & 0xFF in PASSING
    if passing:
        return StoreUnavailable(f"The SQLite store {path or 'in memory'} is unavailable: {error}")
    return StoreError(f"Cannot use {path or 'memory'} as a SQLite store: {error}. Check the store URL and the file.")


class Database:
    def __init__(self, path: str | None, observer: bool) -> None:
        if sqlite3.sqlite_version_info < (3, 33):
            raise StoreError(f"This Python has SQLite {sqlite3.sqlite_version}, and Perdure needs 3.33 or later.")
        self._on_disk = path is not None
        with ExitStack() as stack:
            if path is None:
                self._connection = stack.enter_context(_connect(":memory:"))
                self._migrate("The store in memory", observer)
            else:
                self._open(Path(os.path.realpath(path)), observer, stack)
            self.close = stack.pop_all().close

    def _open(self, path: Path, observer: bool, stack: ExitStack) -> None:
        if not observer:
            _create(path)
        elif not path.exists():
            raise StoreError(f"There is no store at {path}. Check the store URL.")
        lock = stack.enter_context(ExitStack())  # entered first, so that the lock outlasts the connection
        # An observer also opens for writing: a read-only connection would leave -wal and -shm files behind.
        self._connection = stack.enter_context(_connect(f"{path.as_uri()}?mode=rw"))
        self._pending(str(path), observer)  # refuses a file that is not ours before anything changes it
        if observer:
            self.run("PRAGMA query_only = ON")
            return
        lock.enter_context(_locked(path))
        for setting in SETTINGS:
            self.run(f"PRAGMA {setting}")
        self._migrate(str(path), observer)

    def _pending(self, where: str, observer: bool) -> dict[int, str]:
        [(application, version, tables)] = self.run(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if application != APPLICATION_ID and (application or version or tables):
            raise StoreError(f"{where} is another program's database. Give Perdure a file of its own.")
        oldest = self.run("SELECT oldest FROM compatibility")[0][0] if version >= 2 else version
        return migrations.pending("sqlite", migrations.Schema(version, oldest), where, observer=observer)

    def _migrate(self, where: str, observer: bool) -> None:
        self.run("PRAGMA temp_store = MEMORY")
        scripts = self._pending(where, observer)
        if scripts:
            self._connection.executescript(
                f"BEGIN; {''.join(scripts.values())} PRAGMA application_id = {APPLICATION_ID};"
                f"PRAGMA user_version = {max(scripts)}; COMMIT"
            )

    def run(self, sql: str, *parameters: object) -> list[Any]:
        return self._connection.execute(sql, parameters).fetchall()

    def run_many(self, sql: str, rows: Sequence[tuple[object, ...]]) -> None:
        """Run `sql` with `{given}` standing for a table of `rows`, whose columns are `column1` and so on."""
        for batch in _batches(rows):
            self.run(_expand(sql, len(batch[0]), len(batch)), *chain.from_iterable(batch))

    def insert_large(self, sql: str, rows: Sequence[tuple[object, ...]]) -> None:
        """`run_many` for an INSERT OR IGNORE of large values, which must not stay in memory.

        A cached statement keeps a copy of its last parameters. So each runs again with nulls, which add no row.
        """
        for batch in _batches(rows):
            nulls = (None,) * len(batch[0])
            self.run_many(sql, batch)
            self.run_many(sql, [nulls] * len(batch))

    @property
    def changes(self) -> int:
        """How many rows this connection has written or deleted."""
        return self._connection.total_changes

    def select(self, columns: str, source: str, *parameters: object) -> list[Any]:
        """`SELECT columns FROM source`, in any order. A blob must go through `hex`."""
        [(packed,)] = self.run(f"SELECT json_group_array(json_array({columns})) FROM {source}", *parameters)
        return msgspec.json.decode(packed, type=list)

    def select_many(self, columns: str, source: str, rows: Sequence[tuple[object, ...]]) -> list[Any]:
        """`select`, with `{given}` as in `run_many`."""
        found = []
        for batch in _batches(rows):
            try:
                found += self.select(columns, _expand(source, len(batch[0]), len(batch)), *chain.from_iterable(batch))
            except sqlite3.DataError:  # the answer passed SQLite's limit for one value
                if len(batch) == 1:
                    raise
                for row in batch:
                    found += self.select_many(columns, source, [row])
        return found

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.run("BEGIN")
        try:
            yield
            self.run("COMMIT")
        finally:
            if self._connection.in_transaction:
                self.run("ROLLBACK")

    def rebuild_if_small(self) -> None:
        """Write the file afresh, if that is quick.

        `secure_delete` zeroes a row where it lies. But a row that SQLite once moved to balance its pages may have left
        a copy in a page's unused space, and only a rebuild removes that.
        """
        with suppress(sqlite3.OperationalError):
            [(in_use,)] = self.run(
                "SELECT (page_count - freelist_count) * page_size "
                "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
            )
            if self._on_disk and in_use <= REBUILD_UP_TO:
                self.run("VACUUM")

    def empty_wal(self) -> bool:
        """Empty the write-ahead log, which still holds deleted text. False if a reader or the disk prevents it."""
        [(patience,)] = self.run("PRAGMA busy_timeout")
        self.run("PRAGMA busy_timeout = 0")
        try:
            [(blocked, _, _)] = self.run("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.OperationalError:
            return False
        finally:
            self.run(f"PRAGMA busy_timeout = {patience}")
        return not blocked


def _batches(rows: Sequence[tuple[object, ...]]) -> Iterator[Sequence[tuple[object, ...]]]:
    """Only in powers of two, so that few statements are ever compiled."""
    start = 0
    while start < len(rows):
        left = len(rows) - start
        count = min(MOST_ROWS, 2 ** (left.bit_length() - 1))
        yield rows[start : start + count]
        start += count


@cache
def _expand(sql: str, width: int, count: int) -> str:
    row = f"({','.join('?' * width)})"
    return sql.format(given=f"(VALUES {','.join([row] * count)})")


def _connect(uri: str, timeout: float = 5.0) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(uri, timeout=timeout, uri=True, isolation_level=None, cached_statements=256))


def _create(path: Path) -> None:
    # Never open a file that exists: closing it would drop every lock that this process holds on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold SQLite's own lock on an empty file beside the store. It dies with the process, and no child inherits it."""
    beside = path.with_name(f"{path.name}-lock")
    _create(beside)
    with _connect(beside.as_uri(), timeout=0) as lock:
        try:
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            raise StoreError(
                f"{path} is in use by another Perdure process, and a SQLite store serves only one. "
                "Stop that process (also before an upgrade), use another file, or share a postgresql:// store."
            ) from None
        yield
