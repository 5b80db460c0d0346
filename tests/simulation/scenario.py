"""What stays fixed during one run: the agent's policy, the cluster, and what the model means to say."""

from random import Random
from typing import NamedTuple

from perdure.core.policy import Budget, Policy

TOOLS = ("plain", "idempotent", "reconciled", "thread", "gated", "client")

Script = tuple[tuple[str, ...], ...]
"""The tools that each step calls. A step with no call follows the last."""


class Scenario(NamedTuple):
    policy: Policy
    script: Script = ()
    nodes: int = 2
    tabs: int = 2
    readers: int = 1
    limit: int | None = None
    naive: bool = False
    """The producer starts from the top each time, whatever the reply holds."""
    insists: bool = False
    """The model asks once more for a call that gave an error."""
    broken: bool = False
    """Every attempt fails after one token, also once the faults have stopped."""
    attentive: bool = True
    """A person answers every question in the end."""
    skews: tuple[float, ...] = (0.0, 0.0, 0.0)
    terse: bool = False
    """A step's text comes in two pieces instead of four, and a call comes whole."""


def draw(random: Random) -> Scenario:
    pick, chance = random.choice, random.random
    producer = chance() < 0.35
    naive = producer and chance() < 0.5
    strategies = ("restart", "prefill") if producer else ("prefill", "anchor", "reattach", "restart")
    policy = Policy(
        codec=pick(("ai-sdk", "ag-ui", "pi")),
        source="producer" if producer else "model",
        continuation="restart" if naive else pick(strategies),
        overlap=pick(("queue", "latest", "drop")),
        persist=chance() < 0.75,
        asks_on_recovery=chance() < 0.2,
        on_tool_error=pick(("stop", "continue")),
        budget=pick((Budget(), Budget(), Budget(interruptions=3, crashes=2, errors=2))),
        max_queued=pick((2, 16)),
    )
    tools = TOOLS[:4] if naive else TOOLS
    return Scenario(
        policy,
        script=tuple(tuple(random.choices(tools, k=pick((1, 2, 2, 3)))) for _ in range(pick((0, 1, 1, 1, 2)))),
        nodes=pick((1, 2, 2, 3)),
        tabs=pick((1, 2)),
        limit=pick((None, 1, 2)),
        naive=naive,
        insists=chance() < 0.6,
        broken=chance() < 0.02,
        attentive=chance() < 0.7,
        skews=(0.0, pick((0.0, -300.0, 2.0)), pick((0.0, 300.0))),
        terse=chance() < 0.5,
    )
