"""Agents for real nodes. A test steers them through files in `DEPLOY_FOLDER`: each waits for `CONVERSATION.go`."""

import itertools
import os
from pathlib import Path

import anyio

from perdure.adapters import Agent, Budget, CallSettings, ToolContext, tool
from perdure.adapters.models import Call, Finish, OpenAIChat, ScriptedModel

FOLDER = Path(os.environ["DEPLOY_FOLDER"])
DEPLOY = os.environ.get("DEPLOY")
"""Either "old" or "new". If set, there is an agent for each change of vocabulary."""
PROVIDER = os.environ.get("DEPLOY_PROVIDER")
"""The URL of a fake provider. If set, there is an agent that calls it."""


def note(conversation, kind, line):
    with (FOLDER / f"{conversation}.{kind}").open("a") as file:
        file.write(f"{line}\n")


def may_go(conversation):
    return (FOLDER / f"{conversation}.go").exists()


@tool
async def charge(context: ToolContext) -> str:
    note(context.conversation, "effects", "charge")
    return "charged"


class Counting:
    """A model that charges, and then counts until it may end. Each word has its place and its process."""

    continuation = "prefill"

    def __init__(self, conversation):
        self._conversation = conversation

    async def stream(self, request):
        if not request.reply:
            async for event in ScriptedModel(Call("charge")).stream(request):
                yield event
            return
        note(self._conversation, "counts", os.getpid())
        for place in itertools.count(len(request.prefix.split())):
            yield f" {place}:{os.getpid()}"
            if may_go(self._conversation):
                break
            await anyio.sleep(0.02)
        yield Finish()


def counting(name, vocabulary="ai-sdk"):
    def choose(turn):
        return CallSettings(model=Counting(turn.conversation))

    return Agent(name, model=Counting(""), tools=[charge], vocabulary=vocabulary, prepare_call=choose)


async def dawdle(result):
    note(result.conversation, "hooks", f"{os.getpid()} {result.idempotency_key} {result.text}")
    while not may_go(result.conversation):
        await anyio.sleep(0.01)


agents = [counting("count"), Agent("hooked", model=ScriptedModel("Hello."), on_turn_end=dawdle)]

if DEPLOY:
    for old, new in itertools.permutations(["ai-sdk", "ag-ui", "pi"], 2):
        agents.append(counting(f"{old}-to-{new}", old if DEPLOY == "old" else new))

if PROVIDER:
    model = OpenAIChat("m", base_url=PROVIDER, api_key="none", continuation="prefill")
    agents.append(Agent("hosted", model=model, tools=[charge], budget=Budget(crashes=3)))
