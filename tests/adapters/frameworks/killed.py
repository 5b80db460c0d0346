"""Agents for a server that SIGKILLs itself, once, at the point that the user's message names."""

import os
import signal
from pathlib import Path

from perdure.adapters import Agent
from perdure.adapters.frameworks import tool_context
from perdure.adapters.models import Call
from tests.adapters.frameworks import scripted

FOLDER = Path(os.environ["TEST_FOLDER"])


def die_once(point):
    if not (FOLDER / point).exists():
        (FOLDER / point).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def charge(point: str, attempt: int = 0) -> str:
    context = tool_context()
    with (FOLDER / f"{point}.effects").open("a") as effects:
        print(context.idempotency_key, context.caller, file=effects)
    if point != "after":
        die_once(point)
    return "charged"


def look(point: str) -> str:
    return charge(point)


def insists(seen):
    """Asks twice whatever it is told, and in other words after an error."""
    point, results = seen.user[-1], seen.results
    if point == "idempotent":
        return ["Done."] if ("ok", "charged") in results else [Call("look", {"point": point})]
    if results and point == "after":
        die_once(point)
    if len(results) == 2:
        return ["Done."]
    return ["Charging. ", Call("charge", {"point": point, "attempt": sum(kind == "error" for kind, _ in results)})]


producer = getattr(scripted, os.environ["TEST_FRAMEWORK"])(insists, [charge, look], idempotent=["look"])
agent = Agent("shop", producer=producer, authorize=lambda access: "ada")
