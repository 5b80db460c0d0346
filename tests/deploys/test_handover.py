"""What a shutdown does to a response that is under way."""

import json
import signal

import trio

from perdure.adapters.inspection import report
from perdure.core.prompt import text_of
from tests.adapters.scenes import store_in
from tests.deploys.nodes import Nodes, stored_reply
from tests.support.server import until
from tests.support.tab import Tab

FOR_EVER = 3600
"""A grace that no test outlasts."""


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
