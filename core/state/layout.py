"""Which rows the owner stores a reply in, and which it deletes again.

Each batch of chunks is one row, with two exceptions:

- **Packing.** A stretch of small rows is stored again as one, so that a long reply loads quickly.
- **Updates.** An update, which `chunks.py` explains, has a row to itself, and that row is deleted once it is outdated.
  No other row may rest on it. So the next begins where the last *lasting* row ended, with gaps up to its own chunks.
"""

from typing import NamedTuple

from perdure.core.log import Row
from perdure.core.state.output_rows import output_row
from perdure.core.state.turn import Turn

PACK_BELOW_BYTES = 1024


class _Stretch(NamedTuple):
    """Where an unbroken stretch of small rows began."""

    seq: int
    offset: int
    gaps: int


class Layout:
    def __init__(self, pack_rows: int) -> None:
        self._pack_rows = pack_rows
        self.gaps = 0
        """How many offsets have followed the last lasting row."""
        self._stretch: _Stretch | None = None
        self._update_rows: dict[int, int] = {}
        """The `seq` of each update's row, by the offset just past the update."""

    def store(self, turn: Turn, start: int, seq: int) -> tuple[list[Row], list[tuple[int, int]]]:
        """The rows from `seq` on for what the reply has gained since `start`, and the ranges of rows to delete."""
        stretch = self._stretch or _Stretch(seq, start, self.gaps)
        if seq - stretch.seq <= self._pack_rows:
            self._stretch = stretch
            return self._rows(turn, start, seq), []
        self._stretch = None
        self._update_rows = {end: row for end, row in self._update_rows.items() if row < stretch.seq}
        self.gaps = stretch.gaps
        return self._rows(turn, stretch.offset, seq), [(stretch.seq, seq)]

    def rows_of(self, outdated: list[int]) -> list[tuple[int, int]]:
        """The ranges to delete for updates that have become outdated. An earlier owner's rows wait to expire."""
        rows = [self._update_rows.pop(end) for end in outdated if end in self._update_rows]
        return [(seq, seq + 1) for seq in rows]

    def close_gaps(self, turn: Turn, seq: int) -> Row:
        """A lasting row that reaches the reply's end, for a record that rests on its offset."""
        [row] = self._rows(turn, turn.reply.offset, seq)
        return row

    def end_stretch(self) -> None:
        self._stretch = None

    def cut_back(self, offset: int) -> None:
        """Offsets beyond this one are about to mean other chunks."""
        self._update_rows = {end: row for end, row in self._update_rows.items() if end <= offset}

    def _rows(self, turn: Turn, start: int, seq: int) -> list[Row]:
        reply = turn.reply
        pieces, lines = reply.encoded(start, reply.offset)
        if not (self.gaps or reply.updates or reply.outdated):
            return [self._lasting_row(turn, start, seq, lines)]
        rows: list[Row] = []
        lasting: list[bytes] = []
        begins = start - self.gaps  # where the next row does
        reached = begins  # by the lasting lines
        for (end, chunk), line in zip(pieces, lines, strict=True):
            if end not in reply.updates:
                lasting += [*_gaps(end - reply.width(chunk) - reached), line]
                reached = end
                continue
            if lasting:
                rows.append(self._lasting_row(turn, begins, seq + len(rows), lasting))
                lasting = []
                begins = reached
            self._update_rows[end] = seq + len(rows)
            rows.append(output_row(seq + len(rows), begins, turn.cursor, [*_gaps(end - 1 - begins), line]))
        if lasting or not rows:
            rows.append(self._lasting_row(turn, begins, seq + len(rows), [*lasting, *_gaps(reply.offset - reached)]))
            begins = reply.offset
        self.gaps = reply.offset - begins
        return rows

    def _lasting_row(self, turn: Turn, start: int, seq: int, lines: list[bytes]) -> Row:
        row = output_row(seq, start, turn.cursor, lines)
        if len(row.body) >= PACK_BELOW_BYTES:
            self._stretch = None
        return row


def _gaps(count: int) -> list[bytes]:
    return [b"%d" % count] if count else []
