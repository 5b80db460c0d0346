"""What the tests of the runtime share: a process that dies, both event loops, and ways to read a reply."""

import functools
from contextlib import asynccontextmanager

import anyio

from perdure.adapters import Agent, Budget, Runtime
from perdure.adapters.models import ScriptedModel

QUICK = Budget(backoff=0.001)


def scripted(*steps, continuation="prefill", **settings):
    """An agent whose model takes these steps, or asks the one function that is given."""
    script = steps[0] if callable(steps[0]) else list(steps)
    return Agent("test", model=ScriptedModel(script, continuation=continuation), **{"budget": QUICK} | settings)


@asynccontextmanager
async def chatting(agent, store="sqlite://", **settings):
    async with Runtime(agent, store, **settings) as runtime:
        yield runtime.chat(agent, "chat")


@asynccontextmanager
async def doomed(agent, store):
    """A runtime that is torn down at the end of the block, with no handover."""
    with anyio.CancelScope() as scope:
        async with chatting(agent, store) as chat:
            yield chat
            scope.cancel()
            await anyio.lowlevel.checkpoint()


def store_in(folder):
    return f"sqlite:///{folder / 'store.db'}"


async def eventually(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.002)


async def shown(chat, text):
    """Wait until a viewer has been sent `text`."""
    chunks, seen = chat.follow(), ""
    with anyio.fail_after(30):
        while text not in seen:
            seen += (await anext(chunks)).get("delta", "")
    await chunks.aclose()


def on_both_loops(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        for backend in ("trio", "asyncio"):
            anyio.run(functools.partial(test, *args, **kwargs), backend=backend)

    return run


def calls_in(*messages):
    return [part for message in messages for part in message["parts"] if "toolCallId" in part]


def results(*messages):
    """Each call's output, or else its error or its state."""
    return [part.get("output", part.get("errorText", part["state"])) for part in calls_in(*messages)]


def states(result):
    return [call.state for call in result.calls]
