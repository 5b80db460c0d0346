"""The agent under test. Each token names the model call that made it, so a token that is lost never comes again."""

import itertools
import os

import anyio
from attrs import evolve

from perdure.adapters import Agent, tool
from perdure.adapters.models import Call, Pause, ScriptedModel
from tests.chaos.audit import STEP_TOKENS, HookRun, Token
from tests.chaos.plants import PLANTS

RATE = 10
BETWEEN_CALLS = 0.1
"""Seconds. A cut that falls in them replaces the step, so every long run has some replacements."""

_calls = itertools.count()


@tool
async def charge(order: str) -> str:
    """Has its effect halfway through."""
    await anyio.sleep(0.2)
    with open(os.environ["CHAOS_EFFECTS"], "a") as effects:
        effects.write(f"{order}\n")
    await anyio.sleep(0.2)
    return "charged"


@tool(idempotent=True)
def look_up(order: str) -> str:
    """Runs in a thread, and may run again."""
    return order


def script(request):
    """Talk and call both tools, ask for the charge once more if it failed, then talk."""
    order = next(message for message in reversed(request.messages) if message["role"] == "user")["parts"][0]["text"]
    charges = [part for message in request.reply for part in message["parts"] if part["type"] == "tool-charge"]
    step = len(charges)
    said = request.prefix.split()
    call = next(_calls)
    fresh = [str(Token(order, step, place, os.getpid(), call)) for place in range(len(said), STEP_TOKENS)]
    text = " ".join(said + fresh) + " "
    if step == 0 or (step == 1 and charges[0]["state"] != "output-available"):
        return [text, Call("charge", {"order": order}), Pause(BETWEEN_CALLS), Call("look_up", {"order": order})]
    return text


async def notify(result):
    """Takes long enough for faults to strike inside it."""
    note(HookRun("began", result.turn, result.idempotency_key))
    await anyio.sleep(0.4)
    note(HookRun("returned", result.turn, result.idempotency_key))


def note(run):
    with open(os.environ["CHAOS_HOOKS"], "a") as hooks:
        hooks.write(f"{run}\n")


agent = Agent("chaos", model=ScriptedModel(script, rate=RATE), tools=[charge, look_up], on_turn_end=notify)
agent.policy = evolve(agent.policy, checkpoint_turns=int(os.environ["CHAOS_CHECKPOINT_TURNS"]))

if os.environ["CHAOS_PLANT"]:
    PLANTS[os.environ["CHAOS_PLANT"]]()
