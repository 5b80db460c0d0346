"""What is owed is delivered: at least once, by whichever process owns the conversation when it is due.

A debt is written in the same commit as the fact behind it. Each try is written before it is made, with the time of the
next, so a try that kills its process counts and backs off like one that fails. The store knows the earliest due time,
and finds the conversation an owner then.

The one kind of debt so far is a turn's end.
"""

from msgspec.structs import replace

from perdure.core import needs
from perdure.core.clock import Clock
from perdure.core.commands import Deliver, DeliveryGivenUp
from perdure.core.events import Delivered
from perdure.core.gate import Gate
from perdure.core.log import Recall
from perdure.core.state import records as r
from perdure.core.state.turn import Turn
from perdure.core.writer import Writer

TURN_END = "turn-end"
MAX_TRIES = 30
FIRST_BACKOFF = 1.0
MAX_BACKOFF = 3600.0
"""The wait doubles from a second to an hour, so the last try comes about 18 hours after the first."""


class Outbox:
    def __init__(self, writer: Writer, gate: Gate, clock: Clock) -> None:
        self._writer = writer
        self._state = writer.state
        self._gate = gate
        self._clock = clock
        self.trying: set[str] = set()
        """The debts that this process is delivering now."""

    @property
    def has_foreign_debt_due(self) -> bool:
        return any(debt.kind != TURN_END and debt.due <= self._clock.now for debt in self._state.debts.open.values())

    def owe_end(self, turn: Turn) -> None:
        """The first try is made at once, while the reply is still there even if a clearing follows."""
        debt = r.Owed(f"{turn.id}-end", TURN_END, turn.id, self._clock.now)
        self._writer.write(debt)
        self._try(debt)

    def advance(self) -> Recall | None:
        """Try what is due. Returns what must be recalled before the rest can be."""
        for debt in list(self._state.debts.open.values()):
            if debt.id in self.trying:
                continue
            if self._clock.now < debt.due:
                self._clock.wake(debt.due)
            elif debt.kind != TURN_END:
                continue
            elif debt.tries >= MAX_TRIES:
                self._give_up(debt)
            else:
                recall = None if debt.account else needs.turn(self._state, debt.turn)
                if recall:
                    return recall
                self._try(debt)
        return None

    def delivered(self, event: Delivered, *, owned: bool) -> None:
        self.trying.discard(event.debt)
        debt = self._state.debts.open.get(event.debt) if owned else None
        if debt and event.ok:
            self._writer.write(r.Done(debt.id, self._clock.now))
        elif debt and debt.tries >= MAX_TRIES:
            self._give_up(debt)

    def outliving(self) -> list[r.Owed]:
        """The open debts, as they must be written again after a clearing: each with the account of its turn.

        The client wrote the turn's `fields`, and a provider's error can quote its messages, so both are erased too.
        """
        debts = []
        for debt in self._state.debts.open.values():
            turn = self._state.turns.get(debt.turn)
            account = replace(turn.account(), fields={}, detail=None) if turn and turn.run.ending else debt.account
            debts.append(replace(debt, account=account))
        return debts

    def _try(self, debt: r.Owed) -> None:
        now = self._clock.now
        backoff = min(MAX_BACKOFF, FIRST_BACKOFF * 2.0**debt.tries)
        self._writer.write(r.Tried(debt.id, now, now + backoff))
        self.trying.add(debt.id)
        self._gate.emit(self._delivery(debt))

    def _delivery(self, debt: r.Owed) -> Deliver:
        if debt.account:
            return Deliver(debt.id, debt.account, calls=(), message=None)
        turn = self._state.turns[debt.turn]
        reply = self._state.replies.get(turn.id)
        return Deliver(debt.id, turn.account(), list(turn.ledger.entries.values()), reply.body if reply else None)

    def _give_up(self, debt: r.Owed) -> None:
        self._writer.write(r.Done(debt.id, self._clock.now, given_up=True))
        self._gate.emit(DeliveryGivenUp(debt.turn, debt.tries))
