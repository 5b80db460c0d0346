"""What is known of each tool call of a turn: planned, started, settled.

A model's calls are planned a step at a time, and a call is known by its step and its place in that step. A producer
plans afresh after each interruption, so a side effect of its is known by what it asks for: its `signature`, and how
often the attempt had asked for the same.
"""

from hashlib import blake2b
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

from perdure.core.state.records import Call, CallKey, Deferred, Result
from perdure.core.text import dumps, loads

Signature: TypeAlias = tuple[str, str]
"""A tool's name, and its arguments in canonical form."""


def signature(name: str, arguments: Any) -> Signature:
    """Two calls are the same call if this is equal. The order of keys, and how the JSON was spelled, do not count."""
    as_stored = loads(dumps(arguments))
    return name, msgspec.json.encode(as_stored, order="sorted").decode()


class Entry(Struct):
    key: CallKey
    call: Call
    approved: bool | None = None
    decided_by: object = None
    starts: int = 0
    started_at: float | None = None
    ended_at: float | None = None
    result: Result | None = None
    late: Result | None = None
    """The true result of a call that had to be settled without it."""
    follows_cut_run: bool = False
    """Whether the same side effect was cut before, and was written off only because it was idempotent then."""
    deferred: Deferred | None = None
    waits: bool = False
    """For a deferred call: whether nobody is at work on it, so that the turn may pause."""
    news: int = 0
    """The number of the last news from its child."""
    has_inner_effect: bool = False
    """Whether it has started an inner step with a side effect, which a new call would take again."""

    @property
    def child(self) -> str:
        return self.deferred.child if self.deferred else ""

    @property
    def child_has_ended(self) -> bool:
        """The news of an end has an odd number, and that of a wait an even one."""
        return self.news % 2 == 1

    @property
    def is_repeatable(self) -> bool:
        """Whether making the call again, as a new call, would do no harm."""
        return self.deferred.harmless if self.deferred else self.call.idempotent

    @property
    def may_have_had_effect(self) -> bool:
        outcome = self.outcome
        has_effect = self.call.has_effect or not self.is_repeatable
        return bool(self.starts) and has_effect and (outcome is None or outcome.kind in ("ok", "unknown"))

    @property
    def may_be_committing(self) -> bool:
        """Whether it is an exactly-once call under way, whose result only the app's database knows."""
        return self.result is None and self.starts > 0 and self.call.has_effect and self.call.reconcilable

    @property
    def is_effect(self) -> bool:
        """Whether a producer or a tool asked for it, as opposed to a step having planned it."""
        return self.key.step == 0

    @property
    def outcome(self) -> Result | None:
        """The best knowledge of how it ended."""
        return self.late or self.result

    @property
    def may_have_run(self) -> bool:
        """For a side effect that is recorded as not run: whether it may have taken effect all the same."""
        return self.follows_cut_run or (self.call.idempotent and self.starts > 0)

    @property
    def awaits_decision(self) -> bool:
        return self.result is None and bool(self.call.approval) and self.approved is None

    @property
    def awaits_output(self) -> bool:
        return self.result is None and self.call.runner == "client" and not self.awaits_decision

    @property
    def awaits_a_person(self) -> bool:
        return self.awaits_decision or self.awaits_output

    @property
    def needs_a_loan(self) -> bool:
        """Whether it is a client's to run, and only one tab may do so."""
        return self.call.runner == "client" and not self.call.idempotent

    @property
    def idempotency_key(self) -> str:
        """The same for every run of this call, in every version."""
        place = _identity(self.call) if self.is_effect else (self.key.step, self.key.position)
        return blake2b(repr((self.key.turn, place)).encode(), digest_size=16).hexdigest()


