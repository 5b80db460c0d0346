"""A turn that gets nowhere ends, whatever goes on around it."""

import itertools
import math

import anyio
import pytest

from perdure.adapters import Agent, Budget
from perdure.adapters.models import Pause, ScriptedModel
from tests.adapters.scenes import QUICK, chatting, store_in
from tests.deploys.nodes import Nodes, send
from tests.support.providers import FakeChat
from tests.support.server import until
from tests.support.tab import Tab, user

ASKED = user("Hi", id="asked")
NOISES = {
    "the same message": lambda chat: chat.send(ASKED),
    "the same request": lambda chat: chat.send("Hi", request="request"),
    "a stop of another request": lambda chat: chat.stop("other"),
    "a queued message": lambda chat: chat.send("Hello?"),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("source", ["model", "producer"])
async def test_only_the_attempts_own_activity_resets_the_stall_clock(source, noise):
    attempts = []

    def silent_model(request):
        attempts.append(request)
        return Pause(math.inf)

    async def silent_producer(turn):
        attempts.append(turn)
        yield await anyio.sleep_forever()

    silent = {"model": ScriptedModel(silent_model)} if source == "model" else {"producer": silent_producer}
    async with chatting(Agent("test", stall_timeout=0.2, budget=QUICK, max_queued=1000, **silent)) as chat:
        await chat.send(ASKED, request="request")
        for _ in range(100):  # fifteen times the stall timeout
            await NOISES[noise](chat)
            await anyio.sleep(0.03)
            if len(attempts) > 1:
                return
        pytest.fail("the silent attempt was never cut")


def test_the_crashes_budget_holds_for_a_process_that_dies_after_each_first_token(tmp_path):
    """Neither the SDK's import nor the wait for a first token is progress. The agent's budget is 3."""
    words = (f" word{number}" for number in itertools.count())
    with (
        FakeChat(lambda request: [Pause(1.05), next(words), Pause(math.inf)]) as fake,
        Nodes(store_in(tmp_path), tmp_path) as nodes,
    ):
        node = nodes.start(env={"DEPLOY_PROVIDER": fake.url})
        send(node, "hosted", "c")
        for number in range(3):
            with Tab(node, "hosted", "c") as tab:
                tab.probe().until(lambda _, word=f"word{number}": word in tab.text)
            node.restart()
        until(lambda: len(fake.requests) > 3 or len(node.messages("hosted", "c")) == 2, "the turn to end")
        assert len(fake.requests) == 3
        assert "stopped 3 times in a row" in node.log


class Yielding:
    continuation = "restart"

    def __init__(self, *items):
        self.calls = 0
        self._items = items

    async def stream(self, request):
        self.calls += 1
        for item in self._items:
            yield item


@pytest.mark.parametrize("before", [[], ["Some text"]], ids=["at once", "after text"])
@pytest.mark.parametrize("wrong", [{"type": "text-delta", "delta": "Hi"}, b"Hi", None, 7, ["Hi"]], ids=repr)
async def test_a_model_that_yields_no_model_event_is_called_once_and_the_error_names_the_type(wrong, before):
    model = Yielding(*before, wrong)
    async with chatting(Agent("test", model=model, budget=Budget(backoff=0.001))) as chat:
        with anyio.fail_after(10):
            result = await chat.result(await chat.send("Hi"))
    assert result.outcome == "failed"
    assert type(wrong).__name__ in result.error
    assert model.calls == 1
