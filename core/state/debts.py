"""What a conversation owes, and when each debt is next due."""

from math import inf

from msgspec.structs import replace

from perdure.core.state import records as r

TURN_END = "turn-end"
INPUT = "input"
ERASE = "erase"
LATER = "later-"
"""Begins the id of a debt that holds a send for later."""


class Debts:
    def __init__(self) -> None:
        self.open: dict[str, r.Owed] = {}
        """Each debt as it stands after its tries so far."""
        self.rows: dict[str, int] = {}
        """For each debt that outlived its turn, the `seq` of the row that holds the turn's account."""

    @property
    def due(self) -> float:
        """When the conversation next needs an owner for them. Infinity if it owes nothing."""
        return min((debt.due for debt in self.open.values()), default=inf)

    @property
    def holds_a_send(self) -> bool:
        return any(id.startswith(LATER) for id in self.open)

    @property
    def reach_others(self) -> bool:
        """Whether a relative or a producer has yet to be told something, such as to erase what it holds."""
        return any(debt.kind in (INPUT, ERASE) for debt in self.open.values())

    def apply(self, seq: int, record: r.OutboxRecord) -> None:
        if isinstance(record, r.Owed):
            self.open[record.id] = record
            if record.account:
                self.rows[record.id] = seq
        elif isinstance(record, r.Done):
            self.open.pop(record.id, None)
            self.rows.pop(record.id, None)
        elif record.id in self.open:
            debt = self.open[record.id]
            self.open[record.id] = replace(debt, due=record.due, tries=debt.tries + 1)
