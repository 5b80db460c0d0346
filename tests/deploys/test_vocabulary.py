"""A deploy changes an agent's vocabulary, or its source of replies, while a turn is unfinished."""

import itertools
import signal
from contextlib import contextmanager

import pytest

from perdure.core.codecs import codec_for
from perdure.core.prompt import text_of
from tests.adapters.frameworks.scripted import on_asyncio
from tests.adapters.scenes import calls_in, chatting, doomed, results, states, store_in
from tests.deploys.nodes import Nodes, chunks_of
from tests.deploys.shop import FIRST_HALF, REPLY, SOURCES, Shop, until_shown
from tests.support.replies import displayed
from tests.support.tab import Tab

PAIRS = list(itertools.permutations(["ai-sdk", "ag-ui", "pi"], 2))

every_pair = pytest.mark.parametrize(("old", "new"), PAIRS)
every_source = pytest.mark.parametrize("source", SOURCES)


def folded(vocabulary, chunks):
    return displayed(codec_for(vocabulary), chunks)


async def assert_the_next_turn_speaks(vocabulary, chat):
    request = await chat.send("Again")
    assert folded(vocabulary, [chunk async for chunk in chat.follow(request)]).text.startswith("One moment.")


@every_pair
@every_source
@on_asyncio
async def test_a_reply_cut_after_a_charge_ends_with_one_charge(source, old, new, tmp_path):
    shop = Shop(source, held="sentence")
    async with doomed(shop.agent(old), store_in(tmp_path)) as chat:
        request = await chat.send("Pay")
        await until_shown(chat, FIRST_HALF)

    shop.held = None
    async with chatting(shop.agent(new), store_in(tmp_path)) as chat:
        result = await chat.result(request)
        assert (result.outcome, result.text) == ("completed", REPLY)
        assert results(result.message) == ["charged"]
        assert states(result) == ["ok"]
        assert shop.charges == 1
        assert shop.steps == ["call", "sentence", "sentence"]
        await assert_the_next_turn_speaks(new, chat)


@every_pair
@every_source
@on_asyncio
async def test_a_turn_that_waits_for_an_approval_does_not_ask_again(source, old, new, tmp_path):
    shop = Shop(source, gated=True)
    async with chatting(shop.agent(old), store_in(tmp_path)) as chat:
        waiting = await chat.result(await chat.send("Pay"))
        assert waiting.outcome == "waiting"

    async with chatting(shop.agent(new), store_in(tmp_path)) as chat:
        assert (await chat.messages())[-1] == waiting.message
        result = await chat.result(await chat.approve(waiting.calls[0].id))
        assert (result.outcome, result.text) == ("completed", REPLY)
        assert [part["state"] for part in calls_in(result.message)] == ["output-available"]
        assert shop.charges == 1
        assert shop.steps == ["call", "sentence"]
        await assert_the_next_turn_speaks(new, chat)


@every_pair
@on_asyncio
async def test_a_finished_turn_reads_the_same_and_a_queued_one_is_answered(old, new, tmp_path):
    shop = Shop("model")
    async with doomed(shop.agent(old), store_in(tmp_path)) as chat:
        first = await chat.send("First")
        finished = await chat.result(first)
        shop.held = "sentence"
        await chat.send("Second")
        await until_shown(chat, FIRST_HALF)
        queued = await chat.send("Third")

    shop.held = None
    async with chatting(shop.agent(new), store_in(tmp_path)) as chat:
        assert (await chat.result(queued)).text == REPLY
        assert await chat.result(first) == finished
        assert [text_of(message) for message in await chat.messages()][1::2] == [REPLY] * 3
        assert shop.charges == 3


@pytest.mark.parametrize(("old", "new"), [("model", "producer"), ("producer", "model")])
@on_asyncio
async def test_a_turn_that_had_charged_fails_if_its_source_has_changed(old, new, tmp_path):
    shop = Shop(old, held="sentence")
    async with doomed(shop.agent(), store_in(tmp_path)) as chat:
        request = await chat.send("Pay")
        await until_shown(chat, FIRST_HALF)

    shop.held = None
    async with chatting(shop.agent(source=new), store_in(tmp_path)) as chat:
        result = await chat.result(request)
        assert result.outcome == "failed"
        assert states(result) == ["ok"]
        assert shop.charges == 1
        assert (await chat.result(await chat.send("Again"))).text == REPLY


@pytest.mark.parametrize(("old", "new"), [("model", "producer"), ("producer", "model")])
@on_asyncio
async def test_a_turn_that_had_started_no_call_goes_on_under_its_new_source(old, new, tmp_path):
    shop = Shop(old, held="call")
    async with doomed(shop.agent(), store_in(tmp_path)) as chat:
        request = await chat.send("Pay")
        await until_shown(chat, "One moment.")

    shop.held = None
    async with chatting(shop.agent(source=new), store_in(tmp_path)) as chat:
        assert (await chat.result(request)).text == REPLY
        assert shop.charges == 1


def test_clients_of_the_new_vocabulary_end_with_the_stored_reply(store_url, tmp_path):
    with Nodes(store_url, tmp_path) as nodes:
        node = nodes.start(env={"DEPLOY": "old"}, grace=0.1)
        requests = {}
        for old, new in PAIRS:
            with Tab(node, f"{old}-to-{new}", f"{old}-to-{new}", vocabulary=old) as tab:
                requests[old, new] = tab.ask("Pay")
                tab.until(lambda _, tab=tab: tab.text)
        assert node.kill(signal.SIGTERM) == 0

        node = nodes.start(env={"DEPLOY": "new"})
        for (old, new), request in requests.items():
            name = f"{old}-to-{new}"
            with (
                Tab(node, name, name, vocabulary=new, query=f"?vocabulary={new}") as tab,
                event_stream(node, name, new, request) as events,
            ):
                tab.probe(request).until(lambda frame: frame["type"].startswith("cf_agent_stream_"))
                nodes.go(name)
                listed = tab.until(lambda frame: len(frame.get("messages", ())) == 2)["messages"]
                assert listed == node.messages(name, name)
                assert tab.chunks == [], "the socket was sent chunks of a turn in another vocabulary"
                if events is not None:
                    streamed = folded(new, events)
                    assert streamed.text == text_of(listed[1])
                    assert results({"parts": streamed.parts}) == ["charged"]
                assert nodes.notes(name, "effects") == ["charge"]

                tab.done(tab.ask("Again"))
                assert tab.text == text_of(node.messages(name, name)[3])


@contextmanager
def event_stream(node, name, vocabulary, request):
    """The chunks that a client gets by resuming over HTTP. None for pi, which has only sockets."""
    paths = {
        "ai-sdk": f"/api/{name}/chat/{name}/stream",
        "ag-ui": f"/api/{name}/ag-ui?threadId={name}&runId={request}",
    }
    if vocabulary not in paths:
        yield None
        return
    with node.http.stream("GET", paths[vocabulary]) as response:
        yield chunks_of(response)
