"""What every store promises."""

import asyncio
import itertools
import math
import os
import time

import anyio
import pytest

from perdure.core.log import Append, Mark, Row, Span
from perdure.storage import Found, StoreError, Write, bulletin, open_store
from perdure.storage.store import DUE_AT_ONCE
from tests.storage.writes import A, B, C, begin, chunks, hear, kept, log, own, write


@pytest.fixture(autouse=True)
def short_pause(monkeypatch):
    monkeypatch.setattr(bulletin, "PAUSE", 0.05)


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def any_url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").create_database()
    return "sqlite://" if request.param == "memory" else f"sqlite:///{tmp_path / 'store.db'}"


@pytest.fixture
async def store(any_url):
    async with open_store(any_url) as store:
        yield store


async def test_rows_come_back_in_order_past_a_cursor(store):
    assert await store.read({A: 0}) == await store.read({}) == await store.claim({}) == await store.inbox([]) == {}
    assert await store.commit([]) == set()
    epoch = await begin(store)
    await write(store, A, epoch, chunks(2, 3, 4))
    await write(store, A, epoch, kept(5), drops=[(4, 5)])
    assert await store.read({A: 0, B: 0}) == {A: kept(1) + chunks(2, 3) + kept(5)}
    assert await log(store, after=2) == chunks(3) + kept(5)
    assert await store.read({A: 5}) == {}
    assert (await store.claim({A: 2}))[A].rows == chunks(3) + kept(5)


async def test_a_full_read_skips_chunks_below_the_floor(store):
    epoch = await begin(store)
    await write(store, A, epoch, chunks(2) + kept(3))
    await write(store, A, epoch, chunks(4, 5), floor=4)
    assert await log(store) == (await store.claim({A: 0}))[A].rows == kept(1, 3) + chunks(4, 5)
    assert await log(store, after=1) == chunks(2) + kept(3) + chunks(4, 5)


async def test_a_load_starts_at_the_base_and_the_kept_rows_below_it_stay(store):
    epoch = await begin(store)
    await write(store, A, epoch, chunks(2) + kept(3, 4))
    await write(store, A, epoch, chunks(5) + kept(6), base=4, floor=6)
    await write(store, A, epoch, kept(7) + chunks(8))
    assert await log(store) == (await store.claim({A: 0}))[A].rows == kept(4, 6, 7) + chunks(8)
    assert await log(store, after=2) == kept(3, 4) + chunks(5) + kept(6, 7) + chunks(8)
    assert await store.read_kept(A) == kept(1, 3, 4, 6, 7)
    assert await store.read_kept(B) == []


async def test_marks_are_found_by_span_with_each_row_once(store):
    epoch = await begin(store)
    await write(store, B, await own(store, B), kept(1), marks=[Mark("b", 1, b"another conversation's")])
    await write(store, A, epoch, kept(2, 3))
    names = ["B", "a", "a\0", "b", "é", "\uffff", "😀"]
    marks = [Mark(name, seq, b"\0\xff") for name, seq in zip(names, [4, 3, 3, 1, 2, 2, 4], strict=True)]
    await write(store, A, epoch, kept(4), marks=marks[::-1])
    assert await store.find(A, [Span("", "😀")]) == Found(marks, kept(1, 2, 3, 4))
    assert await store.find(A, [Span("a\0", "b"), Span("a", "b")]) == Found(marks[1:4], kept(1, 3))
    assert await store.find(A, [Span("a", "a"), Span("f", "\uffff")]) == Found([marks[1], *marks[4:6]], kept(2, 3))
    for key, spans in [(A, []), (A, [Span("b", "a")]), (C, [Span("", "z")])]:
        assert await store.find(key, spans) == Found([], [])


async def test_the_last_mark_of_a_name_wins_among_fifty_thousand(store):
    epoch = await begin(store)
    await write(store, A, epoch, [], marks=[Mark("00000", 1, b"an earlier write's")])
    marks = [Mark(f"{number % 30_000:05}", 2, b"%d" % number) for number in range(50_000)]
    await write(store, A, epoch, kept(2), marks=[*marks, Mark("19999", 1)])
    expected = [*marks[30_000:-1], Mark("19999", 1), *marks[20_000:30_000]]
    assert await store.find(A, [Span("0", "9")]) == Found(expected, kept(1, 2))


