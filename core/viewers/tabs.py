"""What each tab is shown of a client tool's call. A stock client runs any call that it sees whole.

So only the tab that has the run's loan is shown its calls whole. In the others' chunks a call stays unfinished,
and their lists and endings leave it out.
"""

from collections.abc import Container, Iterable

from attrs import evolve
from msgspec import Struct

from perdure.core.codecs.codec import Chunk, Codec, Ending, Role
from perdure.core.state.chunks import Piece
from perdure.core.state.fold import State
from perdure.core.state.turn import Run, Turn
from perdure.core.text import Json, dumps, loads
from perdure.core.viewers.replay import ending


class Tab(Struct, eq=False):
    codec: Codec
    name: str
    """Two viewers with one name are one tab, such as before and after a reconnect."""
    asked: Container[str | None]
    """The requests that it has made."""
    opened_at: float
    follows: Run | None = None
    """A stream's run. A socket follows every run."""
    withheld: dict[str, Chunk] = {}
    """For each call that it has been shown as unfinished, the chunk that makes it whole."""
    lacks_calls: bool = False
    """Whether its last list or ending left out calls that the run waits on."""

    def follow(self, run: Run) -> None:
        self.follows = run

    def borrows(self, run: Run) -> bool:
        return run.loan is not None and run.loan.tab == self.name

    def is_denied(self, run: Run) -> bool:
        """Whether the run waits on calls that this tab must not run."""
        return run is run.turn.run and bool(on_loan(run.turn)) and not self.borrows(run)

    def note_told(self, run: Run) -> None:
        """It is being sent all that it may know of the run."""
        self.lacks_calls = self.is_denied(run)

    def ending(self, run: Run) -> Ending:
        how = ending(run)
        self.note_told(run)
        if how.outcome != "waiting" or not self.is_denied(run):
            return how
        # AG-UI clients post a tool's output only along with their decisions, so those too are left to the one tab.
        return evolve(how, approvals=[], client_calls=[], runs_elsewhere=True)

    def message(self, turn: Turn, message: Json) -> Json:
        return _without(on_loan(turn), message) if self.is_denied(turn.run) else message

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
    # A node that learns of a turn's end only from a clearing never sees its calls settled.
    if turn.foreign or turn.phase == "ended":
        return []
    return [entry.call.id for entry in turn.ledger.open.values() if entry.needs_a_loan]


def may_withhold(turn: Turn, pieces: Iterable[Piece]) -> bool:
    """Whether tabs could differ in what they are shown of these chunks."""
    codec = turn.codec
    if not (turn.reply.calls and codec.clients_run_whole_calls):
        return False
    return any(codec.sense(chunk)[1][0] == "tool" for _, chunk in pieces)


def for_a_new_page(state: State, bodies: list[bytes]) -> list[bytes]:
    """A page of the history, less the calls that need a loan: `useAgentChat` runs those that it loads."""
    return without_loans(state.active, bodies) if state.active else bodies


def may_lend_to_a_newcomer(state: State, request: str | None) -> bool:
    """Whether a stream that opens now could come to be given a client tool's call. Its run may be on its way."""
    return state.active is not None or bool(state.to_run) or request not in state.runs


def without_loans(turn: Turn, bodies: list[bytes]) -> list[bytes]:
    ids = on_loan(turn)
    marks = [dumps(id) for id in ids]
    return [dumps(_without(ids, loads(body))) if any(mark in body for mark in marks) else body for body in bodies]


def _without(ids: Container[str], message: Json) -> Json:
    return message | {"parts": [part for part in message["parts"] if part.get("toolCallId") not in ids]}
