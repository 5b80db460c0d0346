"""What lies under the contract: a store's tables, and the schema versions before and after this one."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import perdure.storage
from perdure.storage import migrations
from perdure.storage.sqlite.database import APPLICATION_ID

VERSION = migrations.known_version("sqlite")


def later_release(folder, *, sqlite, postgres):
    """Copy the package and add a migration. Returns the environment in which a process runs the copy."""
    copy = folder / "later" / "perdure" / "storage"
    shutil.copytree(Path(perdure.storage.__file__).parent, copy)
    for dialect, script in {"sqlite": sqlite, "postgres": postgres}.items():
        (copy / "migrations" / f"{dialect}_{VERSION + 1:03}.sql").write_text(script)
    return {"PYTHONPATH": str(folder / "later")}


class Tables:
    """A store as SQL sees it."""

    def __init__(self, url, request):
        self.url = url
        self.postgres = request.getfixturevalue("postgres") if url.startswith("postgres") else None

    def sql(self, statement):
        if self.postgres:
            return self.postgres.sql(self.url, f"SET search_path = perdure; {statement}")
        with self._connect() as connection:
            return "".join(str(value) for (value,) in connection.execute(statement))

    def _connect(self):
        return closing(sqlite3.connect(self.url.removeprefix("sqlite:///"), isolation_level=None))

    def size(self, table):
        return int(self.sql(f"SELECT coalesce(sum(length(body)), 0) FROM {table}"))

    def version(self):
        return int(self.sql("SELECT max(version) FROM migrations" if self.postgres else "PRAGMA user_version"))

    def create_version_1(self):
        """With the row `kept(1)` in conversation A."""
        if self.postgres:
            self.sql(
                "CREATE SCHEMA perdure; CREATE TABLE migrations (version integer PRIMARY KEY, applied_at timestamptz);"
                f"INSERT INTO migrations VALUES (1); {migrations.scripts('postgres')[0]}"
            )
        else:
            with self._connect() as connection:
                connection.executescript(
                    f"PRAGMA journal_mode = WAL; PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = 1;"
                    + migrations.scripts("sqlite")[0]
                )
        self.sql("INSERT INTO conversations (agent, name, status) VALUES ('agent', 'a', 'idle')")
        self.sql(f"INSERT INTO log VALUES (1, 1, true, CAST('kept 1' AS {'bytea' if self.postgres else 'BLOB'}))")
