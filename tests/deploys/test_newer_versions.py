"""During a deploy or a rollback, a node meets inputs and records that a newer version wrote."""

import json
import math

import anyio
import pytest
import trio
import trio.testing

from perdure.adapters.models import Pause
from perdure.core.log import Append, Row
from perdure.core.prompt import text_of
from perdure.storage import Write, open_store
from tests.adapters.scenes import chatting, doomed, scripted, shown, store_in

KEY = ("test", "chat")
PATIENCE = 10
UNKNOWN_RECORD = b'{"is":"teleported","to":"Mars"}'
MESSAGE = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "From a newer node"}]}
UNKNOWN_INPUTS = {
    "kind": {"is": "teleport", "id": "newer", "to": "Mars"},
    "field": {"is": "submit", "id": "newer", "request": "newer", "message": MESSAGE, "not_before": 4e9},
}


def echo(request):
    return ["Half", Pause(math.inf), " and half."] if request.user_text == "stall" else request.user_text.upper()


async def texts(chat):
    return [text_of(message) for message in await chat.messages()]


async def say(chat, text):
    with anyio.fail_after(PATIENCE):
        return (await chat.result(await chat.send(text))).text


async def loaded_rows(url):
    async with open_store(url, observer=True) as store:
        return [row.body for row in (await store.read({KEY: 0}))[KEY]]


async def write_unknown_record(url):
    async with open_store(url) as store:
        claim = await claimed(store)
        row = Row(claim.rows[-1].seq + 1, True, UNKNOWN_RECORD)
        assert not await store.commit([Write(KEY, claim.epoch, Append([row]))])
        await store.release({KEY: claim.epoch})


async def claimed(store):
    with anyio.fail_after(PATIENCE):
        while True:
            claims = await store.claim({KEY: 0})
            if claims:
                return claims[KEY]
            await anyio.sleep(0.01)


async def cut_by_a_newer_node(url):
    """Leave a turn under way whose last record is unknown. Returns its request."""
    async with doomed(scripted(echo), url) as chat:
        request = await chat.send("stall")
        await shown(chat, "Half")
    await write_unknown_record(url)
    return request


@pytest.mark.parametrize("unknown", UNKNOWN_INPUTS)
async def test_an_unknown_input_is_refused_with_a_receipt_and_those_behind_it_are_served(unknown, store_url):
    known = {"is": "submit", "id": "known", "request": "known", "message": MESSAGE | {"id": "behind"}}
    async with open_store(store_url) as store:
        await store.post(KEY, "newer", json.dumps(UNKNOWN_INPUTS[unknown]).encode())
        await store.post(KEY, "known", json.dumps(known).encode())

    async with chatting(scripted(echo), store_url) as chat:
        assert await say(chat, "hi") == "HI"
        with anyio.fail_after(PATIENCE):
            while len(await chat.messages()) < 4:  # a first send need not wait for the mail
                await anyio.sleep(0.02)
        assert {"behind", "known"} < {message["id"] for message in await chat.messages()}
        records = [json.loads(body.partition(b"\n")[0]) for body in await loaded_rows(store_url)]
        receipt, *repeats = [record for record in records if record["is"] == "receipt" and record["input"] == "newer"]
        assert all(repeat == receipt for repeat in repeats)  # mail may be fetched twice
        assert receipt["refusal"]
        assert receipt["reason"]
        await chat.delete()
        assert await chat.messages() == []

    async with open_store(store_url) as store:
        assert await store.inbox([KEY]) == {}


async def test_an_unknown_record_between_turns_is_skipped_and_stays_in_every_load_until_a_delete(store_url):
    async with chatting(scripted(echo), store_url) as chat:
        await say(chat, "one")
    await write_unknown_record(store_url)

    async with chatting(scripted(echo), store_url) as chat:
        assert await texts(chat) == ["one", "ONE"]
        for _ in range(40):  # more than enough for a checkpoint, which would hide the record from a newer node
            assert await say(chat, "more") == "MORE"
        assert UNKNOWN_RECORD in await loaded_rows(store_url)
        await chat.delete()
        assert UNKNOWN_RECORD not in await loaded_rows(store_url)
        assert await say(chat, "new") == "NEW"


async def test_a_turn_under_way_at_an_unknown_record_is_left_for_a_node_that_knows_it(postgres):
    url = postgres.create_database()
    await cut_by_a_newer_node(url)
    before = await loaded_rows(url)
    asked = []

    async with chatting(scripted(asked.append), url) as chat, open_store(url) as newer_node:
        assert await texts(chat) == ["stall"]
        while postgres.sql(url, "SELECT epoch FROM perdure.conversations") == "2":  # until this node has had it
            await anyio.sleep(0.01)
        assert [row.body for row in (await claimed(newer_node)).rows] == before
    assert asked == []


@pytest.mark.parametrize("way_out", ["stop", "delete"])
async def test_such_a_turn_can_be_stopped_or_deleted_and_the_next_is_answered(way_out, store_url):
    request = await cut_by_a_newer_node(store_url)
    async with chatting(scripted(echo), store_url) as chat:
        with anyio.fail_after(PATIENCE):
            await getattr(chat, way_out)()
        if way_out == "stop":
            assert (await chat.result(request)).outcome == "stopped"
        assert await say(chat, "hi") == "HI"
        assert await texts(chat) == (["stall", "Half", "hi", "HI"] if way_out == "stop" else ["hi", "HI"])


def test_such_a_turn_fails_with_a_reason_if_no_node_takes_it_and_a_queued_one_is_then_answered(tmp_path):
    clock = trio.testing.MockClock(rate=1)

    async def main():
        request = await cut_by_a_newer_node(store_in(tmp_path))
        async with chatting(scripted(echo), store_in(tmp_path)) as chat:
            queued = await chat.send("hi")
            clock.rate = 100
            with anyio.fail_after(1000):
                return await chat.result(request), await chat.result(queued)

    abandoned, answered = trio.run(main, clock=clock)
    assert abandoned.outcome == "failed"
    assert "version" in abandoned.error
    assert answered.text == "HI"
