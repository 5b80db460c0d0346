"""What is known of each tool call of a turn: planned, started, settled."""

from hashlib import blake2b

from attrs import define

from perdure.core.state.records import Call, CallKey, Result


@define
class Entry:
    key: CallKey
    call: Call
    approved: bool | None = None
    decided_by: object = None
    started_at: float | None = None
    ended_at: float | None = None
    result: Result | None = None
    late: Result | None = None
    """The true result of a call that had to be settled without it."""

    @property
    def awaits_decision(self) -> bool:
        return self.result is None and bool(self.call.approval) and self.approved is None

    @property
    def awaits_output(self) -> bool:
        return self.result is None and self.call.runner == "client" and not self.awaits_decision

    @property
    def idempotency_key(self) -> str:
        """The same for every run of this call. A producer plans afresh, so its calls go by what they ask for."""
        call, key = self.call, self.key
        place = (key.step, key.position) if key.step else (call.name, call.arguments, call.occurrence)
        return blake2b(repr((key.turn, place)).encode(), digest_size=16).hexdigest()


class Ledger:
    def __init__(self, turn: str) -> None:
        self._turn = turn
        self.steps = 0
        self.entries: dict[CallKey, Entry] = {}
        self.open: dict[CallKey, Entry] = {}
        """The entries that are not yet dealt with, in call order."""
        self.effects: dict[tuple[str, str, int], Entry] = {}
        """The latest entry for each side effect, by name, arguments and occurrence."""

    def plan(self, calls: list[Call]) -> None:
        self.steps += 1
        for position, call in enumerate(calls):
            self._enter(CallKey(self._turn, self.steps, position), call)

    def request(self, call: Call) -> None:
        entry = self._enter(CallKey(self._turn, 0, len(self.entries)), call)
        self.effects[call.name, call.arguments, call.occurrence] = entry

    def decide(self, key: CallKey, approved: bool, caller: object) -> None:
        entry = self.entries[key]
        entry.approved, entry.decided_by = approved, caller
        if approved and entry.call.runner == "producer":
            del self.open[key]  # the producer runs it on its next attempt

    def settle(self, key: CallKey, at: float, result: Result) -> None:
        entry = self.entries[key]
        if entry.result is None:
            entry.result, entry.ended_at = result, at
            self.open.pop(key, None)
        else:
            entry.late = result

    def _enter(self, key: CallKey, call: Call) -> Entry:
        entry = self.entries[key] = self.open[key] = Entry(key, call)
        return entry
