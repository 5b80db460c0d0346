"""The probe's agent in its other forms. `WIDE_SOURCE` and `WIDE_VOCABULARY` choose one."""

import json
import os

from benchmarks.probe_agent import ProbeModel, tokens
from perdure.adapters import Agent, App, tool
from perdure.adapters.models import Call, ModelRequest, ScriptedModel
from perdure.core.wire.checks import text_message

SOURCE = os.environ.get("WIDE_SOURCE", "scripted")
VOCABULARY = os.environ.get("WIDE_VOCABULARY", "ai-sdk")


async def words(script: str):
    """The tokens that a script asks for, at its rate."""
    async for event in ProbeModel().stream(ModelRequest([text_message("script", script)])):
        if isinstance(event, str):
            yield event


@tool
async def fill(size: int) -> str:
    """Return a result of this size."""
    return "x" * size


def many_calls(request: ModelRequest):
    script = json.loads(request.user_text)
    if "calls" in script and not request.reply:
        return [Call("fill", {"size": script["bytes"]})] * script["calls"]
    return tokens(script["tokens"])


async def chunks(turn):
    yield {"type": "text-start", "id": "t"}
    async for word in words(turn.text):
        yield {"type": "text-delta", "id": "t", "delta": word}


SOURCES = {
    "scripted": lambda: {"model": ProbeModel()},
    "calls": lambda: {"model": ScriptedModel(many_calls), "tools": [fill]},
    "producer": lambda: {"producer": chunks},
}

agent = Agent("chat", vocabulary=VOCABULARY, **SOURCES[SOURCE]())


def asgi() -> App:
    return App(agent, os.environ["WIDE_STORE"])
