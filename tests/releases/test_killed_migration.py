"""A released store opens whole after a SIGKILL in the middle of its migration."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.releases import stores
from tests.releases.upgraded import upgrade
from tests.support.server import until

OPEN_THE_STORE = """
import sys, trio
from perdure.storage import open_store

async def main():
    async with open_store(sys.argv[1]):
        pass

trio.run(main)
"""

DIE_IN_THE_MIGRATION = """
import os, signal, sqlite3, sys

connect = sqlite3.connect
statements = []

def die_at_the_point(statement):
    if statements or "ALTER TABLE" in statement:
        statements.append(statement.strip())
    reached = {
        "after the first change": len(statements) == 2,
        "before the commit": statements[-1:] == ["COMMIT"],
        "after the commit": statements[-2:-1] == ["COMMIT"],
    }
    if reached[sys.argv[2]]:
        os.kill(os.getpid(), signal.SIGKILL)

def traced(*args, **kwargs):
    connection = connect(*args, **kwargs)
    connection.set_trace_callback(die_at_the_point)
    return connection

sqlite3.connect = traced
"""

# The migration has changed several tables by the time that it creates an index.
PAUSE_THE_MIGRATION = """
CREATE TABLE public.gate (open boolean);
CREATE FUNCTION public.pause() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
    WHILE NOT EXISTS (SELECT FROM public.gate) LOOP
        PERFORM pg_sleep(0.01);
    END LOOP;
END $$;
CREATE EVENT TRIGGER pause ON ddl_command_end WHEN TAG IN ('CREATE INDEX') EXECUTE FUNCTION public.pause();
"""
PAUSED_BACKEND = """
SELECT pid FROM pg_stat_activity JOIN pg_locks USING (pid)
WHERE datname = current_database() AND wait_event = 'PgSleep'
    AND relation = 'perdure.conversations'::regclass AND mode = 'AccessExclusiveLock'
"""


def assert_it_opens_whole(kind, url):
    with upgrade(kind, url) as upgraded:
        for agent, conversations in upgraded.recorded["requests"].items():
            for name in conversations.keys() - {"inbox"}:
                upgraded.scene(agent, name).assert_it_ends_as_under_the_release()
        for scene in upgraded.scenes("inbox", "mail"):
            until(lambda scene=scene: len(scene.messages()) == 4, "the posted message to be answered")
        repeated = [tool for _, name, tool, _ in upgraded.shop.effects if name != "queued"]
        assert set(repeated) == {"look_up"}


def version_of_a_copy(folder, copy):
    """Opening the file itself would tidy up what the kill left."""
    shutil.copytree(folder, copy)
    with closing(sqlite3.connect(copy / "store.db")) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


@pytest.mark.parametrize("point", ["after the first change", "before the commit", "after the commit"])
def test_on_sqlite(point, tmp_path):
    folder = tmp_path / "store"
    folder.mkdir()
    url = stores.restore_sqlite(folder)
    killed = subprocess.run([sys.executable, "-c", DIE_IN_THE_MIGRATION + OPEN_THE_STORE, url, point], timeout=60)
    assert killed.returncode == -signal.SIGKILL
    migrated = version_of_a_copy(folder, tmp_path / "copy") > 1
    assert migrated == (point == "after the commit")
    assert_it_opens_whole("sqlite", url)


@pytest.mark.parametrize("statement", ["runs on", "is rolled back"])
def test_on_postgres(statement, postgres):
    """Postgres may notice that its client is gone before the statement ends, or only afterwards."""
    url = stores.restore_postgres(postgres)
    postgres.sql(url, PAUSE_THE_MIGRATION)
    with subprocess.Popen([sys.executable, "-c", OPEN_THE_STORE, url]) as process:
        try:
            backend = until(lambda: postgres.sql(url, PAUSED_BACKEND), "the migration to reach its middle")
        finally:
            process.kill()
    if statement == "is rolled back":
        assert postgres.sql(url, f"SELECT pg_terminate_backend({backend}, 30000)") == "t"
    assert postgres.sql(url, "SELECT max(version) FROM perdure.migrations") == "1"
    postgres.sql(url, "INSERT INTO public.gate VALUES (true)")
    assert_it_opens_whole("postgres", url)
