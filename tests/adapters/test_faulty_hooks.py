"""A `sys.exit`, or another task's cancellation, that comes out of the app's code does not stop the runtime."""

import asyncio

import pytest

from perdure.adapters import Agent, Runtime
from perdure.adapters.models import Cut, ScriptedModel

pytestmark = pytest.mark.parametrize("fault", [SystemExit, asyncio.CancelledError])


def test_the_turn_recovers_by_its_own_policy_when_on_recovery_raises(fault, caplog):
    def on_recovery(_):
        raise fault

    agent = Agent("support", model=ScriptedModel([["One, ", Cut(), "two."]]), on_recovery=on_recovery)
    assert asyncio.run(agent.generate("Count")).text == "One, two."
    assert "on_recovery failed" in caplog.text


def test_a_producers_erase_that_raises_is_tried_again(fault):
    tries = []
    erased = asyncio.Event()

    async def producer(_):
        yield "Hello."

    async def erase(*key):
        tries.append(key)
        if len(tries) == 1:
            raise fault
        erased.set()

    async def main():
        async with Runtime(Agent("support", producer=producer), "sqlite://") as runtime, asyncio.timeout(30):
            chat = runtime.chat("support", "ada")
            await chat.result(await chat.send("Hi"))
            await chat.delete()
            await erased.wait()

    producer.erase = erase
    asyncio.run(main())
    assert tries == [("support", "ada")] * 2
