"""What a conversation owes, and when each debt is next due."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from math import inf
from typing import TypeAlias

from msgspec.structs import replace

from perdure.core.state import records as r

TURN_END = "turn-end"
INPUT = "input"
ERASE = "erase"
LATER = "later-"
"""Begins the id of a debt that holds a send for later."""

_Place: TypeAlias = tuple[float, int, str]
"""A debt's due time, a number that keeps equals in the order of their records, and its id."""


class Debts:
    def __init__(self) -> None:
        self.open: dict[str, r.Owed] = {}
        """Each debt as it stands after its tries so far."""
        self.rows: dict[str, int] = {}
        """For each debt that outlived its turn, the `seq` of the row that holds the turn's account."""
        self._in_order: list[_Place] = []
        self._places: dict[str, _Place] = {}
        self._placed = 0

    @property
    def due(self) -> float:
        """When the conversation next needs an owner for them. Infinity if it owes nothing."""
        return self._in_order[0][0] if self._in_order else inf

    def earliest_first(self) -> Iterator[r.Owed]:
        return (self.open[id] for _, _, id in self._in_order)

    @property
    def holds_a_send(self) -> bool:
        return any(id.startswith(LATER) for id in self.open)

    @property
    def reach_others(self) -> bool:
        """Whether a relative or a producer has yet to be told something, such as to erase what it holds."""
        return any(debt.kind in (INPUT, ERASE) for debt in self.open.values())

    def apply(self, seq: int, record: r.OutboxRecord) -> None:
        if isinstance(record, r.Owed):
            self._put(record)
            if record.account:
                self.rows[record.id] = seq
        elif isinstance(record, r.Done):
            self._unplace(record.id)
            self.open.pop(record.id, None)
            self.rows.pop(record.id, None)
        elif record.id in self.open:
            debt = self.open[record.id]
            self._put(replace(debt, due=record.due, tries=debt.tries + 1))

    def _put(self, debt: r.Owed) -> None:
        self._unplace(debt.id)
        self.open[debt.id] = debt
        self._placed += 1
        self._places[debt.id] = (debt.due, self._placed, debt.id)
        insort(self._in_order, self._places[debt.id])

    def _unplace(self, id: str) -> None:
        if id in self._places:
            del self._in_order[bisect_left(self._in_order, self._places.pop(id))]
