"""What is known of each tool call of a turn: planned, started, settled.

A model's calls are planned a step at a time, and a call is known by its step and its place in that step. A producer
plans afresh after each interruption, so a side effect of its is known by what it asks for: its `signature`, and how
often the attempt had asked for the same.
"""

from hashlib import blake2b
from typing import Any, Literal, TypeAlias

import msgspec
from attrs import define

from perdure.core.state.records import Call, CallKey, Result
from perdure.core.text import dumps, loads

Signature: TypeAlias = tuple[str, str]
"""A tool's name, and its arguments in canonical form."""


def signature(name: str, arguments: Any) -> Signature:
    """Two calls are the same call if this is equal. The order of keys, and how the JSON was spelled, do not count."""
    as_stored = loads(dumps(arguments))
    return name, msgspec.json.encode(as_stored, order="sorted").decode()


@define
class Entry:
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

    @property
    def is_effect(self) -> bool:
        """Whether a producer asked for it, as opposed to a step having planned it."""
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
        self.effects: dict[tuple[str, str, int], Entry] = {}
        """The latest entry for each side effect."""
        self.started_for: set[Literal["model", "producer"]] = set()
        """Whose calls have been started. Empty if the turn has not acted."""

    @property
    def awaits_a_person(self) -> bool:
        return any(entry.awaits_decision or entry.awaits_output for entry in self.open.values())

    def effect_like(self, call: Call) -> Entry | None:
        """The entry from the last time that this side effect was asked for."""
        return self.effects.get(_identity(call))

    # For the fold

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
        self.started_for.add("producer" if entry.is_effect else "model")
        entry.starts += 1
        if entry.started_at is None:
            entry.started_at = at

    def decide(self, key: CallKey, approved: bool, caller: object) -> None:
        entry = self.entries.get(key)
        if entry is None:
            return
        entry.approved = approved
        entry.decided_by = caller
        if approved and entry.call.runner == "producer":
            del self.open[key]  # the producer runs it on its next attempt

    def settle(self, key: CallKey, at: float, result: Result) -> Entry | None:
        entry = self.entries.get(key)
        if entry is None:
            return None
        if entry.result is None:
            entry.result = result
            entry.ended_at = at
            self.open.pop(key, None)
        else:
            entry.late = result
        return entry

    def _enter(self, key: CallKey, call: Call) -> Entry:
        entry = Entry(key, call)
        self.entries[key] = entry
        self.open[key] = entry
        return entry


def _identity(effect: Call) -> tuple[str, str, int]:
    return effect.name, effect.arguments, effect.occurrence
