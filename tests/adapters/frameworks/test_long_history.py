"""A turn in a long chat reads from the store only what its model is shown, unless the app's code may want more."""

import json

import pytest

from perdure.adapters import Agent, Runtime
from perdure.adapters.frameworks.langgraph import langgraph_producer
from perdure.adapters.frameworks.openai_agents import openai_agents_producer
from perdure.adapters.frameworks.pydantic_ai import pydantic_ai_producer
from perdure.adapters.models import Call, ScriptedModel
from perdure.core.wire.checks import text_message
from tests.adapters.frameworks import scripted
from tests.adapters.frameworks.scripted import ask, calls_of, on_asyncio

PRODUCERS = {
    "pydantic-ai": (pydantic_ai_producer, scripted.pydantic_ai_agent),
    "langgraph": (langgraph_producer, scripted.langgraph_agent),
    "openai-agents": (openai_agents_producer, scripted.openai_agents_agent),
}
OLD_CALL = {"type": "tool-look", "toolCallId": "call_0", "state": "output-available", "input": {}, "output": "Old."}


def look() -> str:
    """Look."""
    return "Seen."


def looks_when_told(seen):
    return [Call("look", {})] if seen.user[-1] == "Look" and not seen.results else [f"Heard {seen.user[-1]}"]


def agent_with(**source):
    return Agent("a", context_window=2000, summariser=lambda request: "They talked.", **source)


async def reloaded_turn(agent, folder, length, text="Look"):
    """The result of a new process's first turn in a chat of about `length` messages, and how many it then holds."""
    store = f"sqlite:///{folder}/{length}.db"
    history = [text_message(f"m{number}", f"Message {number:06}. " + "word " * 70) for number in range(length)]
    history[1] = {"id": "m1", "role": "assistant", "parts": [OLD_CALL]}
    async with Runtime(agent, store) as runtime:
        await runtime.chat("a", "c").import_messages(history)
        for _ in range(2):
            await ask(runtime)
    async with Runtime(agent, store) as runtime, runtime.node.room(("a", "c")) as room:
        result = await ask(runtime, text)
        return result, len(room.core.state.transcript.in_memory)


@pytest.mark.parametrize("framework", PRODUCERS)
@on_asyncio
async def test_a_framework_reads_only_what_is_shown_and_repeats_no_old_call_id(framework, tmp_path):
    producer, build = PRODUCERS[framework]
    result, held = await reloaded_turn(agent_with(producer=producer(build(looks_when_told, [look]))), tmp_path, 1000)
    [call] = calls_of(result.message)
    assert (result.text, call["output"]) == ("Heard Look", "Seen.")
    assert call["toolCallId"] != OLD_CALL["toolCallId"]
    assert held < 40


@on_asyncio
async def test_options_is_still_given_the_whole_history(tmp_path):
    lengths = []

    def options(turn):
        lengths.append(len(turn.messages))
        return {}

    producer = pydantic_ai_producer(scripted.pydantic_ai_agent(looks_when_told, [look]), options=options)
    await reloaded_turn(agent_with(producer=producer), tmp_path, 1000)
    assert lengths[-1] == 1005


@on_asyncio
async def test_a_graph_keeps_its_thread_when_the_first_message_is_far_behind(tmp_path):
    from langgraph.checkpoint.memory import InMemorySaver

    graph = scripted.langgraph_agent(looks_when_told, [look]).copy({"checkpointer": InMemorySaver()})
    result, held = await reloaded_turn(agent_with(producer=langgraph_producer(graph)), tmp_path, 1000)
    assert (result.text, list(graph.checkpointer.storage)) == ("Heard Look", ["a/c/m0"])
    assert held < 40


@on_asyncio
async def test_prepare_step_reads_only_what_is_shown(tmp_path):
    seen = []
    agent = agent_with(
        model=ScriptedModel("Hi."), prepare_step=lambda step: seen.append((step.turn.text, step.messages))
    )
    _, held = await reloaded_turn(agent, tmp_path, 1000)
    text, messages = seen[-1]
    assert (text, "They talked." in json.dumps(messages)) == ("Look", True)
    assert held < 40


@on_asyncio
async def test_prepare_step_is_told_in_a_short_chat_too_that_it_has_no_whole_history():
    agent = Agent("a", model=ScriptedModel("Hi."), prepare_step=lambda step: step.turn.messages)
    async with Runtime(agent, "sqlite://") as runtime:
        assert "Read step.messages instead" in (await ask(runtime)).error
