"""Every interleaving of a small configuration: `python -m tests.simulation.search`.

One message gets a reply with text, two tool calls (one plain, one idempotent) and more text, on two nodes.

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
from collections import Counter, deque
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any, NamedTuple

import click
import msgspec

from perdure.core import Conversation
from perdure.core import events as e
from perdure.core.codecs.codec import Codec
from perdure.core.policy import Policy
from tests.simulation.scenario import Scenario
from tests.simulation.tape import Violation
from tests.simulation.world import Step, World

COMPLETE = (["completed"], [])
"""A crash may come before the message is stored."""
_PLAIN = {str, bytes, int, float, bool, type(None)}


class Figures(NamedTuple):
    states: int
    transitions: int
    endings: int
    core_states: int


class _Cores:
    """Every distinct state of the real core that was reached, and the transitions between them."""

    def __init__(self, policy: Policy) -> None:
        self._shared = (policy, policy.codec)
        self.frozen: list[bytes] = []
        self._numbers: dict[bytes, tuple[Any, ...]] = {}
        self._moves: dict[tuple[int, bytes], tuple[tuple[Any, ...], list[Any]]] = {}
        self.start = self._add(Conversation("agent", "chat", policy))

    def _add(self, core: Conversation) -> tuple[Any, ...]:
        digest = blake2b(repr(_flat(core, {})).encode(), digest_size=16).digest()
        if digest not in self._numbers:
            self._numbers[digest] = len(self.frozen), core.owned, core.head, core.committed, core.busy
            pickler = pickle.Pickler(file := io.BytesIO())
            pickler.dispatch_table = dict.fromkeys(map(type, self._shared), self._by_reference)
            pickler.dump(core)
            self.frozen.append(file.getvalue())
        return self._numbers[digest]

    def thaw(self, number: int) -> Conversation:
        return pickle.loads(self.frozen[number])

    def _by_reference(self, thing: object) -> tuple[Any, ...]:
        return _shared, (self._shared.index(thing),)

    def move(self, number: int, event: e.Event) -> tuple[tuple[Any, ...], list[Any]]:
        key = number, blake2b(repr(event).encode(), digest_size=16).digest()
        if key not in self._moves:
            core = self.thaw(number)
            commands = [command for command in core.handle(event) if type(command).__name__ != "TurnEnded"]
            self._moves[key] = self._add(core), commands
        return self._moves[key]


class _Core:
    """Stands in a world for a core, by the number of its state."""

    cores: _Cores

    def __init__(self, *_: object) -> None:
        self.number, self.owned, self.head, self.committed, self.busy = self.cores.start

    def handle(self, event: e.Event) -> list[Any]:
        (self.number, self.owned, self.head, self.committed, self.busy), commands = self.cores.move(self.number, event)
        return commands

    @property
    def state(self) -> Any:
        return self.cores.thaw(self.number).state

    def messages(self) -> list[bytes]:
        return self.cores.thaw(self.number).messages()


def _shared(at: int) -> object:
    return _Core.cores._shared[at]


def _flat(value: Any, seen: dict[int, int]) -> Any:
    """A value as nested lists that are equal for equal states, whatever strings happen to be shared."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is dict:
        return [(_flat(key, seen), _flat(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return [item if type(item) in _PLAIN else _flat(item, seen) for item in value]
    if kind is set:
        return sorted(map(repr, value))
    if isinstance(value, msgspec.Struct):
        return msgspec.json.encode(value)
    if isinstance(value, Codec | Policy):
        return None
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = len(seen)
    names = vars(value) if hasattr(value, "__dict__") else kind.__slots__
    return [kind.__name__, *(_flat(getattr(value, name), seen) for name in names if name != "__weakref__")]


def _freeze(world: World, crashes: int, joins: int) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True  # with no memo, equal worlds give equal bytes
    pickler.dump((crashes, joins, world.store, world.audit, world.nodes, world.viewers, world.numbers))
    return file.getvalue()


def _thaw(world: World, frozen: bytes) -> tuple[int, int]:
    crashes, joins, world.store, world.audit, world.nodes, world.viewers, world.numbers = pickle.loads(frozen)
    world.time = 1000.0
    return crashes, joins


def _choices(world: World, crashes: int, joins: int) -> Iterator[Step]:
    for step in world.due():
        if step[0] != "produce" or not world.nodes[step[1]].writing:
            yield step
    if crashes and world.store.owner is not None:
        yield "crash", world.store.owner
    if joins:
        yield from (("connect", 1, n, True) for n in range(len(world.nodes)))


def search(crashes: int, joins: int, limit: int | None = None, codec: str = "ai-sdk") -> Figures:
    """Raises `Violation`, with the steps that lead to it as a note."""
    policy = Policy(codec=codec, source="model", continuation="prefill")
    scenario = Scenario(policy, (("plain", "idempotent"),), readers=0, limit=limit, terse=True)
    _Core.cores = cores = _Cores(policy)
    world = World(scenario, new_core=_Core)
    world.do(("connect", 0, 0, True))
    world.do(("ask", 0, "send"))
    stack: list[tuple[bytes, tuple[Any, ...]]] = [(_freeze(world, crashes, joins), ())]
    seen, tally = set[bytes](), Counter[str]()
    while stack:
        frozen, path = stack.pop()
        crashes, joins = _thaw(world, frozen)
        steps = [*_choices(world, crashes, joins)]
        steps += [] if world.due() else [("settle",)]
        for at, step in enumerate(steps):
            if at:
                _thaw(world, frozen)
            try:
                world.do(step)
                if step[0] == "settle" and (ends := [t.outcome for t in world.audit.turns.values()]) not in COMPLETE:
                    raise Violation(3, f"the turn ended as {ends}")
                while acks := [other for other in world.due() if other[0] == "ack"]:
                    world.do(acks[0])
            except Exception as error:
                error.add_note(f"after the steps {_unwound((path, step))}")
                raise
            tally[step[0]] += 1
            if step[0] != "settle":
                after = _freeze(world, crashes - (step[0] == "crash"), joins - (step[0] == "connect"))
                if (digest := blake2b(after, digest_size=16).digest()) not in seen:
                    seen.add(digest)
                    stack.append((after, (path, step)))
    endings = tally.pop("settle")
    return Figures(len(seen) + 1, tally.total(), endings, len(cores.frozen))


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
