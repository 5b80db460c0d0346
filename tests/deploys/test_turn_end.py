"""`on_turn_end` runs at least once, with one key for each turn."""

import anyio
import pytest

from perdure.adapters.models import ModelError, Pause
from tests.adapters.scenes import chatting, doomed, eventually, scripted, shown, store_in
from tests.deploys.nodes import Nodes, send
from tests.support.server import until


def hooks_run(nodes, count):
    """Wait for that many calls. Each is given as its process, its key and the reply's text."""
    until(lambda: len(nodes.notes("c", "hooks")) >= count, "the hook to run")
    return [line.split() for line in nodes.notes("c", "hooks")]


def test_a_sigkill_inside_the_hook_runs_it_again_on_the_other_node(postgres, tmp_path):
    with Nodes(postgres.create_database(), tmp_path) as nodes:
        victim, survivor = nodes.start_together(2)
        send(victim, "hooked", "c")
        [(pid, key, _)] = hooks_run(nodes, 1)
        assert int(pid) == victim.process.pid
        victim.kill()
        assert hooks_run(nodes, 2)[1:] == [[str(survivor.process.pid), key, "Hello."]]


def test_a_sigkill_inside_the_hook_runs_it_again_on_a_restarted_sqlite_server(tmp_path):
    with Nodes(store_in(tmp_path), tmp_path) as nodes:
        node = nodes.start()
        send(node, "hooked", "c")
        [(_, key, _)] = hooks_run(nodes, 1)
        node.restart()
        assert hooks_run(nodes, 2)[1:] == [[str(node.process.pid), key, "Hello."]]


async def test_a_hook_that_raises_is_tried_again_and_one_that_returned_is_not(store_url):
    results = []

    def raise_once(result):
        results.append(result)
        if len(results) == 1:
            raise ConnectionError

    agent = scripted("Hello.", on_turn_end=raise_once)
    async with chatting(agent, store_url) as chat:
        await chat.send("First")
        await eventually(lambda: len(results) == 2)
    async with chatting(agent, store_url) as chat:
        await chat.send("Second")
        await eventually(lambda: len(results) == 3)

    first, again, second = results
    assert again == first
    assert second.turn != first.turn
    assert second.idempotency_key != first.idempotency_key


class Stuck:
    """A hook that does not return."""

    def __init__(self):
        self.results = []

    async def __call__(self, result):
        self.results.append(result)
        await anyio.sleep_forever()


@pytest.mark.parametrize(
    ("outcome", "step"),
    [("failed", ["Sorry", ModelError("no.")]), ("stopped", ["Sorry", Pause(3600)])],
    ids=["failed", "stopped"],
)
async def test_a_turn_that_did_not_complete_reaches_the_hook_after_a_crash_too(outcome, step, tmp_path):
    stuck = Stuck()
    async with doomed(scripted(step, on_turn_end=stuck), store_in(tmp_path)) as chat:
        await chat.send("Hi", caller="ada", fields={"page": "home"})
        await shown(chat, "Sorry")
        if outcome == "stopped":
            await chat.stop()
        await eventually(lambda: stuck.results)

    results = []
    async with chatting(scripted(step, on_turn_end=results.append), store_in(tmp_path)):
        await eventually(lambda: results)
    assert results == stuck.results
    assert results[0].outcome == outcome


async def test_a_delete_does_not_lose_the_call_but_takes_the_replys_text(store_url):
    stuck = Stuck()
    async with doomed(scripted("A secret.", on_turn_end=stuck), store_url) as chat:
        await chat.send("Hi", caller="ada")
        await eventually(lambda: stuck.results)
        await chat.delete()

    results = []
    async with chatting(scripted("A secret.", on_turn_end=results.append), store_url) as chat:
        await eventually(lambda: results)
        assert await chat.messages() == []
    [before] = stuck.results
    [after] = results
    assert (after.idempotency_key, after.turn, after.outcome) == (before.idempotency_key, before.turn, "completed")
    assert after.text == ""
