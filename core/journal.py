"""Save, then act: the one place that holds a command back until everything written before it is committed.

A record changes the state at once, so decisions never wait for the store. Only their effects do.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf
from typing import Protocol

from perdure.core.codecs.codec import Chunk
from perdure.core.commands import Acknowledge, Command, WakeAt
from perdure.core.inputs import Input
from perdure.core.log import Append, Row
from perdure.core.state import records as r
from perdure.core.state.chunks import Piece
from perdure.core.state.fold import State, Turn
from perdure.core.text import Json, dumps

PACK_ROWS = 64
"""This many small output rows in a row are stored again as one, so that a long reply loads quickly."""
PACK_BELOW_BYTES = 1024


class Observer(Protocol):
    @property
    def viewers(self) -> Collection[int]: ...

    def on_record(self, record: r.Record) -> None: ...

    def on_output(self, turn: Turn, start: int, pieces: list[Piece], lines: list[bytes]) -> None: ...


class Journal:
    def __init__(self, state: State) -> None:
        self.state = state
        self.observers: Sequence[Observer] = ()
        """Told of each record once it is applied, whether it was written here or learned."""
        self.awaited: set[str] = set()
        """Inputs that came through this process, and have no receipt yet."""
        self.now = 0.0
        self.head = 0
        self.committed = 0
        self._status = state.status
        self._append: Append | None = None
        self._fresh: list[Command] = []
        self._held: deque[tuple[int, list[Command]]] = deque()
        self._unstored: deque[tuple[int, Input]] = deque()
        self._alarm = inf
        self._ring = False
        self._pack_seq = self._pack_offset = 0

    def write(self, record: r.Record) -> None:
        # What is applied is what a later process will read. A record that would not load again is never stored.
        record, _ = r.parse_row(body := dumps(record))
        append = self._add_row(True, body)
        self._pack_seq = 0
        self._apply(self.head, record)
        if isinstance(record, r.Began):
            append.floor = self.head
        elif isinstance(record, r.Cleared):
            append.drops.append((0, self.head))
        if self.state.status != self._status:
            append.status = self._status = self.state.status

    def output(self, turn: Turn, chunks: Iterable[Chunk], cursor: Json | None = None) -> None:
        """Add to the reply. This is `write(Output)` without the round trip through JSON."""
        reply = turn.reply
        start = reply.offset
        reply.extend(chunks)
        if reply.offset == start and cursor is None:
            return
        turn.cursor, turn.recovering = cursor or turn.cursor, False
        pieces = reply.pieces(start)
        lines = [dumps(chunk) for _, chunk in pieces]
        if self._pack_seq and self.head - self._pack_seq >= PACK_ROWS:
            packed = map(dumps, reply.chunks(self._pack_offset))
            append = self._add_row(False, b"\n".join([dumps(r.Output(self._pack_offset, turn.cursor)), *packed]))
            append.drops.append((self._pack_seq, self.head))
            self._pack_seq = 0
        else:
            body = b"\n".join([dumps(r.Output(start, turn.cursor)), *lines])
            self._add_row(False, body)
            if len(body) >= PACK_BELOW_BYTES:
                self._pack_seq = 0
            elif not self._pack_seq:
                self._pack_seq, self._pack_offset = self.head, start
        for observer in self.observers:
            observer.on_output(turn, start, pieces, lines)

    def learn(self, rows: Iterable[Row]) -> None:
        for seq, _, body in rows:
            if seq > self.head:
                self.head = self.committed = seq
                record, lines = r.parse_row(body)
                if isinstance(record, r.Cleared):
                    for missed in self.state.missed_before(record):
                        self._apply(seq, missed)
                self._apply(seq, record, lines)
        self._status = self.state.status

    def consume(self, input_id: str) -> None:
        """Take a posted input out of the inbox, in the same commit as its receipt."""
        assert self._append
        self._append.consumed.append(input_id)

    def safeguard(self, input: Input) -> None:
        """Remember an input until what was just written for it is committed."""
        self._unstored.append((self.head, input))

    def unstored(self) -> list[Input]:
        return [input for _, input in self._unstored]

    def emit(self, command: Command) -> None:
        self._fresh.append(command)

    def revoke(self, matches: Callable[[Command], bool]) -> list[Command]:
        """Take back commands that are still held, and return them."""
        revoked: list[Command] = []
        for commands in (self._fresh, *(commands for _, commands in self._held)):
            revoked += filter(matches, commands)
            commands[:] = [command for command in commands if not matches(command)]
        return revoked

    def wake(self, time: float) -> None:
        if time < self._alarm:
            self._alarm, self._ring = time, True

    def woken(self) -> None:
        """Everyone who still needs a `Tick` must ask again."""
        self._alarm = inf

    def confirm(self, seq: int) -> list[Command]:
        """Note a commit, and return the commands that waited for it."""
        self.committed = seq
        released: list[Command] = []
        held, unstored = self._held, self._unstored
        while held and held[0][0] <= seq:
            released += held.popleft()[1]
        while unstored and unstored[0][0] <= seq:
            unstored.popleft()
        return released

    def flush(self) -> list[Command]:
        """End an event: return what can be done now, and hold the rest."""
        commands: list[Command] = []
        if self._append:
            commands.append(self._append)
            self._append = None
        if self._fresh:
            if self.committed < self.head:
                self._held.append((self.head, self._fresh))
            else:
                commands += self._fresh
            self._fresh = []
        if self._ring:
            commands.append(WakeAt(self._alarm))
            self._ring = False
        return commands

    def _add_row(self, kept: bool, body: bytes) -> Append:
        self.head += 1
        row = Row(self.head, kept, body)
        if self._append is None:
            self._append = Append([row])
        else:
            self._append.rows.append(row)
        return self._append

    def _apply(self, seq: int, record: r.Record, lines: bytes = b"") -> None:
        turn = self.state.active
        start = turn.reply.offset if turn else 0
        self.state.apply(seq, record, lines)
        if not isinstance(record, r.Output):
            for observer in self.observers:
                observer.on_record(record)
            if isinstance(record, r.Receipt) and record.input in self.awaited:
                self.awaited.remove(record.input)
                self.emit(Acknowledge(record))
        elif turn and any(observer.viewers for observer in self.observers):
            pieces = turn.reply.pieces(start)
            encoded = [dumps(chunk) for _, chunk in pieces]
            for observer in self.observers:
                observer.on_output(turn, start, pieces, encoded)
