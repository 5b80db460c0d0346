"""The agent under test. Each token names the model call that made it, so a token that is lost never comes again."""

import itertools
import os

import anyio

from perdure.adapters import Agent, tool
from perdure.adapters.models import Call, ScriptedModel
from tests.chaos.audit import STEP_TOKENS, Token
from tests.chaos.plants import PLANTS

RATE = 10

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
    step, said, call = len(charges), request.prefix.split(), next(_calls)
    fresh = [str(Token(order, step, place, os.getpid(), call)) for place in range(len(said), STEP_TOKENS)]
    text = " ".join(said + fresh) + " "
    if step == 0 or (step == 1 and charges[0]["state"] != "output-available"):
        return [text, Call("charge", {"order": order}), Call("look_up", {"order": order})]
    return text


agent = Agent("chaos", model=ScriptedModel(script, rate=RATE), tools=[charge, look_up])

if plant := os.environ.get("CHAOS_PLANT"):
    PLANTS[plant]()