async def test_a_deletion_takes_the_marks_below_it(store):
    epoch = await begin(store)
    await write(store, B, await own(store, B), kept(1), marks=[Mark("other", 1)])
    await write(store, A, epoch, kept(2), marks=[Mark("old", 1)], base=2)
    await write(store, A, epoch, kept(3, 4), marks=[Mark("just added", 3), Mark("new", 4)], drops=[(0, 4)])
    assert await store.find(A, [Span("a", "z")]) == Found([Mark("new", 4)], kept(4))
    assert await store.find(B, [Span("a", "z")]) == Found([Mark("other", 1)], kept(1))
    assert await log(store) == await store.read_kept(A) == kept(4)


async def test_a_repeated_write_does_not_bring_back_its_marks_base_or_due_time(store):
    epoch = await begin(store)
    first = {"rows": kept(2), "marks": [Mark("name", 2)], "base": 2, "due": 1.0}
    await write(store, A, epoch, **first, status="idle")
    await write(store, A, epoch, kept(3), marks=[Mark("name", 3)], base=3, due=math.inf)
    assert await write(store, A, epoch, **first)
    await store.release({A: epoch})
    assert await store.find(A, [Span("a", "z")]) == Found([Mark("name", 3)], kept(3))
    assert await log(store) == kept(3)
    assert await store.unserved([]) == {}


async def test_a_conversation_is_an_orphan_from_its_due_time_whatever_its_status(store):
    soon = time.time() + 0.3
    dues = {"past": [0.0, None], "soon": [soon], "later": [1.0, soon + 3600], "never": [1.0, math.inf], "held": [1.0]}
    for name, times in dues.items():
        key = ("agent", name)
        epoch = await own(store, key)
        for seq, due in enumerate(times, start=1):
            await write(store, key, epoch, kept(seq), due=due, status="empty")
        if name != "held":
            await store.release({key: epoch})
    news = await hear(store, "orphans", ("agent", "soon"))
    assert time.time() >= soon
    assert news.orphans == {("agent", "past"), ("agent", "soon")}


async def test_of_many_that_are_due_the_longest_due_are_reported(store):
    keys = [("agent", f"c{number}") for number in range(DUE_AT_ONCE + 1)]
    dues = {key: float(place) for place, key in enumerate([("other", "first"), *keys, A], start=1)}
    claims = await store.claim(dict.fromkeys(dues, 0))
    appends = {key: Append(kept(1), due=due, status="running" if key == A else "idle") for key, due in dues.items()}
    await store.commit([Write(key, claims[key].epoch, append) for key, append in appends.items()])
    await store.release({key: claim.epoch for key, claim in claims.items()})
    news = await hear(store, "orphans", A)
    assert news.only_due == set(keys[:DUE_AT_ONCE])
    assert news.orphans == {A, *keys[:DUE_AT_ONCE]}


async def test_orphans_of_other_agents_are_counted(store):
    await store.release({A: await begin(store)})
    await begin(store, ("owned", "a"))
    await store.post(("renamed", "mail only"), "id", b"")
    await store.post(("renamed", "all three"), "id", b"")
    for key, changes in [
        (("renamed", "all three"), {"status": "running", "due": 1.0}),
        (("renamed", "runs"), {"status": "running"}),
        (("owes", "now"), {"status": "idle", "due": 1.0}),
        (("rests", "a"), {"status": "waiting", "due": time.time() + 3600}),
    ]:
        epoch = await own(store, key)
        await write(store, key, epoch, kept(1), **changes)
        await store.release({key: epoch})
    assert await store.unserved(["agent"]) == {"renamed": 3, "owes": 1}


async def test_drops_apply_after_the_rows_are_added(store):
    epoch = await begin(store)
    await write(store, A, epoch, chunks(2, 3, 4))
    await write(store, A, epoch, chunks(5) + kept(6), drops=[(1, 3), (4, 6)])
    assert await log(store) == chunks(3) + kept(6)


async def test_a_stale_write_changes_nothing_and_spares_its_group(store):
    old = await begin(store)
    other = await own(store, B)
    await store.post(A, "id", b"input")
    assert await own(store) > old
    stale = Append(kept(2), status="idle", drops=[(1, 2)], consumed=["id"])
    group = [Write(A, old, stale), Write(B, other, Append(kept(1))), Write(C, 1, Append(kept(1)))]
    assert await store.commit(group) == {A, C}
    assert await store.read({A: 0, B: 0, C: 0}) == {A: kept(1), B: kept(1)}
    assert await store.inbox([A]) == {A: [b"input"]}
    assert [overview.status for overview in await store.conversations(None)] == ["running"]


