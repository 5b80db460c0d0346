"""Many nodes on one Postgres, and what happens when a node, a link or the database fails."""

import asyncio
import json
import os
import random
import signal
from contextlib import AsyncExitStack, closing

import asyncpg
import pytest
import trio

from perdure.core.log import Append, Mark
from perdure.storage import StoreError, StoreUnavailable, Write, bulletin, open_store
from perdure.storage.postgres import address, statements
from perdure.storage.postgres.connections import open_session
from tests.storage.owner import owner_process
from tests.storage.proxy import Proxy
from tests.storage.tables import VERSION
from tests.storage.writes import PATIENCE, A, B, begin, chunks, eventually, hear, kept, log, own, write

FOREVER = 3600
WAITING = "SELECT count(*) FROM pg_locks WHERE NOT granted"


@pytest.fixture
def url(postgres):
    return postgres.create_database()


@pytest.fixture
def proxy(postgres, url):
    with closing(Proxy(url, postgres.port)) as proxy:
        yield proxy


@pytest.fixture
def no_polling(monkeypatch):
    monkeypatch.setattr(bulletin, "PAUSE", FOREVER)


async def settle(*stores):
    """Use up the survey that a node makes when it starts."""
    for store in stores:
        with trio.move_on_after(0.1):
            await store.news(["agent"])


async def test_a_conversation_moves_only_when_released_or_closed(url, no_polling):
    async with open_store(url) as other:
        async with open_store(url) as owner:
            epochs = {key: await begin(owner, key) for key in (A, B)}
            await settle(other)
            assert await other.claim({A: 0, B: 0}) == {}
            await owner.release({A: epochs[A]})
            assert (await hear(other, "orphans")).orphans == {A}
            assert await own(other) > epochs[A]
        assert (await hear(other, "orphans", B)).orphans == {B}
        assert await own(other, B) > epochs[B]


async def test_the_release_of_a_due_conversation_prompts_the_others(url, no_polling):
    async with open_store(url) as owner, open_store(url) as other:
        epoch = await own(owner)
        await write(owner, A, epoch, kept(1), status="idle", due=1.0)
        await settle(other)
        assert await other.unserved([]) == {}
        await owner.release({A: epoch})
        await hear(other, "orphans")


async def test_other_nodes_hear_of_every_conversation_in_a_large_commit(url):
    keys = {("agent", f"对话 {number:040}") for number in range(1000)}
    async with open_store(url) as owner, open_store(url) as other:
        await settle(other)
        claims = await owner.claim(dict.fromkeys([*keys, ("stranger", "a")], 0))
        await owner.commit([Write(key, claim.epoch, Append(kept(1))) for key, claim in claims.items()])
        heard = set()
        with trio.fail_after(PATIENCE):
            while not heard >= keys:
                heard |= (await other.news(["agent"])).changed
        assert heard == keys


async def test_a_post_wakes_an_owner_on_another_node(url, no_polling):
    async with open_store(url) as owner, open_store(url) as other:
        await own(owner)
        await settle(owner)
        await other.post(A, "id", b"input")
        await hear(owner, "mail")


async def test_mail_arrives_though_its_notification_is_lost(postgres, url):
    async with open_store(url) as owner:
        await own(owner)
        await settle(owner)
        postgres.sql(url, "INSERT INTO perdure.inbox (agent, name, id, body) VALUES ('agent', 'a', 'id', '')")
        await hear(owner, "mail")


async def test_a_killed_node_loses_its_conversations_without_waiting_for_its_lease(url, no_polling):
    async with open_store(url, lease=FOREVER) as other:
        with owner_process(url, FOREVER) as process:
            await settle(other)
            assert await other.claim({A: 0}) == {}
            process.kill()
            assert (await hear(other, "orphans")).orphans == {A, B}
            assert (await other.claim({A: 0}))[A].rows == kept(1) + chunks(2)


async def test_a_frozen_node_loses_what_was_taken_and_keeps_the_rest(url):
    async with open_store(url) as other:
        with owner_process(url, lease=0.3) as process:
            process.send_signal(signal.SIGSTOP)
            await hear(other, "orphans")
            await own(other, A)
            process.send_signal(signal.SIGCONT)
            output, _ = await trio.to_thread.run_sync(process.communicate, "\n")
        assert output == "False True\n"
        assert await other.read({A: 2, B: 2}) == {B: chunks(3)}


