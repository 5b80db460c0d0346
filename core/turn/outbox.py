"""What is owed is delivered: at least once, by whichever process owns the conversation when it is due.

A debt is written in the same commit as the fact behind it. Each try is written before it is made, with the time of the
next, so a try that kills its process counts and backs off like one that fails. The store knows the earliest due time,
and finds the conversation an owner then.

    turn-end   The app's hook must hear that a turn has ended.
    input      A conversation must take an input: a child or a parent, or this one at a later time.
    erase      The agent must erase what it keeps of this conversation outside the log.
"""

from itertools import takewhile
from math import inf

import msgspec
from msgspec.structs import replace

from perdure.core import commands as c
from perdure.core import inputs as i
from perdure.core import needs
from perdure.core.clock import Clock
from perdure.core.events import Delivered
from perdure.core.gate import Gate
from perdure.core.log import Recall
from perdure.core.state import records as r
from perdure.core.state.debts import ERASE, INPUT, TURN_END
from perdure.core.state.ledger import Entry
from perdure.core.state.turn import Turn
from perdure.core.writer import Writer

MAX_TRIES = 30
FIRST_BACKOFF = 1.0
MAX_BACKOFF = 3600.0
"""The wait doubles from a second to an hour, so the last try comes about 18 hours after the first."""
STOP_PATIENCE = 5.0
"""How long a stop waits to learn whether an exactly-once call has committed."""


class _Letter(msgspec.Struct):
    """The payload of an `input` debt."""

    input: i.Input
    to: r.Address | None = None


