"""Which tab runs a client tool.

A stock client runs any call that it sees whole, so only one may see it so. A run's client calls are *lent* to one tab
for a time, by a record. The node that has a tab asks for the loan on its behalf, and the owner grants it if no other
is running. So tabs on different nodes agree, and a loan outlives a crash.

    the tab                                            its node asks for the loan
    -------------------------------------------------  -------------------------------------------
    asked for the run                                  at once
    is any other                                       after `FIRST_REFUSAL`, or when a loan ends
    has the loan and is connected                      again, shortly before it ends
    has the loan and says goodbye                      to end now
    has the loan and its stream ends or link breaks    to last `TERM`, as it may still be at work

An idempotent tool needs no loan, and every tab is given its calls.
"""

from collections.abc import Container, Iterable

from attrs import Factory, define, evolve

from perdure.core.clock import Clock
from perdure.core.codecs.codec import Chunk, Codec, Ending, Role
from perdure.core.inputs import Borrow
from perdure.core.state.chunks import Piece
from perdure.core.state.fold import State
from perdure.core.state.turn import Run, Turn
from perdure.core.text import Json, dumps, loads
from perdure.core.viewers.replay import ending

TERM = 15.0
LONGEST_TERM = 300.0
"""The term grows with the wait, so that a question that stays open for days adds few rows."""
FIRST_REFUSAL = 1.0
"""How long the others leave to the tab that asked, which may be on another node."""


@define(eq=False)
class Tab:
    codec: Codec
    name: str
    """Two viewers with one name are one tab, such as before and after a reconnect."""
    asked: Container[str | None]
    """The requests that it has made."""
    follows: Run | None = None
    """A stream's run. A socket follows every run."""
    withheld: dict[str, Chunk] = Factory(dict)
    """For each call that it has been shown as unfinished, the chunk that makes it whole."""
    _was_denied: bool = False

    def follow(self, run: Run) -> None:
        self.follows = run

    def borrows(self, run: Run) -> bool:
        return run.loan is not None and run.loan.tab == self.name

    def is_denied(self, run: Run) -> bool:
        """Whether the run waits on calls that this tab must not run."""
        return run is run.turn.run and bool(on_loan(run.turn)) and not self.borrows(run)

    def deny(self, run: Run) -> bool:
        """`is_denied`, for one who then tells the tab less than there is."""
        self._was_denied |= self.is_denied(run)
        return self.is_denied(run)

    def make_up_for_denial(self) -> bool:
        """Whether it has been told less than it may now know. The caller tells it the rest."""
        was_denied = self._was_denied
        self._was_denied = False
        return was_denied

    def ending(self, run: Run) -> Ending:
        how = ending(run)
        if how.outcome != "waiting" or not self.deny(run):
            return how
        denied = on_loan(run.turn)
        allowed = [part for part in how.client_calls if part["toolCallId"] not in denied]
        return evolve(how, client_calls=allowed, runs_elsewhere=True)

    def message(self, turn: Turn, message: Json) -> Json:
        return _without(on_loan(turn), message) if self.deny(turn.run) else message

    def chunks(self, turn: Turn, chunks: Iterable[Chunk]) -> list[Chunk]:
        """The chunks with each call that is not for this tab left unfinished."""
        shown: list[Chunk] = []
        for chunk in chunks:
            role, (kind, id), _ = self.codec.sense(chunk)
            if kind == "tool" and role is Role.CLOSE and not self._may_see_whole(turn, id):
                self.withheld[id] = chunk
                shown += self.codec.unfinished(chunk)
                continue
            if kind == "tool" and id in self.withheld:
                whole = self.withheld.pop(id)
                shown += [] if self._would_run_again(turn, id) else [whole]
            shown.append(chunk)
        return shown

    def release(self, turn: Turn) -> list[Chunk]:
        """The withheld chunks that it may have by now."""
        unsettled = [id for id in self.withheld if id in turn.reply.unsettled]
        return [self.withheld.pop(id) for id in unsettled if self._may_see_whole(turn, id)]

    def _may_see_whole(self, turn: Turn, id: str) -> bool:
        if not self.codec.clients_run_whole_calls:
            return True
        if id not in turn.reply.unsettled:
            return not self._would_run_again(turn, id)
        entry = turn.ledger.by_id.get(id)
        if entry is None:  # whose a producer's call is shows only when the producer ends on it
            return turn.run.request in self.asked
        return not entry.needs_a_loan or self.borrows(turn.run)

    def _would_run_again(self, turn: Turn, id: str) -> bool:
        """The AI SDK runs a call as its chunk streams past, even if the result comes next. Sockets' clients wait."""
        entry = turn.ledger.by_id.get(id)
        return self.follows is not None and entry is not None and entry.needs_a_loan