async def test_a_live_node_renews_its_lease(url):
    async with open_store(url, lease=0.6) as owner, open_store(url) as other:
        await begin(owner)
        with trio.move_on_after(1.2):
            pytest.fail(f"unexpected {await hear(other, 'orphans')}")


async def test_a_node_cut_off_inside_a_commit_times_out_and_blocks_no_takeover(url, proxy):
    async def stalled_write():
        with pytest.raises(StoreUnavailable, match="in time"):
            await write(owner, A, epoch, kept(2), status="waiting")

    async with open_store(proxy.url, lease=0.3) as owner, open_store(url) as other, trio.open_nursery() as nursery:
        epoch = await begin(owner)
        proxy.trap(b"kept 2", "stall")
        nursery.start_soon(stalled_write)
        await trio.to_thread.run_sync(proxy.sprung.wait, PATIENCE)
        await hear(other, "orphans")
        assert (await other.claim({A: 0}))[A].rows == kept(1)


def race(url, statement, call):
    """Commit a transaction that ran `statement` only once `call` is waiting for its locks."""

    async def main():
        rival = await asyncpg.connect(url)
        watcher = await asyncpg.connect(url)
        async with open_store(url) as store:
            epoch = await begin(store)
            async with rival.transaction():
                await rival.execute(f"SET perdure.version = {VERSION}; {statement}")
                waiting = asyncio.create_task(call(store, epoch))
                await eventually(lambda: watcher.fetchval(WAITING))
            result = await waiting, await log(store)
        await asyncio.gather(rival.close(), watcher.close())
        return result

    return asyncio.run(main())


def test_an_append_that_races_a_takeover_is_refused(url):
    takeover = "SELECT perdure.claim(1, 1000, '{agent}', '{a}', '{0}')"
    assert race(url, takeover, lambda store, epoch: write(store, A, epoch, chunks(2))) == (False, kept(1))


def test_a_claim_includes_the_append_that_it_waited_for(url):
    append = "SELECT perdure.commit(1, 1000, '{1}', '{1}', '{2}', '{f}', '{1}', '{7}', 'chunk 2', '[]')"
    claims, rows = race(url, append, lambda store, _: store.claim({A: 0}))
    assert claims[A].rows == rows == kept(1) + chunks(2)


async def test_overlapping_claims_and_commits_never_deadlock_or_share_an_owner(url):
    keys = [("agent", f"{number}") for number in range(60)]
    written = []

    async def work(store, dice):
        for _ in range(15):
            claims = await store.claim(dict.fromkeys(dice.sample(keys, 40), 0))
            group = [Write(key, c.epoch, Append(kept(len(c.rows) + 1), status="idle")) for key, c in claims.items()]
            assert await store.commit(group) == set()
            written.extend(group)
            await store.release({key: claim.epoch for key, claim in claims.items()})

    async with AsyncExitStack() as stack:
        stores = [await stack.enter_async_context(open_store(url)) for _ in range(3)]
        async with trio.open_nursery() as nursery:
            for seed, store in enumerate(stores):
                nursery.start_soon(work, store, random.Random(seed))
        assert sum(map(len, (await stores[0].read(dict.fromkeys(keys, 0))).values())) == len(written) > 0


async def test_a_commit_whose_answer_was_lost_is_applied_once(proxy):
    async with open_store(proxy.url) as store:
        epoch = await begin(store)
        proxy.trap(b"chunk 2", "lose answer")
        with pytest.raises(StoreUnavailable):
            await write(store, A, epoch, chunks(2, 3))
        assert await log(store) == kept(1) + chunks(2, 3)
        assert await write(store, A, epoch, chunks(2, 3))
        assert await log(store) == kept(1) + chunks(2, 3)


@pytest.mark.parametrize(("marker", "rows"), [(b"chunk 2", chunks(2)), (b"waiting", [])])
async def test_a_first_copy_that_lands_late_changes_nothing(proxy, marker, rows):
    status = None if rows else "waiting"
    async with open_store(proxy.url) as store:
        epoch = await begin(store)
        proxy.trap(marker, "delay")
        with pytest.raises(StoreUnavailable):
            await write(store, A, epoch, rows, status=status)
        await write(store, A, epoch, rows, status=status)
        await write(store, A, epoch, ([] if rows else chunks(2)) + kept(3), drops=[(2, 3)], status="idle")
        proxy.deliver()
        assert await log(store) == kept(1, 3)
        assert [overview.status for overview in await store.conversations(None)] == ["idle"]


