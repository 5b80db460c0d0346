"""Every interleaving of a small configuration: `python -m tests.simulation.search`.

One message gets a reply with text, two tool calls (one plain, one idempotent) and more text, on two bare cores.

Atomic steps: a write reaching the store; its answer reaching the node; a claim, with its read; a follower's read; each
piece of the model's output, and its end; a tool's effect; a tool's return; a crash of the owner; a viewer joining.
One event, with the commands that it releases, is part of one step, so frames arrive at once.

Reductions:
- Time stands still. Timers fire only when nothing else can happen, so there are no stalls and no lease expiry.
- The first viewer is the tab that sent the message, and is gone once its node crashes. The second joins once, at any
  moment, on either node. Joining, probing and taking the offer are one step.
- The model writes on only when its node has no write in progress. The runtime gathers chunks in the same way.
- States that are equal are visited once. The core is deterministic, so each of its transitions is computed once.
"""

import io
import pickle
import time
from collections import deque
from enum import Enum
from hashlib import blake2b
from types import BuiltinMethodType
from typing import Any, NamedTuple

import click
import msgspec

from perdure.core import Conversation
from perdure.core import events as e
from perdure.core.codecs.codec import Codec
from perdure.core.policy import Policy
from tests.simulation.bare import Pair, Step
from tests.simulation.scenario import Scenario

_PLAIN = {str, bytes, msgspec.UnsetType, int, float, bool, type(None)}


class Figures(NamedTuple):
    states: int
    transitions: int
    endings: int
    core_states: int


class _Core(NamedTuple):
    """One state of the real core: its number, and what a driver reads from it."""

    number: int
    head: int
    committed: int


class _Cores:
    """Every distinct state of the real core that was reached, and the transitions between them."""

    def __init__(self, policy: Policy) -> None:
        self._shared = (policy, policy.codec)
        """These never change, so they are pickled by reference."""
        self.frozen: list[bytes] = []
        self._known: dict[bytes, _Core] = {}
        self._moves: dict[tuple[int, bytes], tuple[_Core, list[Any]]] = {}
        self.start = self._add(Conversation("agent", "chat", policy))

    def move(self, number: int, event: e.Event) -> tuple[_Core, list[Any]]:
        key = number, _digest(repr(event).encode())
        if key not in self._moves:
            core = pickle.loads(self.frozen[number])
            commands = core.handle(event)
            self._moves[key] = self._add(core), commands
        return self._moves[key]

    def _add(self, core: Conversation) -> _Core:
        digest = _digest(repr(_flat(core, {})).encode())
        if digest not in self._known:
            self._known[digest] = _Core(len(self.frozen), core.head, core.committed)
            file = io.BytesIO()
            pickler = pickle.Pickler(file)
            pickler.dispatch_table = dict.fromkeys(map(type, self._shared), self._by_reference)
            pickler.dump(core)
            self.frozen.append(file.getvalue())
        return self._known[digest]

    def _by_reference(self, thing: object) -> tuple[Any, ...]:
        return _shared, (self._shared.index(thing),)


class _StandIn:
    """Takes a core's place in a `Pair`, and holds only the number of its state."""

    cores: _Cores

    def __init__(self) -> None:
        self.number, self.head, self.committed = self.cores.start

    def handle(self, event: e.Event) -> list[Any]:
        core, commands = self.cores.move(self.number, event)
        self.number, self.head, self.committed = core
        return commands


def _shared(at: int) -> object:
    return _StandIn.cores._shared[at]


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


def _flat(value: Any, seen: dict[int, int]) -> Any:
    """A value as nested lists that are equal for equal states, whatever strings happen to be shared."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is dict:
        return [(_flat(key, seen), _flat(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return [item if type(item) in _PLAIN else _flat(item, seen) for item in value]
    if isinstance(value, Enum):
        return value.name
    if kind is set:
        return sorted(map(repr, value))
    if isinstance(value, msgspec.Struct):
        return [kind.__name__, *_flat(msgspec.structs.astuple(value), seen)]
    if kind is msgspec.Raw:
        return bytes(value)
    if isinstance(value, Codec | Policy | BuiltinMethodType):
        return None
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = len(seen)
    names = vars(value) if hasattr(value, "__dict__") else kind.__slots__
    return [kind.__name__, *(_flat(getattr(value, name), seen) for name in names if name != "__weakref__")]


class _Left(NamedTuple):
    """What may still be done to the pair."""

    crashes: int
    joins: int

    def choices(self, pair: Pair) -> list[Step]:
        crashes = [("crash",)] if self.crashes and pair.at.owner is not None else []
        joins = [("join", 0), ("join", 1)] if self.joins else []
        return crashes + joins

    def after(self, step: Step) -> "_Left":
        return _Left(self.crashes - (step[0] == "crash"), self.joins - (step[0] == "join"))


def _freeze(pair: Pair, left: _Left) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True  # with no memo, equal worlds give equal bytes
    pickler.dump((pair.at, left))
    return file.getvalue()


def search(crashes: int, joins: int, limit: int | None = None, codec: str = "ai-sdk") -> Figures:
    """Raises `Violation`, with the steps that lead to it as a note."""
    policy = Policy(codec=codec, source="model", continuation="prefill")
    _StandIn.cores = _Cores(policy)
    pair = Pair(Scenario(policy, (("plain", "idempotent"),), limit=limit, terse=True), _StandIn)
    stack: list[tuple[bytes, tuple[Any, ...]]] = [(_freeze(pair, _Left(crashes, joins)), ())]
    seen = set[bytes]()
    transitions = endings = 0
    while stack:
        frozen, path = stack.pop()
        pair.at, left = pickle.loads(frozen)
        steps = [*(pair.due() or [("check_at_rest",)]), *left.choices(pair)]
        for position, step in enumerate(steps):
            if position:
                pair.at, left = pickle.loads(frozen)
            try:
                pair.do(step)
            except Exception as error:
                error.add_note(f"after the steps {_unwound((path, step))}")
                raise
            if step == ("check_at_rest",):
                endings += 1
                continue
            transitions += 1
            after = _freeze(pair, left.after(step))
            digest = _digest(after)
            if digest not in seen:
                seen.add(digest)
                stack.append((after, (path, step)))
    return Figures(len(seen) + 1, transitions, endings, len(_StandIn.cores.frozen))


def _unwound(path: tuple[Any, ...]) -> list[Step]:
    return [*_unwound(path[0]), path[1]] if path else []


@click.command()
@click.option("--crashes", default=2, show_default=True)
@click.option("--viewers", default=2, type=click.IntRange(1, 2), show_default=True)
@click.option("--limit", type=int, help="tool_call_concurrency. Absent is unlimited.")
@click.option("--vocabulary", default="ai-sdk", show_default=True)
def main(crashes: int, viewers: int, limit: int | None, vocabulary: str) -> None:
    """Visit every interleaving of a small configuration, and check every guarantee in each."""
    states, transitions, endings, core_states = search(crashes, viewers - 1, limit, vocabulary)
    print(f"{states:,} states, {transitions:,} transitions, {endings:,} endings, {core_states:,} states of the core")
    print(f"no violation, {time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