async def test_a_repeated_write_is_applied_once(store):
    epoch = await begin(store)
    for _ in range(2):
        assert await write(store, A, epoch, chunks(2, 3))
    assert await log(store) == kept(1) + chunks(2, 3)
    for _ in range(2):
        assert await write(store, A, epoch, kept(4), drops=[(1, 4)], status="idle")
    assert await write(store, A, epoch, chunks(2, 3))
    assert await write(store, A, epoch, kept(1), status="running")
    assert await log(store) == kept(4)
    assert [overview.status for overview in await store.conversations(None)] == ["idle"]


async def test_a_write_needs_no_rows(store):
    epoch = await begin(store)
    await write(store, A, epoch, chunks(2))
    await store.post(A, "id", b"input")
    assert await write(store, A, epoch, [], status="waiting", consumed=["id"], drops=[(2, 3)])
    assert not await write(store, A, epoch - 1, [], status="idle")
    await write(store, A, epoch, chunks(2))
    assert (await log(store), await store.inbox([A])) == (kept(1), {})
    assert [overview.status for overview in await store.conversations(None)] == ["waiting"]


async def test_release_fences_the_owner_and_ignores_a_stale_epoch(store):
    old = await own(store)
    epoch = await own(store)
    await store.release({A: old, B: 1})
    assert await write(store, A, epoch, kept(1))
    await store.release({A: epoch})
    assert not await write(store, A, epoch, kept(2))
    assert await own(store) > epoch


async def test_the_inbox_holds_each_id_once_until_it_is_consumed(store):
    for id, body in [("z", b"first"), ("a", b"sec\0nd"), ("z", b"again")]:
        await store.post(A, id, body)
    await store.post(B, "z", b"other")
    claim = (await store.claim({A: 0}))[A]
    assert claim.inbox == [b"first", b"sec\0nd"]
    await write(store, A, claim.epoch, kept(1), consumed=["z", "unknown"])
    assert await store.inbox([A, B, C]) == {A: [b"sec\0nd"], B: [b"other"]}


async def test_mail_and_orphans_are_reported_for_as_long_as_they_last(store):
    await begin(store, A)
    await store.post(A, "id", b"")
    await store.post(B, "id", b"")
    await store.post(("stranger", "b"), "id", b"")
    await store.release({C: await begin(store, C)})
    for key, status in [(("agent", "waits"), "waiting"), (("stranger", "runs"), "running")]:
        epoch = await own(store, key)
        await write(store, key, epoch, kept(1), status=status)
        await store.release({key: epoch})
    for _ in range(2):
        news = await hear(store, "mail")
        assert (news.mail, news.orphans) == ({A}, {B, C})
    for key, claim in (await store.claim({A: 0, B: 0, C: 0})).items():
        await write(store, key, claim.epoch, kept(len(claim.rows) + 1), consumed=["id"])
    with anyio.move_on_after(0.15):
        pytest.fail(f"unexpected {await store.news(['agent'])}")


async def test_a_post_wakes_the_owner_without_polling(store, monkeypatch):
    monkeypatch.setattr(bulletin, "PAUSE", 3600)
    await own(store)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(hear, store, "mail")
        await anyio.sleep(0.05)
        await store.post(A, "id", b"")


async def test_a_cancelled_claim_leaves_an_orphan(store):
    await store.release({A: await begin(store)})
    with anyio.CancelScope() as scope:
        scope.cancel()
        await store.claim({A: 0})
    assert scope.cancelled_caught
    await anyio.sleep(0.05)
    await hear(store, "orphans")


async def test_expiry_takes_only_the_chunks_of_ended_turns(store):
    rows = kept(1) + chunks(2) + kept(3) + chunks(4) + kept(5)
    epochs = {}
    for key, status in [(A, "idle"), (B, "running"), (C, "waiting")]:
        epochs[key] = await own(store, key)
        await write(store, key, epochs[key], rows[:3], status=status, floor=3)
        await write(store, key, epochs[key], rows[3:])
    assert await store.expire(3600) == 0
    assert await store.expire(0) == 4
    assert await store.read({A: 1, B: 1, C: 1}) == {A: kept(3, 5), B: rows[2:], C: rows[2:]}
    assert await store.expire(0) == 0
    await write(store, B, epochs[B], kept(6), status="idle")
    assert await store.expire(0) == 1