async def test_a_claim_that_lands_late_does_not_fence_its_repeat(proxy):
    key = ("agent", "late")
    async with open_store(proxy.url) as store:
        await own(store)
        proxy.trap(b"late", "delay")
        with pytest.raises(StoreUnavailable):
            await own(store, key)
        epoch = await own(store, key)
        proxy.deliver()
        assert await write(store, key, epoch, kept(1))


async def test_a_claim_whose_answer_was_lost_leaves_an_orphan(proxy):
    key = ("agent", "unheard")
    async with open_store(proxy.url) as store:
        await store.release({key: await begin(store, key)})
        proxy.trap(b"unheard", "lose answer")
        with pytest.raises(StoreUnavailable):
            await own(store, key)
        await hear(store, "orphans", key)


def crash_a_backend(postgres, url):
    pid = postgres.sql(url, "SELECT max(pid) FROM pg_stat_activity WHERE datname = current_database() "
                            "AND application_name = 'perdure'")  # fmt: skip
    os.kill(int(pid), signal.SIGKILL)


@pytest.mark.parametrize("fault", ["fast", "immediate", "backend crash"])
async def test_owners_keep_their_conversations_and_commits_through_a_restart(postgres, url, proxy, fault):
    async def newcomer_claims():
        async with open_store(url) as newcomer:
            await trio.sleep(0.15)
            return [await newcomer.claim({A: 0})]

    postgres.sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    async with open_store(proxy.url, lease=60) as owner:
        epoch = await begin(owner)
        proxy.refusing = True
        if fault == "backend crash":
            crash_a_backend(postgres, url)
            await trio.sleep(0.1)
        else:
            postgres.restart(fault)
        assert await eventually(newcomer_claims) == [{}]
        proxy.refusing = False
        assert await eventually(lambda: write(owner, A, epoch, chunks(2)))
        assert await log(owner) == kept(1) + chunks(2)


async def test_an_owner_that_does_not_return_after_a_restart_loses_its_lease(postgres, url):
    async with open_store(url, lease=0.5) as other:
        with owner_process(url, lease=0.5) as process:
            postgres.stop()
            process.kill()
            with pytest.raises(StoreUnavailable):
                await log(other)
            postgres.start()
            await hear(other, "orphans")


async def test_a_node_that_lost_its_connections_comes_back_for_what_is_left(postgres, url, proxy):
    async def both_enrolled():
        return postgres.sql(url, "SELECT count(*) FROM perdure.nodes") == "2"

    async with open_store(proxy.url) as owner, open_store(url) as other:
        epochs = {key: await begin(owner, key) for key in (A, B)}
        proxy.refusing = True
        proxy.cut()
        await hear(other, "orphans")
        await own(other, A)
        proxy.refusing = False
        await eventually(both_enrolled)
        assert await other.claim({B: 0}) == {}
        assert await owner.commit([Write(key, epoch, Append(chunks(2))) for key, epoch in epochs.items()]) == {A}


async def test_a_write_that_does_not_follow_on_from_the_log_is_stale(url):
    async with open_store(url) as store:
        epochs = {key: await begin(store, key) for key in (A, B)}
        group = [Write(A, epochs[A], Append(chunks(3, 4), status="idle")), Write(B, epochs[B], Append(chunks(2, 3)))]
        assert await store.commit(group) == {A}
        assert await store.read({A: 0, B: 0}) == {A: kept(1), B: kept(1) + chunks(2, 3)}
        await hear(store, "orphans")


@pytest.mark.parametrize("fence", [True, False], ids=["as shipped", "with the fence removed"])
async def test_only_the_fence_in_the_commit_function_stops_a_displaced_owner(postgres, url, fence):
    async with open_store(url) as owner, open_store(url) as heir:
        epoch = await begin(owner)
        if not fence:
            source = postgres.sql(url, "SELECT pg_get_functiondef('perdure.commit'::regproc)")
            postgres.sql(url, source.replace("AND c.epoch = w.epoch AND c.owner = node", ""))
        postgres.sql(url, "UPDATE perdure.conversations SET owner = NULL")
        await own(heir)
        assert await write(owner, A, epoch, chunks(2)) is not fence
        assert await log(heir) == kept(1) + ([] if fence else chunks(2))


