"""The inputs that came through this process, from when they are asked until their receipts are stored.

Whether this process or another acts on an input, its receipt appears in the log, and that is what acknowledges it.
"""

from collections.abc import Iterable

from perdure.core.commands import Acknowledge
from perdure.core.gate import Gate
from perdure.core.inputs import Input
from perdure.core.state.fold import State


class Receipts:
    def __init__(self, state: State, gate: Gate, awaited: Iterable[str] = ()) -> None:
        self._state = state
        self._gate = gate
        self.awaited = dict.fromkeys(awaited)
        """The inputs that have no receipt yet."""
        self._acted_on: list[tuple[int, Input]] = []

    def expect(self, input: Input) -> None:
        self.awaited[input.id] = None

    def acknowledge(self) -> None:
        """Acknowledge each awaited input that the state now has a receipt for."""
        receipts = self._state.receipts
        for id in [id for id in self.awaited if id in receipts]:
            del self.awaited[id]
            self._gate.emit(Acknowledge(receipts[id]))

    def is_on_its_way(self, id: str) -> bool:
        """Whether an input lacks its receipt, or its acknowledgement still waits for a commit."""
        is_unstored = any(input.id == id for input in self.unstored())
        is_at_the_gate = any(held.receipt.input == id for held in self._gate.held(Acknowledge))
        return id in self.awaited or is_unstored or is_at_the_gate

    def safeguard(self, input: Input) -> None:
        """Keep an input until what was just written for it is committed. If that fails, the next owner must get it."""
        self._acted_on.append((self._state.head, input))

    def confirm(self, seq: int) -> None:
        while self._acted_on and self._acted_on[0][0] <= seq:
            self._acted_on.pop(0)

    def unstored(self) -> list[Input]:
        return [input for _, input in self._acted_on]