async def test_old_chunks_expire_in_a_conversation_that_never_rests(store):
    epoch = await own(store)
    await write(store, A, epoch, kept(1) + chunks(2), status="running", floor=1)
    await write(store, A, epoch, kept(3) + chunks(4), floor=3)
    for seq in itertools.count(5, 2):
        await write(store, A, epoch, kept(seq) + chunks(seq + 1), floor=seq)
        await store.expire(0.3)
        left = await log(store, after=1)
        if chunks(2)[0] not in left:
            break
        assert seq < 500
        await anyio.sleep(0.02)
    assert left[-2:] == kept(seq) + chunks(seq + 1)
    assert [row for row in left if row.kept] == kept(*range(3, seq + 1, 2))
    await store.expire(0)
    assert [row for row in await log(store, after=1) if not row.kept] == chunks(seq + 1)


async def test_conversations_are_listed_in_pages(store):
    keys = [("a", "B"), ("a", "a"), ("a", "a b"), ("a", "é"), ("b", "1"), ("c", "对话")]
    for key in reversed(keys):
        await begin(store, key)
    await own(store, ("a", "never used"))
    await write(store, ("a", "cleared"), await begin(store, ("a", "cleared")), kept(2), status="empty")

    async def page(agent, **options):
        return [(overview.agent, overview.name) for overview in await store.conversations(agent, **options)]

    assert await page(None) == keys
    assert await page(None, after=keys[1], limit=3) == keys[2:5]
    assert await page("a", after=keys[1]) == keys[2:4]
    assert await page("b") == await page("b", after=keys[0]) == [keys[4]]
    assert await page("a", after=keys[4]) == []
    assert (await store.conversations("b"))[0].updated_at == pytest.approx(time.time(), abs=600)


async def test_thousands_of_keys_fit_in_one_call(store):
    keys = [("agent", f"{number}") for number in range(10_000)]
    claims = await store.claim(dict.fromkeys(keys[:1000], 0))
    await store.commit([Write(key, c.epoch, Append(kept(1), status="idle")) for key, c in claims.items()])
    for seq in range(2, 22, 5):
        await store.commit([Write(key, c.epoch, Append(chunks(*range(seq, seq + 5)))) for key, c in claims.items()])
    await store.commit([Write(key, c.epoch, Append(kept(22))) for key, c in claims.items()])
    assert await store.read(dict.fromkeys(keys, 20)) == {key: chunks(21) + kept(22) for key in keys[:1000]}
    assert await store.expire(0) == 20_000


async def test_a_body_may_be_any_30_megabytes(store):
    rows = [Row(1, True, b""), Row(2, True, b"\0\xff\0"), Row(3, True, os.urandom(30_000_000))]
    await write(store, A, await own(store), rows)
    same = await log(store) == rows  # outside the assert, which would print it
    assert same


async def test_everything_outlasts_the_process(store_url):
    async with open_store(store_url) as store:
        epoch = await begin(store)
        await write(store, A, epoch, chunks(2))
        await store.post(A, "id", b"input")
    with pytest.raises(StoreError, match="closed"):
        await log(store)
    async with open_store(store_url) as store:
        assert (await store.news(["agent"])).orphans == {A}
        claim = (await store.claim({A: 0}))[A]
        assert (claim.epoch > epoch, claim.rows, claim.inbox) == (True, kept(1) + chunks(2), [b"input"])


async def test_an_observer_reads_beside_a_server_and_cannot_write(store_url):
    with pytest.raises(StoreError, match=r"no (Perdure )?store"):
        async with open_store(store_url, observer=True):
            pass
    async with open_store(store_url) as store, open_store(store_url, observer=True) as observer:
        epoch = await begin(store)
        await write(store, A, epoch, chunks(2))
        assert await log(observer) == kept(1) + chunks(2)
        await write(store, A, epoch, kept(3), drops=[(2, 3)])
        await write(store, A, epoch, chunks(4))
        assert await log(observer) == kept(1, 3) + chunks(4)
        assert await observer.conversations(None) == await store.conversations(None)
        with pytest.raises(StoreError):
            await own(observer, B)
        with pytest.raises(StoreError):
            await observer.post(A, "id", b"")


async def test_an_error_in_the_body_comes_out_unwrapped(any_url):
    with pytest.raises(ZeroDivisionError):
        async with open_store(any_url):
            raise ZeroDivisionError


@pytest.mark.parametrize(
    "check",
    [
        test_rows_come_back_in_order_past_a_cursor,
        test_mail_and_orphans_are_reported_for_as_long_as_they_last,
        test_a_cancelled_claim_leaves_an_orphan,
    ],
)
def test_under_asyncio(any_url, check):
    async def main():
        async with open_store(any_url) as store:
            await check(store)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
