"""The SQLite file: who may open it, and what stays in it."""

import random
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path

import pytest
import trio

from perdure.core.log import Append, Mark, Row
from perdure.storage import StoreUnavailable, Write, open_store
from perdure.storage.sqlite import database, journal
from perdure.storage.sqlite.thread import StoreThread
from tests.storage.owner import owner_process
from tests.storage.writes import PATIENCE, A, B, begin, chunks, hear, kept, log, own, refusal, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a store?.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


def files(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


async def test_one_process_holds_the_file_until_it_is_killed(path, url):
    link = path.with_name("link.db")
    link.symlink_to(path)
    with owner_process(url) as process:
        assert "another Perdure process" in await refusal(url)
        assert "another Perdure process" in await refusal(f"sqlite:///{link}")
        process.kill()
        process.wait()
        async with open_store(url) as store:
            assert (await store.news(["agent"])).orphans == {A, B}
            assert await log(store) == kept(1) + chunks(2)


async def test_a_refused_second_opening_does_not_free_the_lock(url):
    async with open_store(url):
        assert "another Perdure process" in await refusal(url)
        with pytest.raises(AssertionError), owner_process(url):
            pass


async def test_a_relative_path_makes_private_files_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with open_store("sqlite:///store.db") as store:
        await begin(store)
        modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["store.db", "store.db-wal", "store.db-shm", "store.db-lock"], 0o600)
    assert "missing" in await refusal("sqlite:///missing/store.db")


@pytest.mark.parametrize(
    ("kind", "message"), [("text", "not a database"), ("foreign", "another program"), ("newer", "Upgrade Perdure")]
)
async def test_a_file_that_cannot_be_used_is_left_untouched(path, url, kind, message):
    if kind == "text":
        path.write_text("These are somebody's notes.\n" * 10)
    else:
        if kind == "newer":
            async with open_store(url):
                pass
        with closing(sqlite3.connect(path)) as connection:
            newer = "PRAGMA user_version = 999; UPDATE compatibility SET oldest = 999"
            connection.executescript(newer if kind == "newer" else "CREATE TABLE orders (id)")
    before = files(path)
    assert message in await refusal(url)
    assert message in await refusal(url, observer=True)
    assert files(path) == before


async def test_an_observer_leaves_no_trace(path, url):
    await refusal(url, observer=True)
    assert files(path) == {}
    async with open_store(url) as store:
        await begin(store)
    before = files(path)
    async with open_store(url, observer=True) as observer:
        assert await log(observer) == kept(1)
    assert files(path) == before


async def test_a_full_disk_fails_the_whole_commit_until_there_is_room(url):
    async with open_store(url) as store:
        run = store._writer._database.run
        epochs = {key: await begin(store, key) for key in (A, B)}
        large = [Row(2, True, bytes(1 << 20))]
        group = [Write(A, epochs[A], Append(chunks(2))), Write(B, epochs[B], Append(large, status="idle"))]
        await store._run(lambda: run("PRAGMA max_page_count = 1"))  # gives the error that a full disk does
        with pytest.raises(StoreUnavailable, match="full"):
            await store.commit(group)
        assert await store.read({A: 1, B: 1}) == {}
        await store._run(lambda: run("PRAGMA max_page_count = 100000"))
        await store.commit(group)
        assert await store.read({A: 1, B: 1}) == {A: chunks(2), B: large}


def on_disk(path):
    """Another process reads the files, because closing one here would drop this process's locks on it."""
    return subprocess.check_output(["cat", *path.parent.iterdir()])


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("status", ["empty", "running"], ids=["alone", "with another tab's message"])
async def test_a_cleared_conversation_leaves_no_text_on_disk(path, url, monkeypatch, size, status):
    if size == "large":
        monkeypatch.setattr(database, "REBUILD_UP_TO", 0)
    async with open_store(url) as store:
        epoch = await begin(store)
        other = await begin(store, B)
        with_payload = Row(2, True, b'{"file":"%s"}' % (b"private" * 5000))
        await write(store, A, epoch, [with_payload], status="idle", marks=[Mark("private", 2, b"private")])
        await write(store, A, epoch, [Row(3, False, b"private")])
        assert b"private" in on_disk(path)
        clear = Append([Row(4, False, b"private"), *kept(5)], status="empty", drops=[(0, 5)])
        clear.extend(Append(kept(6), status=status))
        await store.commit([Write(A, epoch, clear), Write(B, other, Append(chunks(2)))])
        assert b"private" not in on_disk(path)
        assert await store.read({A: 0, B: 0}) == {A: kept(5, 6), B: kept(1) + chunks(2)}