class Ledger:
    """A key that is not here belongs to a record of a newer version, and is passed over."""

    def __init__(self, turn: str) -> None:
        self._turn = turn
        self.steps = 0
        self.entries: dict[CallKey, Entry] = {}
        self.open: dict[CallKey, Entry] = {}
        """The entries that are not yet dealt with, in call order."""
        self.by_id: dict[str, Entry] = {}
        """The calls that clients are asked about or a step planned, by the ids that clients know."""
        self.children = 0
        self.set_to_work: list[CallKey] = []
        """A child's call is added each time that the child is started, or has all the answers that it waited for."""
        self._relays: dict[CallKey, dict[str, Entry]] = {}
        self.effects: dict[tuple[object, ...], Entry] = {}
        """The latest entry for each side effect."""
        self.started_for: set[Literal["model", "producer"]] = set()
        """Whose calls have been started. Empty if the turn has not acted."""

    @property
    def awaits_a_person(self) -> bool:
        return any(entry.awaits_a_person for entry in self.open.values())

    def effect_like(self, call: Call) -> Entry | None:
        """The entry from the last time that this side effect was asked for."""
        return self.effects.get(_identity(call))

    def relays_of(self, key: CallKey) -> dict[str, Entry]:
        """The calls that a child has waited on, by the ids that they have there."""
        return self._relays.get(key, {})

    # For the fold

    def defer(self, deferred: Deferred) -> None:
        entry = self.entries.get(deferred.key)
        if entry:
            entry.deferred = deferred
            entry.waits = not deferred.child
            if deferred.child:
                self.children += 1
                self.set_to_work.append(deferred.key)

    def hear(self, key: CallKey, number: int, *, waits: bool) -> None:
        if key in self.entries:
            self.entries[key].news = number
            self.entries[key].waits = waits

    def relay(self, call: Call) -> None:
        assert call.relay
        entry = self._enter(CallKey(self._turn, -1, len(self.entries)), call)
        self._relays.setdefault(call.relay.via, {})[call.relay.id] = entry

    def _answered(self, entry: Entry) -> None:
        """A child goes back to work once the last of its questions has an answer."""
        relay = entry.call.relay
        others = self.relays_of(relay.via).values() if relay else ()
        if relay and not any(other.awaits_a_person for other in others):
            self.entries[relay.via].waits = False
            self.set_to_work.append(relay.via)

    def plan(self, calls: list[Call]) -> None:
        self.steps += 1
        for position, call in enumerate(calls):
            self._enter(CallKey(self._turn, self.steps, position), call)

    def request(self, call: Call) -> None:
        earlier = self.effect_like(call)
        entry = self._enter(CallKey(self._turn, 0, len(self.entries)), call)
        entry.follows_cut_run = earlier is not None and earlier.may_have_run
        self.effects[_identity(call)] = entry

    def start(self, key: CallKey, at: float) -> None:
        entry = self.entries.get(key)
        if entry is None:
            return
        if not entry.call.within:
            self.started_for.add("producer" if entry.is_effect else "model")
        elif entry.call.has_effect or not entry.call.idempotent:
            self._note_inner_effect(entry)
        entry.starts += 1
        if entry.started_at is None:
            entry.started_at = at

    def _note_inner_effect(self, step: Entry) -> None:
        for outer in self.open.values():
            if outer.idempotency_key == step.call.within:
                outer.has_inner_effect = True
                self._note_inner_effect(outer)

    def decide(self, key: CallKey, approved: bool, caller: object) -> None:
        entry = self.entries.get(key)
        if entry is None:
            return
        entry.approved = approved
        entry.decided_by = caller
        if approved and entry.call.runner in ("producer", "child"):
            del self.open[key]  # whoever asked will run it
        self._answered(entry)

    def settle(self, key: CallKey, at: float, result: Result) -> Entry | None:
        entry = self.entries.get(key)
        if entry is None:
            return None
        if entry.result is None:
            is_an_answer = entry.awaits_output and result.kind in ("ok", "error")
            entry.result = result
            entry.ended_at = at
            self.open.pop(key, None)
            if is_an_answer:
                self._answered(entry)
        else:
            entry.late = result
        return entry

    def _enter(self, key: CallKey, call: Call) -> Entry:
        entry = Entry(key, call)
        self.entries[key] = entry
        self.open[key] = entry
        if not entry.is_effect:
            self.by_id[call.id] = entry
        return entry


def _identity(effect: Call) -> tuple[object, ...]:
    asked = (effect.name, effect.arguments, effect.occurrence)
    return (*asked, effect.within) if effect.within else asked
