"""Any node takes any request, with or without notifications."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.nodes.cluster import Cluster, events, hear, pids, say, start, text_in, texts, writers
from tests.support.tab import Tab

# With this first on the search path, every notification is lost.
SILENCE = """
CREATE FUNCTION public.pg_notify(text, text) RETURNS void LANGUAGE sql AS '';
ALTER DATABASE {database} SET search_path = public, pg_catalog
"""


@pytest.fixture(scope="module", params=["notified", "notifications lost"])
def pair(request, postgres, tmp_path_factory):
    url = postgres.create_database()
    if request.param == "notifications lost":
        postgres.sql(url, SILENCE.format(database=url.rpartition("/")[2]))
    with Cluster(url, tmp_path_factory.mktemp("nodes")) as cluster:
        yield cluster, *cluster.together({}, {"kind": "asgi"})


def test_viewers_on_another_node_get_the_whole_reply_and_its_end(pair):
    cluster, owner, other = pair
    start(owner, "count", "view")
    with Tab(other, "count", "view") as tab, events(other, "count", "view") as chunks:
        hear(tab.probe(), owner)
        cluster.go("view")
        assert tab.done()["outcome"] == "completed"
        assert tab.text == text_in(chunks) == texts(other, "count", "view")[1]
    assert writers(tab.text) == pids(owner)


def test_closing_the_tab_changes_nothing_and_a_stop_on_another_node_reaches_the_owner(pair):
    cluster, owner, other = pair
    with Tab(owner, "count", "stop") as tab:
        tab.ask("go")
        hear(tab, owner)
    with Tab(other, "count", "stop") as reloaded:
        reloaded.probe().until(lambda _: len(reloaded.text) > len(tab.text) + 50)
        assert other.http.post("/api/count/chat/stop/stop").status_code == 204
        assert cluster.ended("count", "stop") == ["stopped"]
        reloaded.done()
    assert reloaded.text == texts(owner, "count", "stop")[1]


def test_an_approval_on_each_node_runs_the_tool_once(pair):
    cluster, owner, other = pair
    with Tab(owner, "ask", "approve") as asker, Tab(other, "ask", "approve") as second:
        asker.done(asker.ask("go"))
        second.send("tool_approval", toolCallId="call", approved=True)
        assert cluster.ended("ask", "approve") == ["completed"]
        asker.send("tool_approval", toolCallId="call", approved=True)
        asker.done(asker.ask("again"))
    assert cluster.notes("effects", "approve") == "gated\n"


def test_two_sends_that_reach_an_idle_chat_at_once_run_one_after_the_other(pair):
    _, *nodes = pair

    def race(conversation):
        with ThreadPoolExecutor() as threads:
            assert list(threads.map(lambda node, text: say(node, "echo", conversation, text), nodes, "ab")) == [*"AB"]
        assert texts(nodes[0], "echo", conversation) == texts(nodes[1], "echo", conversation)
        return "".join(texts(nodes[0], "echo", conversation))

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(race, [f"race-{number}" for number in range(8)])) <= {"aAbB", "bBaA"}


def test_a_socket_on_another_node_sends_and_follows_turn_after_turn(pair):
    _, owner, other = pair
    say(owner, "echo", "turns", "a long first message")
    with Tab(other, "echo", "turns") as tab:
        for text in ("b", "c"):
            tab.done(tab.ask(text))
            assert tab.text == text.upper()
