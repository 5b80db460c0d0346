"""What a conversation owes: each turn's end, beside the calls that `on_turn_end` really got."""

from collections import Counter

from attrs import define

from perdure.core.text import Json
from tests.simulation.oracles.tape import Violation

MOST_TRIES = 30
FIRST_BACK_OFF = 1.0


@define
class Debt:
    tries: int = 0
    tried_at: float = 0.0
    runs: int = 0
    key: str | None = None
    delivered: bool = False
    done: bool = False
    texts_given: int = 0
    runs_with_text: int | None = None
    """Once the conversation has been cleared: the tries from before that, which may still bring the reply."""


class Outbox:
    def __init__(self) -> None:
        self._debts: dict[str, Debt] = {}
        """By turn."""
        self._turns: dict[str, str] = {}
        """The turn of each debt's id."""
        self._letters: list[str] = []
        """The open debts that are not a turn's end: timers, and inputs for a child."""

    # The store

    def expect(self, turn: str) -> None:
        """A turn has ended on a node that has the hook."""
        self._debts[turn] = Debt()

    def apply(self, row: Json, counts: Counter[str]) -> None:
        if row.get("kind") != "turn-end" and row["id"] not in self._turns:
            if row["is"] == "owed":
                self._letters.append(row["id"])
            elif row["is"] == "done":
                self._letters = [id for id in self._letters if id != row["id"]]
            return
        if row["is"] == "owed":
            self._turns[row["id"]] = row["turn"]
            return
        turn = self._turns[row["id"]]
        debt = self._debts[turn]
        if debt.done:
            raise Violation(9, f"the end of {turn} was {row['is']} after it was done")
        if row["is"] == "tried":
            self._try(turn, debt, row["at"])
            return
        debt.done = True
        counts[f"hook: {'delivered' if debt.delivered else 'given up'}"] += 1
        if not debt.delivered and debt.tries < MOST_TRIES:
            raise Violation(9, f"the end of {turn} is done after {debt.tries} tries, and its hook never returned")

    def _try(self, turn: str, debt: Debt, at: float) -> None:
        if debt.tries and at < debt.tried_at + FIRST_BACK_OFF / 2:
            raise Violation(9, f"the end of {turn} was tried again with no back-off")
        debt.tries += 1
        debt.tried_at = at
        if debt.tries > MOST_TRIES:
            raise Violation(9, f"the end of {turn} was tried {debt.tries} times")

    def cleared(self) -> None:
        self._letters = []  # those that outlive it are written again
        for debt in self._debts.values():
            if debt.runs_with_text is None:
                debt.runs_with_text = debt.tries

    # The hook

    def hook_started(self, turn: str, key: str, *, has_text: bool) -> bool:
        """Returns whether it has run for this turn before."""
        debt = self._debts.get(turn)
        if debt is None or debt.runs >= debt.tries:
            raise Violation(1, f"on_turn_end ran for {turn} before that try was stored")
        debt.runs += 1
        debt.key = debt.key or key
        if debt.key != key:
            raise Violation(9, f"on_turn_end ran again for {turn} under another idempotency key")
        if sum(other.key == key for other in self._debts.values()) > 1:
            raise Violation(9, f"{turn} has the idempotency key of another turn")
        debt.texts_given += has_text  # a slow node may run an early try after another node's later one
        if debt.runs_with_text is not None and debt.texts_given > debt.runs_with_text:
            raise Violation(7, f"on_turn_end was given the reply of {turn} after it was erased")
        return debt.runs > 1

    def hook_returned(self, turn: str) -> None:
        self._debts[turn].delivered = True

    def check_at_rest(self) -> None:
        if self._letters:
            raise Violation(9, f"{self._letters} are still owed")
        for turn, debt in self._debts.items():
            if not debt.done:
                raise Violation(9, f"the end of {turn} is still owed, after {debt.tries} tries")
