"""Bringing the `perdure` schema up to date.

Every missing migration goes to the server in one message, which is one transaction. So it lands whole or not at all,
whatever becomes of this process, and a process that freezes cannot keep its locks. Nodes that start together take
turns, and the later ones find nothing left to do.
"""

import asyncio
import logging

import asyncpg

from perdure.storage import migrations
from perdure.storage.migrations import Schema
from perdure.storage.postgres.connections import Connection, Pool

logger = logging.getLogger("perdure.storage")

WHERE = "This Postgres database"
RETRY_PAUSE = 0.5

# A migration may take as long as it needs. But other nodes queue behind a lock that it waits for, so it soon gives way.
LIMITS = "SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = '500ms';"

MIGRATE = """
DO $migrate$ BEGIN
    PERFORM pg_advisory_xact_lock(1349674097, 0);
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'perdure') THEN
        CREATE SCHEMA perdure;
    END IF;
    CREATE TABLE IF NOT EXISTS perdure.migrations (version integer PRIMARY KEY, applied_at timestamptz DEFAULT now());
    INSERT INTO perdure.migrations VALUES ({version}) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        EXECUTE $script${script}$script$;
    END IF;
END $migrate$;
"""


async def migrate(pool: Pool, *, observer: bool) -> None:
    warned = False
    while True:
        async with pool.connection() as connection:
            schema = await _read_schema(connection)
        scripts = migrations.pending("postgres", schema, WHERE, observer=observer)
        if not scripts:
            return
        steps = [MIGRATE.format(version=version, script=script) for version, script in scripts.items()]
        try:
            async with pool.connection(timed=False) as connection:
                await connection.execute(LIMITS + "".join(steps))
        except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
            if not warned:
                logger.warning("The migration to schema version %s is waiting for another session.", max(scripts))
                warned = True
            await asyncio.sleep(RETRY_PAUSE)


async def _read_schema(connection: Connection) -> Schema:
    listed = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'perdure'")
    tables = {name for (name,) in listed}
    if "migrations" not in tables:
        return Schema(version=0, oldest=0)
    version = await connection.fetchval("SELECT coalesce(max(version), 0) FROM perdure.migrations")
    if version < 2:
        return Schema(version, oldest=version)
    return Schema(version, oldest=await connection.fetchval("SELECT oldest FROM perdure.compatibility"))
