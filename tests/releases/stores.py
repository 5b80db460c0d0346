"""The stores that the release wrote: restoring them, and reading a conversation in the form that was recorded."""

import json
import lzma
import subprocess
import tarfile
from functools import cache
from pathlib import Path

RELEASE = "b34ac35"
FOLDER = Path(__file__).parent / RELEASE

CALL_FIELDS = "turn id name arguments state approved decided_by started_at ended_at error late late_output"
RESULT_FIELDS = "agent conversation turn outcome error finish_reason message usage caller fields"


def restore_sqlite(folder):
    """Unpack the file and its write-ahead log, as the kill left them. Returns the store's URL."""
    with tarfile.open(FOLDER / "sqlite.tar.xz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return f"sqlite:///{folder / 'store.db'}"


def restore_postgres(postgres):
    """Load the dump into a new database. Returns the store's URL."""
    url = postgres.create_database()
    dump = lzma.decompress((FOLDER / "postgres.sql.xz").read_bytes())
    command = [postgres.binaries / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", url]
    subprocess.run(command, input=dump, stdout=subprocess.DEVNULL, check=True)
    # The killed node's lease must not depend on how this machine's clock stands to the one that made the dump.
    postgres.sql(url, "UPDATE perdure.nodes SET expires_at = now()")
    return url


@cache
def recorded(kind):
    """What the release did in its "sqlite" or "postgres" store, and what it read back from a restored copy."""
    return json.loads(lzma.decompress((FOLDER / f"{kind}.json.xz").read_bytes()))


async def read(chat, requests):
    """All that the Python API tells of a conversation, as JSON, in the fields that the release had."""
    return {
        "messages": await chat.messages(),
        "archived": await chat.archived(),
        "calls": [_picked(call, CALL_FIELDS) for call in await chat.calls()],
        "results": {request: _result(await chat.result(request)) for request in requests},
    }


def _result(result):
    return _picked(result, RESULT_FIELDS) | {"calls": [_picked(call, CALL_FIELDS) for call in result.calls]}


def _picked(value, fields):
    return {name: getattr(value, name) for name in fields.split()}