async def test_an_outage_longer_than_the_lease_whose_links_heal_apart_moves_nothing(postgres, url, proxy):
    async def until_reachable(store, wanted):
        with trio.fail_after(PATIENCE):
            while store.reachable != wanted:
                await trio.sleep(0.01)

    with closing(Proxy(url, postgres.port)) as late:
        async with open_store(proxy.url, lease=1.5) as other, open_store(late.url, lease=1.5) as owner:
            await begin(owner)
            proxy.silent = late.silent = True
            for store in (other, owner):
                await until_reachable(store, False)
            await trio.sleep(0.1)
            proxy.silent = False
            await until_reachable(other, True)
            await trio.sleep(0.2)
            assert await other.claim({A: 0}) == {}
            await hear(other, "orphans")  # the grace is one lease
            late.silent = False


def test_a_node_whose_enrolment_has_not_committed_is_not_taken_for_a_dead_one(postgres, url):
    async def scene():
        async with open_store(url):
            pass
        joining = await asyncpg.connect(url, server_settings={"perdure.version": "99"})
        await joining.execute("BEGIN; SELECT perdure.enrol(NULL, 1, 10)")
        postgres.sql(url, "SELECT perdure.evict()")
        await joining.execute("COMMIT")
        assert await joining.fetchval("SELECT count(*) FROM perdure.nodes WHERE beacon = 1") == 1
        await joining.close()

    asyncio.run(scene())


async def test_nodes_that_start_together_migrate_once(postgres, url):
    async def start(number):
        async with open_store(url) as store:
            await begin(store, ("agent", f"{number}"))

    async with trio.open_nursery() as nursery:
        for number in range(6):
            nursery.start_soon(start, number)
    assert postgres.sql(url, "SELECT count(*) FROM perdure.conversations") == "6"


@pytest.mark.parametrize("analysed", [False, True])
def test_finding_work_marks_lists_and_usage_does_not_read_a_whole_table(postgres, url, analysed):
    async def pages_read(session, statement, *arguments):
        [plan] = json.loads(await session.fetchval(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}", *arguments))
        assert plan["Plan"]["Actual Rows"] > 0
        return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]

    async def main():
        async with open_store(url) as store:
            marks = [Mark(f"{number}", 1) for number in range(50_000)]
            await write(store, A, await own(store), kept(1), marks=marks, due=1.0)
        postgres.sql(
            url,
            "INSERT INTO perdure.conversations (agent, name, status, due_at, belongs_to) "
            "SELECT 'agent', n, 'idle', nullif(n % 2, 0) * 1e10, n / 100 FROM generate_series(1, 50000) n;"
            "INSERT INTO perdure.usage OVERRIDING SYSTEM VALUE "
            "SELECT n, 'agent', n / 100, n, 'model', false, 1, 1, 1, 1, 1 FROM generate_series(1, 50000) n",
        )
        if analysed:
            postgres.sql(url, "ANALYZE")
        session = await open_session(address.parse(url))
        pages = [
            await pages_read(session, statements.SURVEY, 0, ["agent"], "{}", 2.0, 1000),
            await pages_read(session, statements.UNSERVED, [], 2.0),
            await pages_read(session, statements.FIND, *A, [b"777".hex()], [b"777".hex()]),
            await pages_read(session, statements.BELONGING_TO, "7", "", "", 10),
        ]
        for owner in ("7", None):
            whose = statements.whose(owner)
            pages.append(await pages_read(session, statements.RECENT.format(whose=whose), owner, "agent", 1e10, "", 10))
            pages.append(await pages_read(session, statements.USAGE.format(whose=whose), owner, "agent", 700, 800))
        await session.close()
        return pages

    assert max(asyncio.run(main())) < 50


async def test_an_observer_is_no_node(postgres, url):
    async with open_store(url), open_store(url, observer=True):
        assert postgres.sql(url, "SELECT count(*) FROM perdure.nodes") == "1"


@pytest.mark.parametrize("ending", ["close", "cancel"])
def test_a_commit_in_flight_on_asyncio_ends_with_its_store_or_its_caller(proxy, ending):
    async def commit(store, epoch):
        with pytest.raises(StoreError, match="closed"):
            await write(store, A, epoch, chunks(2))
        return asyncio.current_task().cancelling()

    async def main():
        async with open_store(proxy.url) as store:
            epoch = await begin(store)
            proxy.trap(chunks(2)[0].body, "stall")
            caller = asyncio.create_task(commit(store, epoch))
            assert await asyncio.to_thread(proxy.sprung.wait, PATIENCE)
            proxy.silent = False
            if ending == "cancel":
                caller.cancel()
                await asyncio.wait([caller])
                assert caller.cancelled()
        if ending == "close":
            assert await caller == 0

    asyncio.run(main())
