"""Programs of different schema versions on one store."""

import asyncio
import sqlite3
import subprocess
from contextlib import closing, suppress

import asyncpg
import pytest
import trio

from perdure.core.log import Mark, Row, Span
from perdure.storage import Found, StoreError, open_store
from tests.storage.owner import owner_process, start_owner
from tests.storage.tables import VERSION, Tables, later_release
from tests.storage.writes import PATIENCE, A, B, C, begin, chunks, eventually, hear, kept, log, own, refusal, write

TABLES = ["conversations", "log", "inbox", "marks", "payloads", "compatibility"]
ADDS = {
    "sqlite": "".join(f"ALTER TABLE {table} ADD COLUMN extra TEXT;" for table in [*TABLES, "journal", "openings"]),
    "postgres": "".join(f"ALTER TABLE perdure.{table} ADD COLUMN extra text;" for table in [*TABLES, "nodes"]),
}
BREAKS = {
    "sqlite": f"UPDATE compatibility SET oldest = {VERSION + 1};",
    "postgres": f"SELECT perdure.require_version({VERSION + 1});",
}
NEVER_ENDS = {
    "sqlite": "CREATE TABLE filler AS WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 1e9) "
    "SELECT zeroblob(1 << 20) FROM n WHERE i <= 32;",
    "postgres": "SELECT pg_sleep(600);",
}


@pytest.fixture
def tables(store_url, request):
    return Tables(store_url, request)


@pytest.fixture
def url(postgres):
    return postgres.create_database()


async def use_every_call(store, key):
    epoch = await own(store, key)
    large = Row(2, True, b'["%s"]' % (b"a" * 20_000))
    await store.post(key, "id", b"input")
    assert await store.inbox([key]) == {key: [b"input"]}
    await write(store, key, epoch, kept(1), status="running", consumed=["id"])
    await write(store, key, epoch, [large], drops=[(0, 2)], marks=[Mark("name", 2)], base=2, due=1.0, status="idle")
    await write(store, key, epoch, chunks(3))
    assert await log(store, key) == [large, *chunks(3)]
    assert await store.find(key, [Span("a", "z")]) == Found([Mark("name", 2)], [large])
    assert await store.expire(0) == 1
    assert await store.read_kept(key) == [large]
    await store.release({key: epoch})
    await hear(store, "orphans", key)
    assert "agent" in await store.unserved([])
    assert key in [(overview.agent, overview.name) for overview in await store.conversations("agent")]


async def test_a_store_goes_forward_and_back_across_a_migration_that_only_adds(store_url, tables, tmp_path):
    later = later_release(tmp_path, **ADDS)
    async with open_store(store_url) as store:
        await use_every_call(store, ("agent", "before"))
    with owner_process(store_url, environment=later):
        async with open_store(store_url, observer=True) as observer:
            assert await log(observer) == kept(1) + chunks(2)
    async with open_store(store_url) as store:
        await hear(store, "orphans")
        assert (await store.claim({A: 0}))[A].rows == kept(1) + chunks(2)
        await use_every_call(store, ("agent", "after"))
    assert tables.version() == VERSION + 1


async def test_a_node_works_on_while_a_later_one_migrates_and_then_takes_over_from_it(url, tmp_path):
    async with open_store(url) as store:
        await use_every_call(store, ("agent", "before"))  # so that its statements are prepared
        epoch = await begin(store, C)
        with owner_process(url, environment=later_release(tmp_path, **ADDS)):
            assert await write(store, C, epoch, chunks(2))
            assert await store.claim({A: 0}) == {}
            await use_every_call(store, ("agent", "beside"))
        await hear(store, "orphans")
        assert (await store.claim({A: 0}))[A].rows == kept(1) + chunks(2)
        assert store.outages == 0


async def test_a_breaking_migration_is_refused_under_older_programs_and_shuts_them_out(store_url, tables, tmp_path):
    later = later_release(tmp_path, **BREAKS)
    async with open_store(store_url) as store:
        with start_owner(store_url, environment=later, stderr=subprocess.PIPE) as refused:
            _, error = await trio.to_thread.run_sync(refused.communicate)
        assert "StoreError" in error
        assert "Stop " in error
        await begin(store, C)
    assert tables.version() == VERSION
    with owner_process(store_url, environment=later):
        assert f"needs a Perdure that knows version {VERSION + 1}" in await refusal(store_url)


async def test_a_kill_in_the_last_of_several_migrations_undoes_them_all(store_url, tables, tmp_path):
    sleeping = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"

    async def in_the_last_migration():
        if tables.postgres:
            return tables.sql(f"SELECT pid {sleeping}")
        wal = tmp_path / "store.db-wal"
        return wal.exists() and wal.stat().st_size > 1 << 20

    tables.create_version_1()
    with start_owner(store_url, environment=later_release(tmp_path, **NEVER_ENDS)) as process:
        try:
            await eventually(in_the_last_migration)
        finally:
            process.kill()
    if tables.postgres:
        tables.sql(f"SELECT pg_terminate_backend(pid, {PATIENCE * 1000}) {sleeping}")
    assert tables.version() == 1
    async with open_store(store_url) as store:
        assert await log(store) == kept(1)
        await use_every_call(store, B)


async def test_sqlite_is_not_migrated_under_a_process_of_version_1(tmp_path, request):
    tables = Tables(f"sqlite:///{tmp_path / 'store.db'}", request)
    tables.create_version_1()
    with closing(sqlite3.connect(tmp_path / "store.db-lock")) as lock:
        lock.executescript("BEGIN EXCLUSIVE")  # as that process does
        assert "Stop that process" in await refusal(tables.url)
        assert "Start a server on it once" in await refusal(tables.url, observer=True)
        assert tables.version() == 1
    async with open_store(tables.url) as store:
        assert await log(store) == kept(1)


@pytest.mark.parametrize("end", ["dies", "freezes"])
def test_postgres_is_not_migrated_under_a_node_of_version_1_which_cannot_return_later(url, request, end):
    async def migrated():
        with suppress(StoreError):
            async with open_store(url) as store:
                return await log(store)

    async def main():
        old = await asyncpg.connect(url)
        node = await old.fetchval("SELECT perdure.enrol(NULL, 42, 3600)")  # as that node does
        assert "(live nodes: 1). Stop every older node" in await refusal(url)
        assert tables.version() == 1
        if end == "dies":
            old.terminate()
        else:
            tables.sql("UPDATE nodes SET expires_at = now()")
        assert await eventually(migrated) == kept(1)
        old.terminate()

        returned = await asyncpg.connect(url)
        for call in ("enrol($1, 42, 3600)", "commit($1, 1, '{}', '{}', '{}', '{}', '{}', '{}', '', '[]')"):
            with pytest.raises(asyncpg.PostgresError, match="Upgrade Perdure on this node"):
                await returned.execute(f"SELECT perdure.{call}", node)
        await returned.close()

    tables = Tables(url, request)
    tables.create_version_1()
    asyncio.run(main())
