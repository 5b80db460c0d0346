"""Agents that a test steers through files in `NODES_FOLDER`: each waits for `CONVERSATION.go`."""

import itertools
import os
from pathlib import Path

import anyio

from perdure.adapters import Agent, tool
from perdure.adapters.models import Call, ScriptedModel
from perdure.adapters.tools import ToolContext

FLOOD_CHARS = 24 * 2**20


def _file(conversation, kind):
    return Path(os.environ["NODES_FOLDER"], f"{conversation}.{kind}")


def _note(conversation, kind, text):
    with _file(conversation, kind).open("a") as file:
        file.write(text)


async def _gate(conversation):
    while not _file(conversation, "go").exists():
        await anyio.sleep(0.01)


async def count(turn):
    """Each word has its place and its writer, so that one which was shown and not stored never comes again."""
    for place in itertools.count(len(turn.partial.text.split())):
        yield f"{place}:{os.getpid()} "
        if _file(turn.conversation, "go").exists():
            return
        await anyio.sleep(0.02)


async def flood(turn):
    """Words of the size that the message names, as fast as they are taken. `.made` grows by a byte for each."""
    size = int(turn.text)
    for place in range(FLOOD_CHARS // size):
        if _file(turn.conversation, "go").exists():
            break
        _note(turn.conversation, "made", ".")
        yield f"{place}:{os.urandom(size // 2).hex()} "
        await anyio.sleep(0.002)
    await _gate(turn.conversation)


async def echo(turn):
    if turn.text.startswith("raise"):
        raise RuntimeError(turn.text)
    yield turn.text.upper()


async def dawdle(result):
    _note(result.conversation, "hook", "started\n")
    await _gate(result.conversation)
    _note(result.conversation, "hook", "ended\n")


@tool
async def first(context: ToolContext) -> str:
    """Runs until the gate opens."""
    _note(context.conversation, "effects", "first\n")
    await _gate(context.conversation)
    return "first done"


@tool
async def second(context: ToolContext) -> str:
    """Ends at once."""
    _note(context.conversation, "effects", "second\n")
    return "second done"


@tool(needs_approval=True)
async def gated(context: ToolContext) -> str:
    """Needs a person's approval."""
    _note(context.conversation, "effects", "gated\n")
    return "gated done"


agents = [
    Agent("count", producer=count, continuation="prefill"),
    Agent("flood", producer=flood, stall_timeout=float(os.environ.get("NODES_STALL", 120))),
    Agent("echo", producer=echo),
    Agent("dawdle", producer=echo, on_turn_end=dawdle),
    Agent(
        "work",
        model=ScriptedModel([[Call("first"), Call("second")], "The end."]),
        tools=[first, second],
        tool_call_concurrency=1,
    ),
    Agent("ask", model=ScriptedModel([Call("gated", id="call"), "The end."]), tools=[gated]),
]
