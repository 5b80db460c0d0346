"""Makes the files in `b34ac35/` from that commit. The tests need only the files.

git worktree add ../released b34ac35 && uv sync --project ../released
../released/.venv/bin/python -m tests.releases.make
"""

import importlib
import json
import lzma
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import trio

import perdure.core
from perdure.adapters import Runtime
from tests.releases import stores
from tests.releases.agents import VOCABULARIES, Shop
from tests.releases.stores import FOLDER, RELEASE
from tests.support.postgres import Postgres

CHECKOUT = Path(perdure.core.__file__).resolve().parents[1]
NOT_PYTHON = {"perdure.db", "perdure.migrations"}  # the default file, and a Postgres table
DOCUMENTED_MODULES = [
    "perdure.adapters",
    "perdure.adapters.models",
    "perdure.core",
    "perdure.core.commands",
    "perdure.core.events",
    "perdure.storage",
]


def main():
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=CHECKOUT, text=True).strip()
    if commit != RELEASE:
        sys.exit(f"This interpreter has Perdure at {commit}. Use that of a clean checkout of {RELEASE}.")
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "samples").mkdir(parents=True)
    pages = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
    freeze_samples(pages)
    freeze_names("\n".join(page.read_text() for page in pages))
    make_sqlite()
    make_postgres()


def freeze_samples(pages):
    """As `.txt`, so that no formatter or rename touches them."""
    for page in pages:
        for number, sample in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1):
            (FOLDER / "samples" / f"{page.stem}-{number}.txt").write_text(sample)
    shutil.copy(CHECKOUT / "examples" / "bare_core.py", FOLDER / "samples" / "bare_core.txt")


def freeze_names(docs):
    """Each dotted name in the docs, and each member of a documented module that they put in backticks."""
    names = set(re.findall(r"\bperdure(?:\.\w+)+", docs)) - NOT_PYTHON
    quoted = set(re.findall(r"`@?(\w+)", docs))
    for path in DOCUMENTED_MODULES:
        module = importlib.import_module(path)
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == path]
        names |= {f"{path}.{name}" for name in getattr(module, "__all__", defined) if name in quoted}
    (FOLDER / "names.txt").write_text("".join(f"{name}\n" for name in sorted(names)))


def make_sqlite():
    with tempfile.TemporaryDirectory() as written, tempfile.TemporaryDirectory() as restored:
        done = play(f"sqlite:///{written}/store.db")
        with tarfile.open(FOLDER / "sqlite.tar.xz", "w:xz") as archive:
            for file in sorted(Path(written).iterdir()):
                archive.add(file, file.name)
        assert unfiled_rows(f"{written}/store.db"), "some rows must be in the journal alone"
        record("sqlite", done, stores.restore_sqlite(Path(restored)))


def unfiled_rows(path):
    with closing(sqlite3.connect(path)) as database:
        filed = dict(database.execute("SELECT id, filed FROM conversations"))
        entries = database.execute("SELECT position, entry FROM journal").fetchall()
    count = 0
    for position, entry in entries:
        count += sum(len(rows) for id, rows in msgspec.msgpack.decode(entry) if position > filed[id])
    print(f"{count} rows are in the journal alone")
    return count


def make_postgres():
    with Postgres() as postgres:
        url = postgres.create_database()
        done = play(url)
        dump = subprocess.check_output([postgres.binaries / "pg_dump", "--no-owner", url])
        # Only the latest releases of psql know these two commands.
        dump = re.sub(rb"^\\(un)?restrict .*\n", b"", dump, flags=re.M)
        (FOLDER / "postgres.sql.xz").write_bytes(lzma.compress(dump))
        record("postgres", done, stores.restore_postgres(postgres))


def play(url):
    """Have a process write the scenes and be killed. Returns its requests and its effects."""
    process = subprocess.run([sys.executable, "-m", "tests.releases.scenes", url], stdout=subprocess.PIPE, timeout=120)
    assert process.returncode == -signal.SIGKILL
    return json.loads(process.stdout)


def record(kind, done, url):
    """Store what was done, with what the release reads from a restored copy once the cut turns have ended."""
    agents = [agent for vocabulary in VOCABULARIES for agent in Shop().agents(vocabulary, vocabulary)]
    read = {agent: {} for agent in done["requests"]}

    async def read_all():
        async with Runtime(agents, url, lease=1) as runtime:
            for agent, conversations in done["requests"].items():
                for name, requests in conversations.items():
                    chat = runtime.chat(agent, name)
                    if requests:
                        await chat.result(requests[-1])
                    read[agent][name] = await stores.read(chat, requests)

    trio.run(read_all)
    (FOLDER / f"{kind}.json.xz").write_bytes(lzma.compress(json.dumps(done | {"read": read}).encode()))


if __name__ == "__main__":
    main()
