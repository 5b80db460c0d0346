"""Bringing the `perdure` schema up to date."""

from perdure.storage import migrations
from perdure.storage.postgres.connections import Connection

WHERE = "This Postgres database"

# One block, so one statement: nodes that start together take turns, and a frozen one cannot keep the lock.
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
END $migrate$
"""


async def migrate(connection: Connection, observer: bool) -> None:
    while True:
        version = 0
        if await connection.fetchval(
            "SELECT true FROM pg_tables WHERE (schemaname, tablename) = ('perdure', 'migrations')"
        ):
            version = await connection.fetchval("SELECT coalesce(max(version), 0) FROM perdure.migrations")
        scripts = migrations.pending("postgres", version, WHERE, observer=observer)
        if not scripts:
            return
        await connection.execute(MIGRATE.format(version=version + 1, script=scripts[0]))
