"""What stays fixed during one run: the agent and its next release, the cluster, and what the model means to say."""

from random import Random
from typing import Literal, NamedTuple

from attrs import evolve

from perdure.core import writer
from perdure.core.policy import Budget, Policy
from perdure.storage import payloads
from tests.simulation.link import CALLS

AGENT = "agent"
SERVER_TOOLS = ("plain", "idempotent", "reconciled", "streaming", "thread", "stepped", "committing")
TOOLS = (*SERVER_TOOLS, "gated", "client")
CHILDREN = ("child", "asker", "manager")
MODEL_TOOLS = ("outside", *CHILDREN)
"""One hands its call to the outside world, and the others are sub-agents. A producer can call none of them."""
VOCABULARIES = ("ai-sdk", "ag-ui", "pi")
_FAVOURED = ("", "", "", "", "fail", "fail", "crash", "drain", "lapse", "lose", "reject", "refuse", "raise", "repeat")

Script = tuple[tuple[str, ...], ...]
"""The tools that each step calls. A step with no call follows the last."""

ToolChange = Literal["none", "idempotence", "name", "parameters"]
"""What a release did to the idempotent tool. `idempotence` also makes the plain one idempotent."""


class Release(NamedTuple):
    policy: Policy
    tools: ToolChange = "none"


class Scenario(NamedTuple):
    policy: Policy
    script: Script = ()
    upgrade: Release | None = None
    """Node 1 begins on this release, and each restart of a node changes from one release to the other."""
    nodes: int = 2
    shared: bool = True
    conversations: int = 1
    tabs: int = 2
    readers: int = 1
    """Like `tabs`, for each conversation."""
    limit: int | None = None
    naive: bool = False
    """The producer starts from the top each time, whatever the reply holds."""
    insists: bool = False
    """The model asks once more for a call that gave an error."""
    broken: bool = False
    """Every attempt fails after one token, also once the faults have stopped."""
    attentive: bool = True
    """A person answers every question in the end."""
    refuses: Literal["too-long", "content"] | None = None
    """The provider takes only a few earlier messages, or never takes a conversation's first as an earlier one."""
    wait_timeout: float | None = None
    hook_is_down: bool = False
    """Every call of `on_turn_end` fails, also once the faults have stopped."""
    earlier_turns: int = 0
    """How many turns each conversation has had, with no fault, when the run begins."""
    slow_to_cancel: bool = False
    """A cancelled tool takes a step to clean up."""
    newer: bool = False
    """Now and then a node of a newer version posts an input or writes a record."""
    payload_bytes: int = payloads.LARGE
    """A value of this size is cut out of its row and stored once."""
    pack_rows: int = writer.PACK_ROWS
    """This many rows of chunks are stored again as one."""
    slow_calls: tuple[str, ...] = CALLS
    """The store's calls that take two steps. The others are answered at once."""
    favoured: str = ""
    """A fault, or a kind of input, that a seed chooses far more often than the others."""
    cuts_tools: bool = False
    """A seed also favours the loss of a node that is running a tool."""
    skews: tuple[float, ...] = (0.0, 0.0, 0.0)
    terse: bool = False
    """A step's text comes in two pieces instead of four, and a call comes whole."""

    def release(self, node: int, restarts: int) -> Release:
        if self.upgrade and (node + restarts) % 2:
            return self.upgrade
        return Release(self.policy)


def draw(random: Random) -> Scenario:
    pick = random.choice
    chance = random.random
    producer = chance() < 0.35
    naive = producer and chance() < 0.5
    policy = _draw_policy(random, producer=producer, naive=naive)
    tools = SERVER_TOOLS if naive else TOOLS
    delegates = not producer and chance() < 0.3
    if delegates:
        tools += MODEL_TOOLS * 2
    refuses = pick(("too-long", "content")) if chance() < 0.15 else None
    nodes = pick((1, 2, 2, 2, 3))
    return Scenario(
        policy,
        script=tuple(tuple(random.choices(tools, k=pick((1, 2, 2, 3)))) for _ in range(pick((0, 1, 1, 1, 2)))),
        upgrade=_draw_upgrade(random, policy, naive=naive, delegates=delegates) if chance() < 0.35 else None,
        nodes=nodes,
        shared=nodes > 1 or chance() < 0.25,
        conversations=pick((1, 1, 1, 2, 3)),
        tabs=pick((1, 2)),
        limit=pick((None, 1, 2)),
        naive=naive,
        insists=chance() < 0.6,
        broken=chance() < 0.02,
        attentive=chance() < 0.7,
        refuses=refuses,
        wait_timeout=pick((None, None, None, 30.0)),
        hook_is_down=chance() < 0.02,
        earlier_turns=pick((2, 3, 5) if refuses == "too-long" else (0, 0, 0, 0, 1, 2, 3)),
        slow_to_cancel=chance() < 0.5,
        newer=nodes > 1 and chance() < 0.12,
        payload_bytes=pick((40, payloads.LARGE, payloads.LARGE)),
        pack_rows=pick((1, writer.PACK_ROWS)),
        slow_calls=tuple(call for call in CALLS if call == "write" or chance() < 0.4),
        favoured=pick(_FAVOURED),
        cuts_tools=chance() < 0.3,
        skews=(0.0, pick((0.0, -300.0, 2.0)), pick((0.0, 300.0))),
        terse=chance() < 0.5,
    )


def _draw_policy(random: Random, *, producer: bool, naive: bool) -> Policy:
    pick = random.choice
    strategies = ("restart", "prefill") if producer else ("prefill", "anchor", "reattach", "restart")
    return Policy(
        codec=pick(VOCABULARIES),
        source="producer" if producer else "model",
        continuation="restart" if naive else pick(strategies),
        overlap=pick(("queue", "latest", "drop", "steer")),
        persist=random.random() < 0.75,
        asks_on_recovery=random.random() < 0.2,
        on_tool_error=pick(("stop", "continue")),
        budget=pick((*[Budget()] * 4, Budget(interruptions=3, crashes=2, errors=2), Budget(interruptions=2))),
        max_queued=pick((2, 16)),
        delivers_turn_ends=random.random() < 0.5,
        checkpoint_turns=pick((1, 1, 2, 32)),
        checkpoint_bytes=pick((500, 2**18, 2**18)),
    )


def _draw_upgrade(random: Random, policy: Policy, *, naive: bool, delegates: bool) -> Release:
    policy = evolve(policy, codec=random.choice(VOCABULARIES))
    if random.random() < 0.15:
        policy = evolve(policy, delivers_turn_ends=not policy.delivers_turn_ends)
    if not (naive or delegates) and policy.continuation in ("restart", "prefill") and random.random() < 0.15:
        policy = evolve(policy, source="model" if policy.source == "producer" else "producer")
    # A producer that starts from the top is known by asking for the same calls again, so it must not rename them.
    changes = ("none", "idempotence") if naive else ("none", "idempotence", "name", "parameters")
    return Release(policy, random.choice(changes))
