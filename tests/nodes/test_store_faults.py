"""The store is down, full, ambiguous or broken, and one conversation's trouble stays its own."""

import os
import subprocess
import tempfile
import time
from contextlib import suppress

import pytest

from perdure.adapters.runtime.committer import FULL_BYTES
from perdure.core import Conversation
from perdure.core.events import Learned
from tests.nodes.cluster import (
    SHORT_LEASE,
    Cluster,
    frozen,
    hear,
    metric,
    pids,
    say,
    start,
    texts,
    until_closed,
    writers,
)
from tests.storage.proxy import Proxy
from tests.support.postgres import Postgres
from tests.support.programs import missing
from tests.support.server import until
from tests.support.tab import Tab

WORD = 4096


def until_paused(cluster, node, tab):
    """Read until the producer has stopped, and return how many words it is ahead of the tab."""
    made, deadline = None, time.monotonic() + 60
    while made != (made := len(cluster.notes("made"))):
        assert time.monotonic() < deadline
        for _ in range(10):  # a node that is merely held up makes nothing either, but nor does it answer
            node.http.get("/healthz")
            time.sleep(0.05)
    with suppress(TimeoutError):
        while True:
            tab.receive(0.2)
    return made - len(tab.text.split())


def goes_on(cluster, node, tab):
    made = len(cluster.notes("made"))
    until(lambda: len(cluster.notes("made")) > made, "the producer to go on")
    cluster.go()
    assert tab.done()["outcome"] == "completed"
    assert len(writers(tab.text)) == len(cluster.notes("made"))
    assert tab.text == texts(node, "flood")[1]
    assert cluster.stored("flood", "cause") == []


def flooded(cluster, node):
    tab = cluster.enter_context(Tab(node, "flood", "c", max_queue=None))
    tab.ask(str(WORD))
    tab.until(lambda _: tab.text)
    return tab


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_postgres_restart_moves_no_conversation_and_costs_no_budget(cluster, postgres, mode):
    nodes = cluster.nodes(2)
    tabs = {}
    for name, owner, other in zip("ab", nodes, reversed(nodes), strict=True):
        start(owner, "count", name)
        tabs[name] = cluster.enter_context(Tab(other, "count", name))
        hear(tabs[name].probe(), owner)
    postgres.restart(mode)
    for node in nodes:
        until(lambda node=node: "connected again" in node.log)
    for (name, tab), owner in zip(tabs.items(), nodes, strict=True):
        cluster.go(name)
        tab.done()
        assert writers(tab.text) == pids(owner)
        assert tab.text == texts(owner, "count", name)[1]
        assert cluster.stored("count", "cause", name) == []


def test_while_postgres_is_down_a_stream_pauses_within_a_bound_and_then_goes_on(cluster, postgres):
    tab = flooded(cluster, node := cluster.node(lease=60, env={"NODES_STALL": "1"}))
    postgres.stop()
    try:
        assert FULL_BYTES / 2 < until_paused(cluster, node, tab) * WORD < 3 * FULL_BYTES
        made = cluster.notes("made")
        time.sleep(1.2)
        assert cluster.notes("made") == made, "the watchdog's tick let more in"
        assert node.http.get("/agents/echo/new/get-messages").status_code == 503
    finally:
        postgres.start()
    goes_on(cluster, node, tab)


def test_after_a_failover_to_a_lagging_replica_owners_and_followers_load_what_it_has(cluster, postgres):
    owner, other = cluster.nodes(2)
    for name in ("read", "write"):
        say(owner, "echo", name, "a")
    start(owner, "count")
    tables = ("conversations", "log")
    postgres.sql(cluster.url, ";".join(f"CREATE TABLE {name} AS TABLE perdure.{name}" for name in tables))
    for name in ("read", "write"):
        say(owner, "echo", name, "lost")
        assert len(texts(other, "echo", name)) == 4
    with Tab(other, "count", "c") as tab:
        tab.probe().until(lambda _: len(tab.text.split()) > 40)
        with frozen(owner), frozen(other):
            postgres.restart()
            rewind = "TRUNCATE perdure.{0}; INSERT INTO perdure.{0} OVERRIDING SYSTEM VALUE TABLE public.{0}"
            postgres.sql(cluster.url, ";".join(map(rewind.format, tables)))
        for node in (owner, other):
            until(lambda node=node: "connected again" in node.log)
        assert until_closed(tab) == 1012
    cluster.go()
    assert cluster.ended("count") == ["completed"]
    assert writers(texts(other, "count")[1])
    assert texts(other, "count") == texts(owner, "count")
    assert texts(owner, "echo", "read") == [*"aA"]
    assert [say(owner, "echo", "read", text) for text in "bc"] == [*"BC"]
    assert texts(other, "echo", "read") == [*"aAbBcC"]  # the new log has passed the place where it had stopped
    assert say(other, "echo", "write", "b") == "B"
    assert texts(owner, "echo", "write") == [*"aAbB"]
    assert "conversation failed" not in owner.log + other.log


