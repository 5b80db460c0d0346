"""The agents that the end-to-end tests serve. They note what they do, and wait for their cues, in E2E_FOLDER."""

import math
import os
import signal
import threading
import time
from pathlib import Path

import anyio

from perdure.adapters import Agent, ToolContext, tool
from perdure.adapters.models import Call, Finish, ModelError, Pause, ScriptedModel, ToolCall
from perdure.core.turn.from_model import whole_call
from tests.adapters.scenes import calls_in, results

CODECS = ["ai-sdk", "ag-ui", "pi"]
SOURCES = ["model", "producer"]
HEAD, TAIL, AFRESH = "These words come before the cut, ", "and these come after it.", "This is another answer."


def note(name, line=""):
    with Path(os.environ["E2E_FOLDER"], name).open("a") as file:
        file.write(f"{line}\n")


def noted(name):
    return Path(os.environ["E2E_FOLDER"], name).exists()


async def cue(name):
    while not noted(name):
        await anyio.sleep(0.05)


async def words(name, prefix):
    """The reply to the message `name`: its first half, and on cue its second."""
    if not prefix and noted("killed"):
        rest = AFRESH
    elif not prefix:
        yield HEAD
        await cue(f"{name}.go")
        rest = TAIL
    else:
        rest = (HEAD + TAIL)[len(prefix) :]
    note(f"{name}.generated", rest.strip())
    for at in range(0, len(rest), 5):
        yield rest[at : at + 5]


@tool
async def look(name: str):
    note(f"{name}.looked")
    return "seen"


class Speaker:
    continuation = "prefill"

    async def stream(self, request):
        name = request.user_text
        if name.endswith("tool") and not calls_in(*request.reply):
            yield ToolCall(0, "c", "look", f'{{"name": "{name}"}}')
        else:
            async for text in words(name, request.prefix):
                yield text
        yield Finish()


async def speak(turn):
    codec = turn.codec
    if turn.text.endswith("tool") and not turn.partial.has_settled_tool_results:
        for chunk in whole_call(codec, "c", "look", {"name": turn.text}, turn.id):
            yield chunk
        for chunk in codec.output("c", "look", await look(turn.text)):
            yield chunk
    lane = codec.lane("text", f"{turn.id}-{turn.attempt}", 0)
    for chunk in codec.open(lane):
        yield chunk
    async for text in words(turn.text, turn.prefix):
        yield codec.delta(lane, text)
    for chunk in codec.close(lane):
        yield chunk


@tool
def charge(wording: str, context: ToolContext):
    """The conversation's name says where in this the process is to die."""
    place = context.conversation
    if place == "before":
        note("before.ready")
        time.sleep(60)
    if place == "returning":
        note("returning.ready")
        while not noted("fire"):
            time.sleep(0.01)
    note(f"{place}.effects", context.idempotency_key)
    if place == "returning":
        threading.Timer(0.0005, os.kill, [os.getpid(), signal.SIGKILL]).start()
    if place in ("inside", "reconciled"):
        note(f"{place}.ready")
        time.sleep(60)
    return "charged"


def find_charge(context: ToolContext):
    return "charged" if context.conversation == "reconciled" and noted("reconciled.effects") else None


charge.reconcile = find_charge


@tool(idempotent=True)
async def prepare(context: ToolContext):
    note("queued.ready", context.idempotency_key)
    await cue("killed")


@tool(needs_approval=True)
async def refund(cents: int, context: ToolContext):
    note(f"{context.conversation}.effects", cents)
    return cents


async def cashier(request):
    """After an error it asks again in other words, up to three times."""
    place, so_far = request.user_text, results(*request.reply)
    if place == "approval":
        return "Done." if so_far else [Call("refund", {"cents": 5}, "r"), Call("locate", id="l")]
    if place == "after" and so_far:
        note("after.ready")
        await cue("killed")
    if "charged" in so_far or len(so_far) >= 3:
        return "Done."
    return [*[Call("prepare")] * (place == "queued" and not so_far), Call("charge", {"wording": f"try {len(so_far)}"})]


def echo(request):
    if request.user_text == "fail":
        return [HEAD, ModelError("No credit.")]
    return [HEAD, Pause(math.inf)] if request.user_text == "wait" else f"Re: {request.user_text}"


locate = tool(name="locate", client=True)(lambda: None)
how = {"model": {"model": Speaker(), "tools": [look]}, "producer": {"producer": speak, "continuation": "prefill"}}
agents = [
    Agent(f"{codec}.{source}.{persist}", vocabulary=codec, persist=persist, **how[source])
    for codec in CODECS
    for source in SOURCES
    for persist in (True, False)
]
agents += [
    Agent("shop", model=ScriptedModel(cashier), tools=[charge, prepare, refund, locate], tool_call_concurrency=1),
    *(Agent(overlap, model=ScriptedModel(echo), overlap=overlap) for overlap in ("queue", "latest", "drop")),
]
