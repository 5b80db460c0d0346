"""What a shutdown does to a response that is under way."""

import json
import signal

import anyio
import pytest
import trio

from perdure.adapters import Runtime
from perdure.adapters.inspection import report
from perdure.core.prompt import text_of
from tests.adapters.frameworks.scripted import on_asyncio
from tests.adapters.scenes import states, store_in
from tests.deploys.nodes import Nodes, ask_to_leave, send, stored_reply
from tests.deploys.shop import FIRST_HALF, OPENING, REPLY, SOURCES, Shop, until_shown
from tests.support.server import until
from tests.support.tab import Tab

FOR_EVER = 3600
"""A grace that no test outlasts."""


@pytest.fixture(scope="module")
def nodes(postgres, tmp_path_factory):
    with Nodes(postgres.create_database(), tmp_path_factory.mktemp("nodes")) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def survivor(nodes):
    return nodes.start()


def hear_more(tab, words):
    wanted = len(tab.text.split()) + words
    tab.until(lambda _: len(tab.text.split()) >= wanted)


def assert_it_goes_on_once_at(successor, nodes, conversation):
    """The reply has each place once, and only its end is by the successor."""
    until(lambda: len(nodes.notes(conversation, "counts")) == 2, "the response to be continued")
    nodes.go(conversation)
    words = [word.split(":") for word in text_of(stored_reply(successor, "count", conversation)).split()]
    assert [int(place) for place, _ in words] == list(range(len(words)))
    writers = list(dict.fromkeys(pid for _, pid in words))
    assert writers == nodes.notes(conversation, "counts")
    assert writers[1:] == [str(successor.process.pid)]
    assert nodes.notes(conversation, "effects") == ["charge"]


def test_a_response_that_outlasts_the_grace_is_cut_and_continued(nodes, survivor):
    leaver = nodes.start(grace=3)
    with Tab(leaver, "count", "slow") as tab:
        tab.ask("Go")
        hear_more(tab, 1)
        ask_to_leave(leaver, signal.SIGTERM)
        hear_more(tab, 10)
        assert leaver.process.wait(30) == 0
    assert_it_goes_on_once_at(survivor, nodes, "slow")


@pytest.mark.parametrize(
    ("conversation", "settings", "second"),
    [
        ("serve", {}, signal.SIGTERM),
        ("workers", {"workers": 2}, signal.SIGTERM),
        ("uvicorn", {"kind": "asgi"}, signal.SIGTERM),
        ("uvicorn-interrupted", {"kind": "asgi"}, signal.SIGINT),
    ],
)
def test_a_second_signal_cuts_at_once(nodes, survivor, conversation, settings, second):
    leaver = nodes.start(grace=FOR_EVER, **settings)
    with Tab(survivor, "count", conversation) as watcher:
        send(leaver, "count", conversation)
        hear_more(watcher.probe(), 1)
        ask_to_leave(leaver, signal.SIGTERM)
        hear_more(watcher, 15)
    assert nodes.notes(conversation, "counts")[1:] == [], "the first signal cut the response"
    leaver.kill(second)
    assert_it_goes_on_once_at(survivor, nodes, conversation)
    assert causes(nodes.url, conversation) == ["handover"]


def causes(url, conversation):
    """Why the conversation's turns were interrupted, as `perdure inspect --json` tells."""
    lines = []
    trio.run(report, url, "count", conversation, None, True, lines.append)
    return [event["cause"] for event in map(json.loads, lines) if "cause" in event]


def test_on_sqlite_the_first_signal_hands_over_at_once(tmp_path):
    with Nodes(store_in(tmp_path), tmp_path) as nodes:
        node = nodes.start(grace=FOR_EVER)
        with Tab(node, "count", "alone") as tab:
            tab.ask("Go")
            hear_more(tab, 1)
        assert node.kill(signal.SIGTERM) == 0
        assert_it_goes_on_once_at(node.start(), nodes, "alone")
        assert causes(nodes.url, "alone") == ["handover"]


@pytest.mark.parametrize("held", ["call", "sentence"])
@pytest.mark.parametrize("source", SOURCES)
@on_asyncio
async def test_a_turn_is_handed_over_at_its_steps_end(source, held, postgres):
    url = postgres.create_database()
    old = Shop(source, held=held)
    new = Shop(source)
    async with Runtime(new.agent(), url) as survivor, Runtime(old.agent(), url, grace=FOR_EVER) as leaver:
        request = await leaver.chat("shop", "c").send("Pay")
        await until_shown(leaver.chat("shop", "c"), OPENING.strip() if held == "call" else FIRST_HALF)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(leaver.hand_over)
            await anyio.sleep(0.05)  # a handover that cuts has done so by now
            old.held = None
        result = await survivor.chat("shop", "c").result(request)

    assert (result.outcome, result.text) == ("completed", REPLY)
    assert states(result) == ["ok"]
    assert old.charges + new.charges == 1
    assert old.steps + new.steps == ["call", "sentence"]
    assert new.steps == (["sentence"] if held == "call" else [])