def test_a_node_cut_off_for_longer_than_its_lease_says_so_and_sends_its_viewers_away(cluster, postgres):
    proxy = Proxy(cluster.url, postgres.port)
    cluster.callback(proxy.close)
    node = cluster.node(proxy.url, lease=SHORT_LEASE)
    assert metric(node, "store_up") == 1
    with Tab(node, "count", "c") as tab:
        tab.ask("go")
        hear(tab, node)
        proxy.silent = True
        assert until_closed(tab) == 1012
    assert metric(node, "store_up") == 0
    assert node.http.get("/healthz").status_code == 503
    proxy.silent = False
    until(lambda: metric(node, "store_up") == 1)


@pytest.fixture
def small_disk():
    with tempfile.TemporaryDirectory(prefix="perdure-disk-") as folder:
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", folder], capture_output=True).returncode:
            if os.geteuid() == 0:
                missing("a small tmpfs to fill", "allow `mount`, as with CAP_SYS_ADMIN in a container")
            pytest.skip("a full disk is a small tmpfs, and mounting one needs root on Linux")
        try:
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_on_a_full_disk_a_stream_pauses_with_nothing_unstored_shown(store, small_disk, tmp_path, monkeypatch, request):
    with Cluster(f"sqlite:///{small_disk}/store.db", tmp_path) as cluster:
        if store == "postgres":
            request.getfixturevalue("postgres")  # skips if it is not installed
            with monkeypatch.context() as patch:
                patch.setattr(tempfile, "tempdir", small_disk)
                cluster.url = cluster.enter_context(Postgres()).create_database()
        tab = flooded(cluster, node := cluster.node())
        with tempfile.TemporaryFile(dir=small_disk, buffering=0) as ballast:
            with suppress(OSError):
                while ballast.write(bytes(2**20)):
                    pass
            assert FULL_BYTES / 2 < until_paused(cluster, node, tab) * WORD < 3 * FULL_BYTES
            shown = tab.text
            conversation = Conversation("flood", "c")
            conversation.handle(Learned(0, cluster.rows("flood")))
            assert conversation.state.active.reply.draft().partial().text == shown
        goes_on(cluster, node, tab)


@pytest.mark.parametrize("fault", ["lose answer", "delay"])
def test_when_the_write_of_a_tools_result_fails_the_write_is_repeated_and_applied_once(cluster, postgres, fault):
    proxy = Proxy(cluster.url, postgres.port)
    cluster.callback(proxy.close)
    node = cluster.node(proxy.url)
    proxy.trap(b"first done", fault)
    cluster.go()
    assert say(node, "work", "c", "go") == "The end."
    assert proxy.sprung.is_set()
    if fault == "delay":
        proxy.deliver()
    assert cluster.notes("effects") == "first\nsecond\n"
    assert cluster.stored("work", "result") == ["ok", "ok"]
    assert cluster.stored("work", "cause") == []


def test_a_refused_write_an_unreadable_row_and_a_slow_hook_harm_no_other_conversation(cluster, postgres):
    node = cluster.node()
    postgres.sql(cluster.url, "ALTER TABLE perdure.log ADD CONSTRAINT picky CHECK (position('POISON' IN body) = 0)")
    postgres.sql(
        cluster.url,
        "WITH c AS (INSERT INTO perdure.conversations (agent, name, status) VALUES ('echo', 'torn', 'running') "
        "RETURNING id) INSERT INTO perdure.log SELECT id, 1, true, 'not a record' FROM c",
    )
    with Tab(node, "count", "c") as neighbour:
        neighbour.ask("go")
        hear(neighbour, node)
        assert [say(node, "dawdle", "hook", text) for text in "ab"] == [*"AB"]
        assert node.http.get("/agents/echo/torn/get-messages").status_code == 503
        start(node, "echo", "refused", "poison")
        until(lambda: metric(node, "interruptions_total", agent="echo") >= 2)
        cluster.go()
        neighbour.done()
    assert writers(neighbour.text) == pids(node)
    assert cluster.stored("count", "cause") == []
    assert "picky" in node.log
    assert "POISON" not in node.log
    postgres.sql(cluster.url, "ALTER TABLE perdure.log DROP CONSTRAINT picky")
    assert cluster.ended("echo", "refused") == ["completed"]
    node.process.terminate()
    cluster.go("hook")
    assert node.process.wait(30) == 0
    assert cluster.notes("hook", "hook").count("ended") == 2


def test_a_store_that_refuses_everything_stops_the_node_loudly(cluster, postgres):
    served, embedded = cluster.together({}, {"kind": "asgi"})
    start(served, "count", "a")
    start(embedded, "count", "b")
    postgres.sql(cluster.url, "ALTER TABLE perdure.log RENAME TO gone")
    assert served.process.wait(30) == 1
    assert 'Error: Postgres refused: relation "perdure.log" does not exist' in served.log
    until(lambda: embedded.http.get("/healthz").status_code == 503)
    assert "node failed" in embedded.log
