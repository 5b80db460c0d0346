"""An owner dies, freezes, is cut off or is told to leave."""

import signal
import time

import pytest
import trio

from perdure.core.inputs import Submit
from perdure.core.text import dumps
from perdure.storage import open_store
from tests.nodes.cluster import (
    SHORT_LEASE,
    events,
    frozen,
    hear,
    metric,
    pids,
    say,
    start,
    text_in,
    texts,
    until_closed,
    writers,
)
from tests.storage.proxy import Proxy
from tests.storage.test_pgbouncer import pgbouncer
from tests.storage.writes import eventually
from tests.support.server import until
from tests.support.tab import Tab, user

NEVER = 600
"""A lease so long that a takeover cannot be owed to it."""


def test_a_killed_owners_reply_goes_on_for_viewers_on_another_node_and_with_no_viewer(cluster):
    owner, heir = cluster.nodes(2, lease=NEVER)
    start(owner, "count", "alone")
    start(owner, "count")
    with Tab(heir, "count", "c") as tab, events(heir, "count") as chunks:
        hear(tab.probe(), owner)
        expected = pids(owner, heir)
        owner.kill()
        hear(tab, heir)
        cluster.go()
        tab.done()
        assert tab.text == text_in(chunks) == texts(heir, "count")[1]
    assert writers(tab.text) == expected
    cluster.go("alone")
    assert cluster.ended("count", "alone") == ["completed"]
    assert writers(texts(heir, "count", "alone")[1])[-1:] == pids(heir)


def test_a_frozen_owner_shows_and_stores_nothing_more_on_waking(cluster):
    owner, heir = cluster.together({"lease": SHORT_LEASE}, {})
    with Tab(owner, "count", "c") as stranded, Tab(heir, "count", "c") as tab:
        stranded.ask("go")
        hear(tab, owner)
        with frozen(owner):
            hear(tab, heir)
        assert until_closed(stranded) == 1012
        cluster.go()
        tab.done()
    assert writers(tab.text) == pids(owner, heir)
    assert tab.text.startswith(stranded.text)
    assert texts(owner, "count")[1] == tab.text


def test_a_tool_that_outlasts_many_leases_on_a_live_owner_is_left_alone(cluster):
    lease = 2 * SHORT_LEASE  # an owner that a busy machine holds up for this long rightly loses the turn
    owner, _ = cluster.nodes(2, lease=lease)
    start(owner, "work")
    time.sleep(2.5 * lease)
    cluster.go()
    assert cluster.ended("work") == ["completed"]
    assert cluster.notes("effects") == "first\nsecond\n"
    assert cluster.stored("work", "cause") == []


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_a_displaced_owner_starts_no_tool_and_its_late_result_is_recorded_once(cluster, postgres, fault):
    proxy = Proxy(cluster.url, postgres.port)
    cluster.callback(proxy.close)
    owner = cluster.node(proxy.url, lease=SHORT_LEASE)
    start(owner, "work")
    until(lambda: cluster.notes("effects"))
    heir = cluster.node()  # only now, or on a busy machine it may take the turn before the tool has started
    if fault == "frozen":
        with frozen(owner):
            cluster.ended("work")
            cluster.go()
    else:
        proxy.silent = True
        cluster.go()  # the tool ends, and the owner tries to start the next
        cluster.ended("work")
        proxy.silent = False
        proxy.cut()
    until(lambda: "ok" in cluster.stored("work", "result"), "the late result")
    assert owner.kill(signal.SIGTERM) == 0
    assert cluster.stored("work", "result") == ["unknown", "not-run", "ok"]
    assert cluster.stored("work", "event")[-1] == "late result"
    assert cluster.notes("effects") == "first\n"
    assert metric(heir, "unknown_tool_outcomes_total", tool="first") == 1


def test_a_displaced_owner_that_is_told_to_leave_waits_for_its_tool_and_posts_the_result(cluster):
    owner = cluster.node(lease=SHORT_LEASE)
    start(owner, "work")
    until(lambda: cluster.notes("effects"))
    cluster.node()
    with frozen(owner):
        cluster.ended("work")
    until(lambda: "conversation lost" in owner.log)
    owner.process.terminate()
    until(lambda: "handing over" in owner.log)
    time.sleep(0.3)
    cluster.go()
    assert owner.process.wait(30) == 0
    until(lambda: cluster.stored("work", "result") == ["unknown", "not-run", "ok"], "the late result", timeout=10)