def on_loan(turn: Turn) -> list[str]:
    """The ids of the calls that wait for one tab to run them."""
    if turn.foreign:
        return []
    return [entry.call.id for entry in turn.ledger.open.values() if entry.needs_a_loan]


def may_withhold(turn: Turn, pieces: Iterable[Piece]) -> bool:
    """Whether tabs could differ in what they are shown of these chunks."""
    codec = turn.codec
    if not (turn.reply.calls and codec.clients_run_whole_calls):
        return False
    return any(codec.sense(chunk)[1][0] == "tool" for _, chunk in pieces)


def for_a_new_page(state: State, bodies: list[bytes], now: float) -> list[bytes]:
    """A page of the history, less the calls that a tab has on loan: `useAgentChat` runs those that it loads."""
    turn = state.active
    loan = turn.run.loan if turn else None
    if turn is None or loan is None or loan.until <= now:
        return bodies
    return without_loans(turn, bodies)


def without_loans(turn: Turn, bodies: list[bytes]) -> list[bytes]:
    ids = on_loan(turn)
    marks = [dumps(id) for id in ids]
    return [dumps(_without(ids, loads(body))) if any(mark in body for mark in marks) else body for body in bodies]


def _without(ids: Container[str], message: Json) -> Json:
    return message | {"parts": [part for part in message["parts"] if part.get("toolCallId") not in ids]}


@define
class _Wait:
    """A run's wait for a client tool, as this node has seen it."""

    run: Run
    since: float
    asked: Borrow | None = None
    asked_at: float = 0.0


class Loans:
    """Asks for loans on behalf of this node's tabs."""

    def __init__(self, state: State, clock: Clock) -> None:
        self._state = state
        self._clock = clock
        self._tabs: dict[int, Tab] = {}
        self._wait: _Wait | None = None
        self._parting: Borrow | None = None

    def enter(self, viewer: int, name: str | None, asked: Container[str | None], follows: Run | None = None) -> Tab:
        tab = Tab(self._state.codec, name or f"{viewer}@{self._clock.now}", asked, follows)
        self._tabs[viewer] = tab
        return tab

    def leave(self, viewer: int, *, for_good: bool = False) -> None:
        tab = self._tabs.pop(viewer, None)
        run = self._waiting_run()
        if tab is None or run is None or run.loan is None or not tab.borrows(run):
            return
        if any(other.name == tab.name for other in self._tabs.values()):
            return
        has_about_a_term_left = TERM * 0.9 < run.loan.until - self._clock.now <= TERM
        if for_good or not has_about_a_term_left:
            self._parting = self._borrow(tab, run, 0.0 if for_good else TERM)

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
        tabs = [tab for tab in self._tabs.values() if tab.follows in (None, run)]
        if not tabs or (wait.asked and wait.asked.id not in self._state.receipts):
            return None
        tab = max(tabs, key=lambda tab: (tab.borrows(run), run.request in tab.asked))
        due = self._due(tab, wait)
        if now < due:
            self._clock.wake(due)
            return None
        wait.asked = self._borrow(tab, run, self._term(wait))
        wait.asked_at = now
        return wait.asked

    def _due(self, tab: Tab, wait: _Wait) -> float:
        loan = wait.run.loan
        after_a_refusal = wait.asked_at + FIRST_REFUSAL if wait.asked else 0.0
        if loan is None:
            is_the_asker = wait.run.request in tab.asked
            return max(after_a_refusal, wait.since if is_the_asker else wait.since + FIRST_REFUSAL)
        return max(after_a_refusal, loan.until - TERM / 2 if tab.borrows(wait.run) else loan.until)

    def _term(self, wait: _Wait) -> float:
        return min(max(TERM, (self._clock.now - wait.since) / 4), LONGEST_TERM)

    def _waiting_run(self) -> Run | None:
        turn = self._state.active
        return turn.run if turn and turn.ledger.open and on_loan(turn) else None

    def _borrow(self, tab: Tab, run: Run, seconds: float) -> Borrow:
        return Borrow(f"borrow-{tab.name}-{self._clock.now}-{seconds}", run.request, tab.name, seconds)
