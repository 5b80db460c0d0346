"""What every store promises about listings and usage."""

import math

import pytest

from perdure.core.log import Append, Listing, Usage
from perdure.storage import Recency, Sums, Write, open_store
from perdure.storage.store import MOST_TOKENS
from tests.storage.writes import A, B, C, begin, kept, own, write

ALWAYS = (-math.inf, math.inf)
ANN = Listing("ann")


@pytest.fixture(params=["sqlite", "postgres"])
async def store(request, tmp_path):
    url = f"sqlite:///{tmp_path / 'store.db'}"
    if request.param == "postgres":
        url = request.getfixturevalue("postgres").create_database()
    async with open_store(url) as store:
        yield store


async def recent_names(store, owner, limit):
    names = []
    after = None
    while page := await store.recent("agent", owner, after, limit):
        names += [one.name for one in page]
        after = Recency(page[-1].updated_at, page[-1].name)
    return names


async def test_pages_by_recency_have_each_conversation_once_though_a_group_shares_its_time(store):
    for group in range(8):
        keys = [("agent", f"{group}-{number}") for number in range(5)]
        claims = await store.claim(dict.fromkeys(keys, 0))
        append = Append(kept(1), status="idle", listing=Listing("ann" if group % 2 else "bob"))
        await store.commit([Write(key, claims[key].epoch, append) for key in keys])
    everyones = await recent_names(store, None, 100)
    assert [name[0] for name in everyones] == [group for group in "76543210" for _ in range(5)]
    for limit in (1, 3):
        assert await recent_names(store, None, limit) == everyones
        assert await recent_names(store, "ann", limit) == [name for name in everyones if int(name[0]) % 2]
    assert await recent_names(store, "eve", 3) == []


async def test_a_listing_is_replaced_whole_and_does_not_count_as_activity(store):
    epoch = await begin(store)
    [before] = await store.conversations("agent")
    assert (before.owner, before.title, before.metadata) == (None, None, {})
    await write(store, A, epoch, kept(2), listing=Listing("NULL", 'a "title", {é}', b'{"nul":"\\u0000"}'))
    [after] = await store.recent("agent", "NULL", None, 10)
    assert (after.title, after.metadata, after.updated_at) == ('a "title", {é}', {"nul": "\0"}, before.updated_at)
    await write(store, A, epoch, kept(3), listing=Listing())
    assert await store.conversations("agent") == [before]


async def test_an_owners_empty_conversations_are_found_but_not_listed(store):
    other = ("other", "a")
    for key, status in {A: "empty", B: "idle", other: "idle"}.items():
        await write(store, key, await own(store, key), kept(1), status=status, listing=ANN)
    await begin(store, C)
    assert await recent_names(store, "ann", 10) == ["b"]
    assert [(one.agent, one.name) for one in await store.belonging_to("ann", ("", ""), 10)] == [A, B, other]
    assert [one.name for one in await store.belonging_to("ann", A, 1)] == ["b"]


async def test_usage_is_filed_once_and_only_with_its_write(store):
    epoch = await own(store)
    usage = [Usage(10.0, "large", False, 1, 2, 3, 4, 5), Usage(20.0, "large", True, 10), Usage(30.0, "small")]
    for _ in range(2):
        assert await write(store, A, epoch, kept(1), listing=ANN, usage=usage)
    await own(store)
    assert not await write(store, A, epoch, kept(2), usage=usage)
    whole = {"large": Sums(2, 1, 11, 2, 3, 4, 5), "small": Sums(1, 0, 0, 0, 0, 0, 0)}
    assert await store.usage("agent", "ann", *ALWAYS) == await store.usage("agent", None, *ALWAYS) == whole
    assert await store.usage("agent", "ann", 20.0, 30.0) == {"large": Sums(1, 1, 10, 0, 0, 0, 0)}
    assert await store.usage("agent", "bob", *ALWAYS) == await store.usage("other", None, *ALWAYS) == {}


async def test_a_long_period_counts_each_request_once_though_many_share_a_time(store):
    usage = [Usage(float(number // 5000), "model", input_tokens=number) for number in range(14_000)]
    await write(store, A, await own(store), kept(1), usage=usage)
    assert await store.usage("agent", None, *ALWAYS) == {"model": Sums(14_000, 0, sum(range(14_000)))}


async def test_usage_outlives_a_deletion_and_goes_with_its_owner(store):
    usage = [Usage(1.0, "model", input_tokens=1)]
    await write(store, B, await own(store, B), kept(1), listing=Listing("bob"), usage=usage)
    epoch = await own(store)
    await write(store, A, epoch, kept(1), listing=ANN)
    await write(store, A, epoch, kept(2), usage=usage)
    await write(store, A, epoch, kept(3), drops=[(0, 3)], listing=Listing(), usage=usage)
    assert (await store.usage("agent", "ann", *ALWAYS))["model"].requests == 2
    await store.erase_usage("ann")
    assert await store.usage("agent", "ann", *ALWAYS) == {}
    assert (await store.usage("agent", None, *ALWAYS))["model"].requests == 1


async def test_a_providers_wild_figures_do_not_hold_up_the_log(store):
    assert await write(store, A, await own(store), kept(1), usage=[Usage(1.0, "a\0b\ud83d", False, 10**30, -1)] * 2)
    assert await store.usage("agent", None, *ALWAYS) == {"ab\ufffd": Sums(2, 0, 2 * MOST_TOKENS, 0, 0, 0, 0)}
