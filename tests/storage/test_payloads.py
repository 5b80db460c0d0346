"""Large values are stored once, and no caller can tell."""

import asyncio
import json
import random
from contextlib import closing

import asyncpg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.core.log import Mark, Row, Span
from perdure.storage import StoreError, open_store, payloads
from tests.storage.proxy import Proxy
from tests.storage.tables import Tables
from tests.storage.writes import A, B, eventually, kept, log, own, write


def noise(seed, size=40_000):
    return random.Random(seed).randbytes(size // 2).hex()


def record(seq, value):
    return Row(seq, True, json.dumps({"seq": seq, "value": value}, separators=(",", ":")).encode())


def cut_and_restore(body):
    """Returns what is left of the body, and its payloads."""
    cut = payloads.cut([Row(1, True, body)])
    stored = {digest: bytes(payload) for digest, payload in cut.payloads.items()}
    same = payloads.restore(cut.rows[0].body, cut.cuts.get(1, b""), stored) == body
    assert same
    return cut.rows[0].body, list(stored.values())


FILE = noise(1)
QUOTED = f'"{FILE}"'.encode()
TOOLS = [{"name": f"tool {number}", "description": noise(number, 1000)} for number in range(100)]


@pytest.mark.parametrize("layout", [{"separators": (",", ":")}, {"indent": 4}])
def test_a_value_is_the_same_payload_wherever_it_lies(layout):
    for value in ([FILE], {'é"\n': 1, "parts": [{"id": FILE[:100]}, {"url": FILE}]}, [[[0, FILE, FILE]]]):
        rest, stored = cut_and_restore(json.dumps(value, **layout).encode())
        assert stored == [QUOTED]
        assert len(rest) < 500


def test_the_small_members_around_a_large_one_are_cut_too():
    rest, stored = cut_and_restore(record(1, [*TOOLS, FILE, *TOOLS]).body)
    assert (len(rest) < 100, len(stored), QUOTED in stored) == (True, 3, True)


@pytest.mark.parametrize(
    "body",
    [
        b"[" * 100_000,
        b"[" * 50_000 + b"]" * 50_000,
        b"[" * 50 + QUOTED + b"]" * 50,
        b'{"a":1,"b":%s,"a":%s}' % (QUOTED, QUOTED[:1] + QUOTED[50:]),
        b'{"\xff":%s}' % QUOTED,
        b'{"\\ud800":%s}' % QUOTED,
        b'["\xff\0%s"]' % FILE.encode(),
        b"[%s]\n[%s]" % (QUOTED, QUOTED),
        b"[%s" % QUOTED,
        b"[%s]" % (b"9" * 20_000),
        b" " * 20_000,
        QUOTED,
    ],
    ids=lambda body: repr(body[:12]),
)
def test_an_odd_body_comes_back_whole(body):
    cut_and_restore(body)


PIECES = st.sampled_from([b'"aaaaaaaaaaaa"', b'"a"', b"1", b" 1 ", b"[]", b'"[{\\"a"'])
KEYS = st.sampled_from([b'"a":', b'"b" : ', b'"\\u0061":', b'"aaaaaaaaaaaa":'])
DOCUMENTS = st.recursive(
    PIECES,
    lambda inner: (
        st.lists(inner).map(lambda members: b"[%s]" % b",".join(members))
        | st.lists(st.tuples(KEYS, inner).map(b"".join)).map(lambda members: b"{%s}" % b",".join(members))
    ),
)


@settings(max_examples=300, deadline=None, database=None)
@given(DOCUMENTS | st.binary())
def test_any_body_comes_back_whole(body):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(payloads, "LARGE", 8)
        cut_and_restore(body)


@pytest.fixture
def tables(store_url, request):
    return Tables(store_url, request)


async def test_a_repeated_value_is_stored_once_and_every_read_restores_it(store_url, tables):
    rows = [record(seq, {"tools": TOOLS, "turn": seq}) for seq in range(1, 21)]
    for half in (rows[:10], rows[10:]):
        async with open_store(store_url) as store:
            epoch = await own(store)
            for row in half:
                await write(store, A, epoch, [row], marks=[Mark("last", row.seq)] if row.seq == 20 else [])
    assert tables.size("log") + tables.size("payloads") < 1.1 * len(rows[0].body)
    async with open_store(store_url) as store, open_store(store_url, observer=True) as observer:
        for reader in (store, observer):
            same = [
                await log(reader) == rows,
                await log(reader, after=15) == rows[15:],
                await reader.read_kept(A) == rows,
                (await reader.find(A, [Span("last", "last")])).rows == rows[-1:],
                (await store.claim({A: 0}))[A].rows == rows,
            ]
            assert same == [True] * 5


async def test_a_deletion_takes_the_payloads_that_no_surviving_row_uses(store_url, tables):
    async with open_store(store_url) as store:
        await write(store, B, await own(store, B), [record(1, noise(2))])
        epoch = await own(store)
        await write(store, A, epoch, [record(1, [noise(2), FILE])])
        await write(store, A, epoch, [record(2, noise(3)), *kept(3), record(4, FILE)], drops=[(0, 3)])
        assert tables.size("payloads") == 2 * len(QUOTED)
        same = await store.read({A: 0, B: 0}) == {A: [*kept(3), record(4, FILE)], B: [record(1, noise(2))]}
        assert same


async def test_an_erased_payload_returns_with_a_new_row_but_not_with_a_repeat(store_url, tables):
    async with open_store(store_url) as store:
        epoch = await own(store)
        await write(store, A, epoch, [record(1, FILE)])
        await write(store, A, epoch, kept(2), drops=[(0, 2)])
        assert await write(store, A, epoch, [record(1, FILE)])
        assert tables.size("payloads") == 0
        await write(store, A, epoch, [record(3, FILE)])
        same = await log(store) == [*kept(2), record(3, FILE)]
        assert same


async def test_a_lost_payload_is_an_error_that_names_the_conversation(store_url, tables):
    async with open_store(store_url) as store:
        await write(store, A, await own(store), [record(1, FILE)])
        tables.sql("DELETE FROM payloads")
        with pytest.raises(StoreError, match="'a' of agent 'agent' has a row whose payload is missing"):
            await log(store)


async def test_a_payload_below_the_base_is_read_only_when_its_row_is_wanted(store_url, tables):
    async with open_store(store_url) as store:
        marks = [Mark("photo", 1), Mark("text", 2)]
        await write(store, A, await own(store), [record(1, FILE), *kept(2, 3)], marks=marks, base=3)
        tables.sql("DELETE FROM payloads")  # so that any attempt to read it fails
        assert await log(store) == (await store.claim({A: 0}))[A].rows == kept(3)
        assert (await store.find(A, [Span("text", "text")])).rows == kept(2)
        with pytest.raises(StoreError, match="payload is missing"):
            await store.find(A, [Span("photo", "photo")])


@pytest.fixture
def proxy(postgres):
    with closing(Proxy(postgres.create_database(), postgres.port)) as proxy:
        yield proxy


async def test_a_payload_crosses_the_link_to_postgres_once_each_way(proxy):
    async with open_store(proxy.url) as store:
        epoch = await own(store)
        for seq in range(1, 11):
            await write(store, A, epoch, [record(seq, noise(1, 1_000_000))])
        assert 1_000_000 < proxy.carried < 1_100_000
        await write(store, A, await own(store), [record(11, noise(1, 1_000_000))])
        assert 2_000_000 < proxy.carried < 2_200_000


def test_a_read_that_a_deletion_overtakes_starts_again(postgres):
    url = postgres.create_database()

    async def a_read_is_waiting():
        return postgres.sql(url, "SELECT count(*) FROM pg_locks WHERE NOT granted") != "0"

    async def main():
        rival = await asyncpg.connect(url)
        async with open_store(url) as store:
            await write(store, A, await own(store), [record(1, FILE), *kept(2)])
            async with rival.transaction():
                await rival.execute("LOCK perdure.payloads")  # so the read stops between its two statements
                reading = asyncio.create_task(log(store))
                await eventually(a_read_is_waiting)
                await rival.execute("DELETE FROM perdure.log WHERE seq = 1; SELECT perdure.erase(1, 2)")
            assert await reading == kept(2)
        await rival.close()

    asyncio.run(main())
