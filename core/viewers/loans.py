"""Which tab runs a client tool.

A run's client calls are *lent* to one tab for a time, by a record. The node that has a tab asks for the loan on its
behalf, and the owner grants it if no other is running. So tabs on different nodes agree, and a loan outlives a crash.

    the tab                                its node asks for the loan
    -------------------------------------  ------------------------------------------------------------
    asked for the run                      at once
    came after the last loan ended         at once, as it is probably the same page, reloaded
    is any other                           `FIRST_REFUSAL` after the call or the loan's end, newest first
    has the loan and is connected          again, shortly before it ends
    has the loan and says goodbye          to end now
    has the loan and loses its socket      to end in a `TERM`, as it may still be at work

A stream ends before its client runs the call, and nothing shows whether that client is still there. So its loan passes
only to a tab that came later, which may be its reload, and never to one that was open all along.

An idempotent tool needs no loan, and every tab is given its calls.
"""

from collections.abc import Container

from msgspec import Struct

from perdure.core.clock import Clock
from perdure.core.inputs import Borrow
from perdure.core.state.fold import State
from perdure.core.state.turn import Run
from perdure.core.viewers.tabs import Tab, on_loan

TERM = 15.0
LONGEST_TERM = 300.0
"""The term grows with the wait, so that a question that stays open for days adds few rows."""
FIRST_REFUSAL = 3.0
"""How long the others leave to the tab that asked, which may be on another node or reloading."""
RETRY = 1.0
"""The least time between two requests. It doubles while no answer helps, as on a node whose clock is far ahead."""


class _Wait(Struct):
    """A run's wait for a client tool, as this node has seen it."""

    run: Run
    since: float
    asked: Borrow | None = None
    asked_at: float = 0.0
    retry: float = RETRY


class Loans:
    """Asks for loans on behalf of this node's tabs."""

    def __init__(self, state: State, clock: Clock) -> None:
        self._state = state
        self._clock = clock
        self._tabs: dict[int, Tab] = {}
        self._wait: _Wait | None = None
        self._parting: Borrow | None = None

    def enter(
        self,
        viewer: int,
        name: str | None,
        asked: Container[str | None],
        follows: Run | None = None,
        *,
        may_answer: bool = True,
    ) -> Tab:
        now = self._clock.now
        tab = Tab(self._state.codec, name or f"{viewer}@{now}", asked, now, follows)
        if not may_answer:
            return tab
        self._tabs[viewer] = tab
        if self._wait:
            self._wait.retry = RETRY  # a tab that has come back must renew before its shortened loan ends
        return tab

    def leave(self, viewer: int, *, for_good: bool = False) -> None:
        tab = self._tabs.pop(viewer, None)
        run = self._waiting_run()
        if tab is None or run is None or run.loan is None or not tab.borrows(run):
            return
        if any(other.name == tab.name for other in self._tabs.values()):
            return
        if tab.follows is None:
            self._parting = self._borrow(tab, run, 0.0 if for_good else TERM)
        elif self._due(tab, run, since=0.0) <= self._clock.now:
            self._parting = self._borrow(tab, run, self._term(run))

    def next_request(self) -> Borrow | None:
        """What to ask of the owner now. Otherwise this sets the timer for when there may be something."""
        parting = self._parting
        self._parting = None
        run = self._waiting_run() if self._tabs else None
        if parting or run is None:
            return parting
        now = self._clock.now
        if self._wait is None or self._wait.run is not run:
            self._wait = _Wait(run, now)
        wait = self._wait
        tabs = [tab for tab in self._tabs.values() if _may_borrow(tab, run)]
        if not tabs or (wait.asked and wait.asked.id not in self._state.receipts):
            return None
        tab = max(tabs, key=lambda tab: (tab.borrows(run), run.request in tab.asked, tab.opened_at))
        due = self._due(tab, run, wait.since)
        earliest = wait.asked_at + wait.retry if wait.asked else 0.0
        ask_at = max(due, earliest)
        if now < ask_at:
            self._clock.wake(ask_at)
            return None
        term = self._term(run)
        last_answer_helped = due >= earliest
        wait.retry = RETRY if last_answer_helped else min(2 * wait.retry, term / 2)
        wait.asked = self._borrow(tab, run, term)
        wait.asked_at = now
        return wait.asked

    def _due(self, tab: Tab, run: Run, since: float) -> float:
        loan = run.loan
        if loan is None:
            return since if run.request in tab.asked else since + FIRST_REFUSAL
        if tab.borrows(run):
            return loan.until - TERM / 2
        return loan.until if tab.opened_at > loan.until else loan.until + FIRST_REFUSAL

    def _term(self, run: Run) -> float:
        held = self._clock.now - run.loan.since if run.loan else 0.0
        return min(max(TERM, held / 4), LONGEST_TERM)

    def _waiting_run(self) -> Run | None:
        turn = self._state.active
        return turn.run if turn and turn.ledger.open and on_loan(turn) else None

    def _borrow(self, tab: Tab, run: Run, seconds: float) -> Borrow:
        id = f"borrow-{tab.name}-{self._clock.now}-{seconds}"
        return Borrow(id, run.request, tab.name, seconds, is_stream=tab.follows is not None)


def _may_borrow(tab: Tab, run: Run) -> bool:
    if tab.follows not in (None, run):
        return False
    loan = run.loan
    return loan is None or tab.borrows(run) or not loan.is_stream or tab.opened_at > loan.since
