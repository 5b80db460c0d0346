"""The way into the log. Each row goes through here, whether this process writes it or learns it from the store.

The writer folds the row into the state at once, and notes that it did, for the viewers to hear when the event is over.
The rows that one event writes become one `Append`, which also tells the store what the state now needs of it.
"""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from perdure.core.codecs.codec import Chunk
from perdure.core.log import Append, Listing, Row, Status, Usage
from perdure.core.state import records as r
from perdure.core.state.fold import State
from perdure.core.state.layout import Layout
from perdure.core.state.turn import Run, Turn
from perdure.core.text import Json, dumps

PACK_ROWS = 64
"""This many small output rows in a row are stored again as one."""


class Applied(NamedTuple):
    """A record other than an `Output`, and where it found the turn that it is about."""

    seq: int
    record: r.Record | r.Foreign
    run: Run | None
    offset: int


class Writer:
    def __init__(self, state: State) -> None:
        self.state = state
        self._append: Append | None = None
        self._wrote_a_record = False
        self._applied: list[Applied] = []
        self._layout = Layout(PACK_ROWS)
        self._stored_status: Status = state.status
        self._stored_due = inf
        self._stored_details = state.details

    def write(self, record: r.Record) -> None:
        turn = self.state.active
        if turn and self._layout.gaps:
            self._add_output_row(self._layout.close_gaps(turn, self.state.head + 1))
        self._layout.end_stretch()
        if turn and isinstance(record, r.Withdrawn):
            self._withdraw(turn, record)
        else:
            self._write(record)

    def _withdraw(self, turn: Turn, record: r.Withdrawn) -> None:
        lost = turn.reply.lost_by_a_cut(record.offset)
        self._layout.cut_back(record.offset)
        self._write(record)
        self.output(turn, lost)

    def _write(self, record: r.Record) -> None:
        state = self.state
        row = Row(state.head + 1, True, dumps(record))
        # What is applied is what a later process will read. A record that would not load again is never stored.
        as_read, _ = r.parse_row(row.body)
        if isinstance(as_read, r.Foreign):
            raise ValueError(f"a {type(record).__name__} record would not load again")
        append = self._add(row)
        self._wrote_a_record = True
        if isinstance(record, r.Checkpointed):
            append.marks += state.new_marks()
        elif isinstance(record, r.Metered | r.ChildHeard):
            append.usage += self._usage_in(record)
        elif isinstance(record, r.Began):
            append.floor = row.seq
            self._layout = Layout(PACK_ROWS)
        elif isinstance(record, r.Cleared):
            append.drops.append((0, row.seq))
        elif isinstance(record, r.Done) and record.id in state.debts.rows:
            last_trace = state.debts.rows[record.id]
            append.drops.append((last_trace, last_trace + 1))
        self._fold(row, as_read)
        if isinstance(record, r.Began | r.Rewritten | r.Checkpointed):
            append.base = self._base() or append.base

    def output(self, turn: Turn, chunks: Iterable[Chunk], cursor: Json | None = None) -> None:
        """Add to the reply. This is `write(Output)` for every token, so it folds the chunks before it encodes them."""
        reply = turn.reply
        start = reply.offset
        outdated = len(reply.outdated)
        if not self.state.fold_output(turn, chunks, cursor):
            return
        rows, drops = self._layout.store(turn, start, self.state.head)
        append = self._add(rows[0])
        for row in rows[1:]:
            self._add_output_row(row)
        append.drops += drops
        if len(reply.outdated) > outdated:
            append.drops += self._layout.rows_of(reply.outdated[outdated:])

    def _add_output_row(self, row: Row) -> None:
        """For a row whose chunks the reply has already."""
        record, _ = r.parse_row(row.body)
        self._add(row)
        self._fold(row, record)

    def consume(self, input_id: str) -> None:
        """Take a posted input out of the inbox, in the same commit as its receipt."""
        assert self._append
        self._append.consumed.append(input_id)

    def learn(self, row: Row) -> r.Record | r.Foreign:
        """Apply a row that another process wrote."""
        record, lines = r.parse_row(row.body)
        for missed in self.state.missed_before(record):
            turn = self._turn_of(missed)
            self.state.apply(row.seq, missed)
            self._note(row.seq, missed, turn)
        self._fold(row, record, lines)
        return record

    def become_owner(self) -> None:
        """The store is in step with the state now, so only changes from here on need telling."""
        self._stored_status = self.state.status
        self._stored_due = self.state.debts.due
        self._stored_details = self.state.details
        self._layout = Layout(PACK_ROWS)

    def take_applied(self) -> list[Applied]:
        """What has been applied since the last call."""
        applied = self._applied
        if applied:
            self._applied = []
        return applied

    def take_append(self) -> Append | None:
        """What has been written since the last call."""
        append = self._append
        if append is None:
            return None
        self._append = None
        if self._wrote_a_record:
            self._wrote_a_record = False
            self._add_changes(append)
        return append

    def _add_changes(self, append: Append) -> None:
        state = self.state
        if state.status != self._stored_status:
            self._stored_status = state.status
            append.status = state.status
        if state.debts.due != self._stored_due:
            self._stored_due = state.debts.due
            append.due = state.debts.due
        details = state.details
        if details is not self._stored_details:
            self._stored_details = details
            append.listing = Listing(details.owner, details.title, dumps(details.metadata))

    def _usage_in(self, record: r.Metered | r.ChildHeard) -> list[Usage]:
        """A child's requests are filed with its parent's, under the agent and the owner that a client knows."""
        turn = self.state.active or self.state.latest
        if turn and turn.submitted.parent:
            return []
        requests = record.requests if isinstance(record, r.ChildHeard) else [record]
        return [_usage_of(request) for request in requests if request.usage]

    def _base(self) -> int | None:
        """The last checkpoint, if a load may begin there. The latest turn stays in a load, for clients to resume."""
        checkpoint = self.state.since.seq
        latest = self.state.latest
        return checkpoint if checkpoint and (latest is None or latest.seq > checkpoint) else None

    def _add(self, row: Row) -> Append:
        if self._append is None:
            self._append = Append([row])
        else:
            self._append.rows.append(row)
        return self._append

    def _fold(self, row: Row, record: r.Record | r.Foreign, lines: bytes = b"") -> None:
        if isinstance(record, r.Output):
            self.state.fold(row, record, lines)
            return
        turn = self._turn_of(record)
        self.state.fold(row, record)
        self._note(row.seq, record, turn)

    def _turn_of(self, record: r.Record | r.Foreign) -> Turn | None:
        return self.state.turns.get(record.turn) if isinstance(record, r.Passed) else self.state.active

    def _note(self, seq: int, record: r.Record | r.Foreign, turn: Turn | None) -> None:
        if turn is None:
            self._applied.append(Applied(seq, record, None, 0))
        else:
            self._applied.append(Applied(seq, record, turn.run, turn.reply.offset))


def _usage_of(request: r.Metered) -> Usage:
    usage = request.usage
    return Usage(
        at=request.at,
        model=request.model,
        estimated=request.estimated,
        input_tokens=usage.get("input_tokens", 0),
        output_tokens=usage.get("output_tokens", 0),
        reasoning_tokens=usage.get("reasoning_tokens", 0),
        cache_read_tokens=usage.get("cached_tokens", 0),
        cache_write_tokens=usage.get("cache_write_tokens", 0),
    )