def test_an_idle_owner_that_was_frozen_serves_what_happened_meanwhile(cluster):
    owner, heir = cluster.together({"lease": SHORT_LEASE}, {})
    for conversation in ("read", "write"):
        say(owner, "echo", conversation, "a")
    with frozen(owner):
        for conversation in ("read", "write"):
            assert say(heir, "echo", conversation, "b") == "B"
    assert texts(owner, "echo", "read") == [*"aAbB"]
    until(lambda: "connected again" in owner.log)  # a node without a lease refuses a send
    assert say(owner, "echo", "write", "c") == "C"
    assert texts(heir, "echo", "write") == [*"aAbBcC"]


def test_a_woken_owner_takes_back_what_its_dead_heirs_left(cluster):
    owner, heir = cluster.together({"lease": SHORT_LEASE}, {})
    say(owner, "echo", "c", "a")
    cluster.go()
    say(owner, "count", "c", "go")
    (cluster.folder / "c.go").unlink()

    async def claim_and_die_before_writing():
        async with open_store(cluster.url) as store:
            await eventually(lambda: store.claim({("echo", "c"): 0}))
            await store.post(("echo", "c"), "id", dumps(Submit("id", "request", user("b"))))

    with frozen(owner):
        start(heir, "count")
        heir.kill()
        trio.run(claim_and_die_before_writing)
    cluster.go()
    assert cluster.ended("count", turns=2) == cluster.ended("echo", turns=2) == ["completed"] * 2
    assert texts(owner, "echo") == [*"aAbB"]


@pytest.mark.parametrize("kind", ["trio", "asgi"])
def test_sigterm_lets_a_reply_and_a_tool_finish_at_no_cost(cluster, kind):
    owner, heir = cluster.together({"lease": NEVER, "kind": kind}, {"lease": NEVER})
    start(owner, "work", "tool")
    until(lambda: cluster.notes("effects", "tool"))
    with Tab(owner, "count", "c") as leaving, Tab(heir, "count", "c") as tab:
        leaving.ask("go")
        hear(tab, owner)
        owner.process.terminate()
        heard = len(tab.text)
        tab.until(lambda _: len(tab.text) > heard + 200)
        cluster.go()
        assert tab.done()["outcome"] == "completed"
        assert until_closed(leaving) == 1012
        assert owner.process.poll() is None, "it must wait for its tool"
        cluster.go("tool")
        assert owner.process.wait(30) == (0 if kind == "trio" else -signal.SIGTERM)
    assert writers(tab.text) == pids(owner)
    assert cluster.ended("work", "tool") == ["completed"]
    assert cluster.stored("work", "result", "tool") == ["ok", "ok"]
    assert cluster.notes("effects", "tool") == "first\nsecond\n"
    assert cluster.stored("count", "cause") == []
    assert cluster.stored("work", "cause", "tool") == ["handover"]


def test_a_tool_that_outlasts_the_grace_is_unknown_and_its_turn_is_handed_over_not_stopped(cluster):
    owner, _ = cluster.nodes(2, lease=NEVER, grace=0.2)
    start(owner, "work")
    until(lambda: cluster.notes("effects"))
    assert owner.kill(signal.SIGTERM) == 0
    assert cluster.ended("work") == ["completed"]
    assert cluster.stored("work", "result") == ["unknown", "not-run"]
    assert cluster.stored("work", "cause") == ["handover"]
    assert cluster.notes("effects") == "first\n"


def test_nodes_fail_over_behind_pgbouncer_in_session_mode(cluster, postgres):
    cluster.url = cluster.enter_context(pgbouncer(postgres, "session"))
    owner, heir = cluster.nodes(2, lease=NEVER)
    start(owner, "count")
    with Tab(heir, "count", "c") as tab:
        hear(tab.probe(), owner)
        owner.kill()
        hear(tab, heir)
        cluster.go()
        tab.done()
    assert len(writers(tab.text)) == 2
    assert tab.text == texts(heir, "count")[1]
