"""The SQLite file: who may open it, and what stays in it."""

import sqlite3
import time
from contextlib import closing

import pytest
import trio

from perdure.core.log import Append, Row
from perdure.storage import StoreError, StoreUnavailable, Write, open_store
from perdure.storage.sqlite import journal
from tests.storage.owner import owner_process
from tests.storage.writes import PATIENCE, A, B, begin, chunks, kept, log, own, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a store?.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


async def refusal(url, **options):
    with pytest.raises(StoreError) as raised:
        async with open_store(url, **options):
            pass
    return str(raised.value)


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
        with closing(sqlite3.connect(path)) as database:
            newer = "PRAGMA user_version = 999; UPDATE compatibility SET oldest = 999"
            database.executescript(newer if kind == "newer" else "CREATE TABLE orders (id)")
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
        run = store._logs._database.run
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


async def test_a_cleared_conversation_leaves_no_text_on_disk(path, url):
    async with open_store(url) as store:
        epoch = await begin(store)
        await write(store, A, epoch, [Row(2, True, b"private" * 2000)], status="idle")
        await write(store, A, epoch, [Row(3, False, b"private")])
        assert b"private" in b"".join(files(path).values())
        await write(store, A, epoch, kept(4), status="empty", drops=[(0, 4)])
        assert b"private" not in b"".join(files(path).values())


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
