"""Connections to Postgres: opening and pooling them, and what their failures mean. Runs on asyncio."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import asyncpg

from perdure.storage.migrations import known_version
from perdure.storage.postgres.address import Address
from perdure.storage.store import StoreError, StoreUnavailable

Connection: TypeAlias = "asyncpg.Connection[Any]"

FAILURES = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

# SQLSTATE classes: connection, rollback (deadlock), resources (full disk), operator (shutdown), system (I/O);
# then a lock timeout, and a standby that is not yet promoted.
PASSING = ("08", "40", "53", "57", "58", "55P03", "25006")
WRONG_VERSION = "PD001"
"""The SQLSTATE with which the schema refuses a migration or an older program. Its message is meant for the user."""
QUOTABLE = ("`ssl", "root certificate", "direct TLS", "target_session_attrs", "Unsupported TLS")
"""How those of asyncpg's complaints about a URL begin that cannot hold a piece of the password."""

# Set after connecting, since PgBouncer refuses start-up parameters. Plans are cached while the tables are still
# small, so the planner is left no choice but the indexes.
SETTINGS = """
SET default_transaction_isolation = 'read committed';
SET client_min_messages = error;
SET plan_cache_mode = force_generic_plan;
SET jit = off;
SET enable_seqscan = off;
SET enable_bitmapscan = off;
SET enable_hashjoin = off;
SET enable_mergejoin = off;
SET max_parallel_workers_per_gather = 0;
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
SELECT set_config('application_name', 'perdure', false) WHERE current_setting('application_name') = '';
"""


def explain(error: Exception) -> StoreError | StoreUnavailable:
    if isinstance(error, asyncpg.PostgresError) and error.sqlstate == WRONG_VERSION:
        return StoreError(str(error))
    if isinstance(error, asyncpg.PostgresError) and not (error.sqlstate or "").startswith(PASSING):
        # Only the first line: the details may quote a row.
        return StoreError(f"Postgres refused: {str(error).splitlines()[0]} (SQLSTATE {error.sqlstate}).")
    reason = "it did not answer in time" if isinstance(error, TimeoutError) else str(error).partition("\n")[0]
    return StoreUnavailable(f"Postgres is unavailable: {reason or type(error).__name__}")


def distrust(error: ssl.SSLCertVerificationError) -> StoreError:
    """For the first connection. A node that was running waits instead, as the server may be changing certificates."""
    return StoreError(
        f"The certificate of the Postgres server was refused: {error.verify_message.rstrip('.')}. "
        "Check the URL's host. If the server has a certificate authority of its own, name its file with sslrootcert=."
    )


async def connect(address: Address, **options: Any) -> Connection:
    try:
        connection: Connection = await asyncpg.connect(address.url, timeout=address.timeout, ssl=address.tls, **options)
        return connection
    except OSError:
        raise
    except asyncpg.UndefinedObjectError as error:  # the server took a parameter for a setting, and has none such
        raise StoreError(f"Postgres refused: {error}. Remove it from the store URL.") from None
    except asyncpg.ClientConfigurationError as error:
        if str(error).startswith(QUOTABLE):
            raise StoreError(f"The Postgres URL cannot be used: {error}") from None
    except (ValueError, IndexError):
        pass  # its text may quote the password, so it is not chained
    raise StoreError(
        "The Postgres URL is not valid. Write postgresql://user:password@host:port/database, "
        "and percent-encode any of @ : / ? # in the password."
    )


async def open_session(address: Address, settings: str = "", *, check: bool = False) -> Connection:
    """With `check`, first make sure that the session is ours alone."""
    connection = await connect(address, max_cached_statement_lifetime=0)
    try:
        if check and not await _is_direct(connection):
            await _refuse_shared_sessions(address)
        await connection.execute(f"SET perdure.version = {known_version('postgres')}; {SETTINGS} {settings}")
    except BaseException:
        connection.terminate()
        raise
    return connection


async def _is_direct(connection: Connection) -> bool:
    """A pooler makes up the process id that it greets with. This prepares no statement, which would outlast us."""
    return await connection.execute(f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}") == "SELECT 1"


async def _refuse_shared_sessions(address: Address) -> None:
    """A pooler in transaction mode would hand our locks, settings and notifications to other clients."""
    probes = [await connect(address, statement_cache_size=0)]
    try:
        probes.append(await connect(address, statement_cache_size=0))
        pids = [await probe.fetchval("SELECT pg_backend_pid()") for probe in probes * 4]
        if pids[0] == pids[1] or pids != pids[:2] * 4:
            raise StoreError(
                "This Postgres URL leads to a pooler that shares sessions, such as PgBouncer with pool_mode = "
                "transaction. Perdure needs sessions of its own: connect directly, or use pool_mode = session."
            )
    finally:
        for probe in probes:
            await probe.close()


class Pool:
    """Up to `size` connections, opened on demand. A call that takes longer than `patience` seconds fails."""

    def __init__(self, address: Address, size: int, patience: float) -> None:
        self._address = address
        self._patience = patience
        self._slots = asyncio.Semaphore(size)
        self._idle: list[Connection] = []

    @asynccontextmanager
    async def connection(self, *, timed: bool = True) -> AsyncIterator[Connection]:
        async with asyncio.timeout(self._patience) as timeout, self._slots:
            while self._idle and self._idle[-1].is_closed():
                self._idle.pop()
            connection = self._idle.pop() if self._idle else await open_session(self._address)
            if not timed:
                timeout.reschedule(None)
            try:
                yield connection
            except BaseException:
                connection.terminate()
                raise
            self._idle.append(connection)

    async def open_one(self, *, check: bool = False) -> None:
        async with asyncio.timeout(self._patience):
            self._idle.append(await open_session(self._address, check=check))

    async def fetch(self, sql: str, *arguments: object) -> list[Any]:
        async with self.connection() as connection:
            return await connection.fetch(sql, *arguments)

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().terminate()
