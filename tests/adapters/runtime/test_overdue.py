"""Timers that all came due while no node was running."""

import time

import anyio

from perdure.adapters import Agent, Runtime
from perdure.adapters.models import ScriptedModel
from perdure.adapters.runtime import node
from perdure.storage import bulletin
from tests.adapters.frameworks.scripted import on_asyncio
from tests.adapters.scenes import eventually, store_in


def after_a_day(monkeypatch):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 86_400)


@on_asyncio
async def test_a_node_takes_as_many_as_it_has_room_for_and_each_fires_once(tmp_path, monkeypatch):
    monkeypatch.setattr(node, "MOST_AT_WORK", 4)
    monkeypatch.setattr(node, "FEWEST_DUE", 0)
    monkeypatch.setattr(bulletin, "PAUSE", 0.02)
    asked = []
    may_answer = anyio.Event()

    async def reply(request):
        asked.append(int(request.user_text))
        await may_answer.wait()
        return "It is time."

    agent = Agent("chat", model=ScriptedModel(reply))
    async with Runtime(agent, store_in(tmp_path)) as runtime:
        for number in range(20):
            await runtime.chat(agent, f"c{number}").send(str(number), at=time.time() + 3600)
    after_a_day(monkeypatch)
    async with Runtime(agent, store_in(tmp_path)):
        await eventually(lambda: len(asked) >= 4)
        await anyio.sleep(10 * bulletin.PAUSE)
        assert len(asked) == 4
        may_answer.set()
        await eventually(lambda: len(asked) >= 20)
    assert sorted(asked) == list(range(20))


@on_asyncio
async def test_those_of_one_conversation_fire_in_the_order_of_their_times(tmp_path, monkeypatch):
    asked = []
    agent = Agent("chat", model=ScriptedModel(lambda request: asked.append(request.user_text) or "It is time."))
    async with Runtime(agent, store_in(tmp_path)) as runtime:
        for hours in (3, 1, 2):
            await runtime.chat(agent, "chat").send(str(hours), at=time.time() + 3600 * hours)
    after_a_day(monkeypatch)
    async with Runtime(agent, store_in(tmp_path)):
        await eventually(lambda: len(asked) == 3)
    assert asked == ["1", "2", "3"]