class Outbox:
    def __init__(self, writer: Writer, gate: Gate, clock: Clock) -> None:
        self._writer = writer
        self._state = writer.state
        self._gate = gate
        self._clock = clock
        self.trying: dict[str, str] = {}
        """The debts that this process is delivering now, and their kinds."""

    @property
    def runs_a_hook(self) -> bool:
        return TURN_END in self.trying.values()

    @property
    def has_foreign_debt_due(self) -> bool:
        return any(map(_is_foreign, self._due()))

    # Owing

    def owe_end(self, turn: Turn) -> None:
        """The first try is made at once, while the reply is still there even if a clearing follows."""
        debt = r.Owed(f"{turn.id}-end", TURN_END, turn.id, self._clock.now)
        self._writer.write(debt)
        self._try(debt)

    def owe_erasure(self) -> None:
        self._writer.write(r.Owed(f"erase-{self._state.head}", ERASE, "", self._clock.now))

    def send(self, input: i.Input, to: r.Address | None = None, *, at: float | None = None, id: str = "") -> None:
        """With no address, to this conversation."""
        letter = _Letter(input, to)
        self._writer.write(r.Owed(id or input.id, INPUT, "", self._clock.now if at is None else at, payload=letter))

    def expire(self, entry: Entry, seconds: float | None) -> None:
        """End the call's wait after this long, unless that is called off."""
        if seconds is not None:
            id = f"{_expiry_of(entry)}-{self._state.head}"
            self.send(i.Expire(id, entry.key), at=self._clock.now + seconds, id=_expiry_of(entry))

    def call_off_expiry(self, entry: Entry) -> None:
        if self._state.debts.open:
            self.call_off(_expiry_of(entry))

    def owe_stop(self, turn: Turn) -> None:
        """A stop that has to wait is stored as a second stop, which is due when the wait is over."""
        self.send(i.Stop(_stop_of(turn), turn.run.request), at=self._clock.now + STOP_PATIENCE)

    def owes_stop(self, turn: Turn) -> bool:
        return _stop_of(turn) in self._state.debts.open

    def call_off_stop(self, turn: Turn) -> None:
        self.call_off(_stop_of(turn))

    def call_off(self, id: str) -> None:
        if id in self._state.debts.open:
            self._writer.write(r.Done(id, self._clock.now))

    def outliving(self) -> list[r.Owed]:
        """The open debts, as they must be written again after a clearing: with nothing of what was said.

        The client wrote a turn's `fields`, and a provider's error can quote its messages, so both are erased too.
        """
        debts = []
        for debt in self._state.debts.open.values():
            turn = self._state.turns.get(debt.turn)
            letter = _letter_of(debt)
            if turn and turn.run.ending:
                debts.append(replace(debt, account=replace(turn.account(), fields={}, detail=None)))
            elif letter is None or isinstance(letter.input, i.Dismiss):
                debts.append(debt)
            elif isinstance(letter.input, i.ChildNews) and letter.input.report:
                usage_alone = replace(letter.input, report=i.Report("unknown"), results={})
                debts.append(replace(debt, payload=_Letter(usage_alone, letter.to)))
        return debts

    # Trying

    def advance(self) -> Recall | None:
        """Try what is due. Returns what must be recalled before the rest can be."""
        if self._are_all_being_tried:
            return None  # the end of each try is an event
        for debt in self._due():
            if _is_foreign(debt):
                continue
            if debt.tries >= MAX_TRIES:
                self._give_up(debt)
                continue
            recall = needs.debt(self._state, debt)
            if recall:
                return recall
            self._try(debt)
        self._wake_for_the_next()
        return None

    def _due(self) -> list[r.Owed]:
        due = takewhile(lambda debt: debt.due <= self._clock.now, self._state.debts.earliest_first())
        return [debt for debt in due if debt.id not in self.trying]

    @property
    def _are_all_being_tried(self) -> bool:
        return self._state.debts.open.keys() <= self.trying.keys()

    def _wake_for_the_next(self) -> None:
        later = (debt.due for debt in self._state.debts.earliest_first() if debt.due > self._clock.now)
        if not self._are_all_being_tried:
            self._clock.wake(next(later, inf))

    def delivered(self, event: Delivered, *, owned: bool) -> None:
        self.trying.pop(event.debt, None)
        debt = self._state.debts.open.get(event.debt) if owned else None
        if debt is None or not debt.tries:  # it has been called off, or owed anew
            return
        if event.ok:
            self._writer.write(r.Done(debt.id, self._clock.now))
        elif debt.tries >= MAX_TRIES:
            self._give_up(debt)

    def _try(self, debt: r.Owed) -> None:
        now = self._clock.now
        backoff = min(MAX_BACKOFF, FIRST_BACKOFF * 2.0**debt.tries)
        self._writer.write(r.Tried(debt.id, now, now + backoff))
        self.trying[debt.id] = debt.kind
        self._gate.emit(self._delivery(debt))

    def _delivery(self, debt: r.Owed) -> c.Deliver | c.Forward | c.Erase:
        letter = _letter_of(debt)
        if letter and letter.to is None and isinstance(letter.input, i.Submit):
            # A send that was refused has its receipt, so the next try needs another id. Its request stays the same.
            return c.Forward(debt.id, replace(letter.input, id=f"{letter.input.id}-{debt.tries}"), None)
        if letter:
            return c.Forward(debt.id, letter.input, letter.to)
        if debt.kind == ERASE:
            return c.Erase(debt.id)
        if debt.account:
            return c.Deliver(debt.id, debt.account, calls=(), message=None)
        turn = self._state.turns[debt.turn]
        reply = self._state.replies.get(turn.id)
        return c.Deliver(debt.id, turn.account(), list(turn.ledger.entries.values()), reply.body if reply else None)

    def _give_up(self, debt: r.Owed) -> None:
        self._writer.write(r.Done(debt.id, self._clock.now, given_up=True))
        self._gate.emit(c.DeliveryGivenUp(debt.turn, debt.tries, debt.kind))


def is_delivered(receipt: r.Receipt) -> bool:
    """For a `Forward`. An input that met a busy or full conversation is tried again. Any other refusal is final."""
    return receipt.refusal not in ("busy", "full")


def _expiry_of(entry: Entry) -> str:
    return f"{entry.idempotency_key}-expiry"


def _stop_of(turn: Turn) -> str:
    return f"{turn.id}-second-stop"


def _letter_of(debt: r.Owed) -> _Letter | None:
    """None for a debt of another kind, or an input that only a newer version can read."""
    try:
        return msgspec.convert(debt.payload, _Letter) if debt.kind == INPUT else None
    except msgspec.ValidationError:
        return None


def _is_foreign(debt: r.Owed) -> bool:
    return debt.kind not in (TURN_END, ERASE) and _letter_of(debt) is None
