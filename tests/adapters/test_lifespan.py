"""`lifespan=`, and how asyncio code is cancelled, with no server."""

import asyncio
from contextlib import asynccontextmanager

import anyio
import pytest

from perdure.adapters import Agent, App, Runtime, ToolContext, tool
from perdure.adapters.models import Call, ScriptedModel
from tests.adapters.scenes import chatting, eventually, on_both_loops, results, scripted, states


def pooled(story):
    @asynccontextmanager
    async def pool():
        story.append("opened")
        yield "the pool"
        await anyio.sleep(0)
        story.append("closed")

    @tool
    def look(context: ToolContext):
        story.append(context.resources)

    return scripted(Call("look"), "Done.", tools=[look], lifespan=pool)


@on_both_loops
async def test_resources_are_open_for_as_long_as_the_runtime_the_app_or_the_single_turn():
    story = []
    agent = pooled(story)
    await agent.generate("Go")
    async with chatting(agent) as chat:
        await chat.result(await chat.send("Go"))
    app = App(agent, "sqlite://")
    async with app.lifespan():
        assert app.runtime.resources(agent) == "the pool"
        chat = app.runtime.chat(agent, "c")
        await chat.result(await chat.send("Go"))
    assert story == ["opened", "the pool", "closed"] * 3


@on_both_loops
async def test_a_lifespan_that_fails_raises_its_own_error_and_those_before_it_close():
    closed = []

    @asynccontextmanager
    async def fine():
        try:
            yield
        finally:
            closed.append(True)

    @asynccontextmanager
    async def broken():
        raise PermissionError
        yield

    with pytest.raises(PermissionError):
        async with Runtime(
            [Agent(each.__name__, producer=print, lifespan=each) for each in (fine, broken)], "sqlite://"
        ):
            pass
    assert closed


async def undecorated():
    yield


@asynccontextmanager
async def as_fastapi_has_it(app):
    yield


@pytest.mark.parametrize(
    ("lifespan", "advice"),
    [
        (undecorated, "asynccontextmanager"),
        (as_fastapi_has_it, "missing a required argument: 'app'"),
        (as_fastapi_has_it(None), "without calling it"),
    ],
)
def test_a_lifespan_of_the_wrong_form_is_refused_with_advice(lifespan, advice):
    with pytest.raises(TypeError, match=advice):
        scripted("Hi.", lifespan=lifespan)


async def winds_up(story):
    try:
        story.append("began")
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.02)
        story.append("wound up")


@pytest.mark.parametrize("kind", ["tool", "tool's task", "producer"])
def test_asyncio_code_is_cancelled_once_so_that_its_clean_up_can_await(kind):
    story = []

    @tool
    async def work():
        await (winds_up(story) if kind == "tool" else asyncio.gather(winds_up(story)))

    async def producer(_):
        yield await winds_up(story)

    async def main():
        agent = Agent("test", producer=producer) if kind == "producer" else scripted(Call("work"), tools=[work])
        async with chatting(agent) as chat:
            await chat.send("Go")
            await eventually(lambda: story)
            await chat.stop()
            assert (await chat.result()).outcome == "stopped"

    asyncio.run(main())
    assert story == ["began", "wound up"]


def test_an_anyio_shield_still_holds_the_cancellation_back():
    story = []

    @tool(timeout=0.01)
    async def work():
        with anyio.CancelScope(shield=True):
            await asyncio.sleep(0.05)
            story.append("committed")
        await winds_up(story)

    result = asyncio.run(scripted(Call("work"), "Done.", tools=[work]).generate("Go"))
    assert states(result) == ["unknown"]
    assert story == ["committed", "began", "wound up"]


def test_a_clean_up_that_never_ends_is_cancelled_too(monkeypatch):
    monkeypatch.setattr("perdure.adapters.runtime.cancellation.WIND_UP_SECONDS", 0.01)

    @tool(timeout=0.01)
    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.Event().wait()

    result = asyncio.run(scripted(Call("work"), "Done.", tools=[work]).generate("Go"))
    assert "timed out" in results(result.message)[0]


async def test_a_summarisers_model_is_warmed_and_closed_with_the_runtime():
    story = []

    class Summariser(ScriptedModel):
        def warm(self):
            story.append("warmed")

        async def aclose(self):
            story.append("closed")

    async with chatting(scripted("Hello.", summariser=Summariser("In short."))):
        await eventually(lambda: story)
    assert story == ["warmed", "closed"]
