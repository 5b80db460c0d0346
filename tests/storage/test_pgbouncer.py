"""The Postgres store behind a real PgBouncer."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

from perdure.storage import StoreError, open_store
from tests.storage.owner import owner_process
from tests.storage.writes import PATIENCE, A, chunks, hear, kept, write
from tests.support.ports import free_port, is_open
from tests.support.postgres import unprivileged
from tests.support.programs import missing


@contextmanager
def pgbouncer(postgres, mode):
    """The URL of a new database, through a pooler."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        missing("PgBouncer", "apt install pgbouncer, or brew install pgbouncer")
    port = free_port()
    config = postgres.folder / f"pgbouncer-{port}.ini"
    config.write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
        f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = {mode}\n"
    )
    config.chmod(0o644)
    with subprocess.Popen([program, "-q", config], **unprivileged()) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not is_open(port):
                assert time.monotonic() < deadline
                time.sleep(0.02)
            yield postgres.create_database().replace(f":{postgres.port}/", f":{port}/")
        finally:
            process.kill()


async def test_session_mode_carries_takeovers_and_hints(postgres):
    with pgbouncer(postgres, "session") as url, owner_process(url) as process:
        async with open_store(url) as heir, open_store(url) as viewer:
            assert await heir.claim({A: 0}) == {}
            process.kill()
            await hear(heir, "orphans")
            await hear(viewer, "orphans")
            claim = (await heir.claim({A: 0}))[A]
            assert claim.rows == kept(1) + chunks(2)
            await write(heir, A, claim.epoch, chunks(3))
            await hear(viewer, "changed")


async def test_transaction_mode_is_refused(postgres):
    with pgbouncer(postgres, "transaction") as url, pytest.raises(StoreError, match="pool_mode = session"):
        async with open_store(url):
            pass