async def test_a_clear_leaves_no_copy_of_a_row_that_moved_between_pages(path, url):
    dice = random.Random(0)
    keys = [("agent", f"<private {number}>") for number in range(20)]
    texts = {key: key[1].upper().encode() for key in keys}
    async with open_store(url) as store:
        claims = await store.claim(dict.fromkeys(keys, 0))
        for seq in range(1, 101):
            rows = {key: Row(seq, dice.random() < 0.2, texts[key] * dice.randrange(1, 50)) for key in keys}
            await store.commit([Write(key, claims[key].epoch, Append([rows[key]], status="idle")) for key in keys])
        await store.expire(0)
        for key in keys:
            assert texts[key] in on_disk(path)
            await write(store, key, claims[key].epoch, kept(101), drops=[(0, 101)])
            left = on_disk(path).count(texts[key])
            assert left == 0


@pytest.mark.parametrize("restart", [False, True])
async def test_text_that_a_reader_kept_on_disk_goes_once_it_has_finished(path, url, restart):
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        async with AsyncExitStack() as stack:
            store = await stack.enter_async_context(open_store(url))
            epoch = await own(store)
            await write(store, A, epoch, [Row(1, True, b"private")])
            reader.executescript("BEGIN; SELECT count(*) FROM log")
            await write(store, A, epoch, kept(2), drops=[(0, 2)])
            if restart:
                await stack.aclose()
                store = await stack.enter_async_context(open_store(url))
            assert b"private" in on_disk(path)
            reader.execute("COMMIT")
            await store.post(B, "id", b"")
            await hear(store, "orphans", B)
            assert b"private" not in on_disk(path)


MEMORY_KEPT_AFTER_WRITING = """
import sys, trio
from pathlib import Path
from perdure.core.log import Row
from perdure.storage import open_store
from tests.storage.writes import A, own, write

def resident():
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024

async def main():
    async with open_store(sys.argv[1]) as store:
        epoch = await own(store)
        before = resident()
        await write(store, A, epoch, [Row(1, True, b'["%s"]' % (b"a" * 60_000_000))])
        await write(store, A, epoch, [Row(2, False, bytes(60_000_000))])
        await store.post(A, "id", bytes(60_000_000))
        await store.conversations(None)
        print(resident() - before)

trio.run(main)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_values_do_not_stay_in_memory_once_written(url):
    command = [sys.executable, "-c", MEMORY_KEPT_AFTER_WRITING, url]
    assert int(subprocess.check_output(command, cwd=Path(__file__).parents[2])) < 50_000_000


async def test_the_stored_journal_agrees_with_memory_across_filings_and_restarts(url, monkeypatch):
    monkeypatch.setattr(journal, "MOST_ROWS", 2)
    rows = []
    for seqs in (range(1, 12), range(12, 23)):
        async with open_store(url) as store, open_store(url, observer=True) as observer:
            epoch = await own(store)
            for seq in seqs:
                drops = [(seq - 1, seq)] if seq % 7 == 0 else []
                await write(store, A, epoch, chunks(seq), drops=drops)
                rows = (rows[:-1] if drops else rows) + chunks(seq)
                assert await log(observer) == await log(store) == rows


async def test_an_event_loop_that_never_idles_does_not_starve_the_store(url):
    async def spin():
        while True:
            until = time.perf_counter() + 0.001
            while time.perf_counter() < until:
                pass
            await trio.lowlevel.checkpoint()

    async with open_store(url) as store, trio.open_nursery() as nursery:
        nursery.start_soon(spin)
        with trio.fail_after(PATIENCE):
            await write(store, A, await begin(store), chunks(*range(2, 50_000)), status="idle")
            assert len(await log(store)) == 49_999
        nursery.cancel_scope.cancel()


async def test_a_job_that_was_expected_to_be_quick_does_not_hold_up_the_loop():
    thread = StoreThread()
    disk = threading.Event()

    async def answer():
        disk.set()

    for _ in range(20):
        await thread.run(lambda: None, "commit")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(answer)
        assert await thread.run(lambda: disk.wait(PATIENCE), "commit")
    thread.stop()
