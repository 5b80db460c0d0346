"""One reply's chunks, with adjacent deltas merged and outdated versions left out.

An offset counts one for each character of a delta and one for any other chunk, so it names the same place however
the deltas are merged or split.

Some chunks give the whole of something again: a data part with an id, or a call's output so far. Each is a *version*.
The first stays, since it gives the part its place in the message. The later ones are *updates*, and a newer version
makes an update *outdated*. That leaves a *gap*, which holds nothing and still counts one, so no offset moves.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

from perdure.core.codecs.codec import (
    CLOSE,
    DELTA,
    NO_LANE,
    OPEN,
    OTHER,
    RESULT,
    RICH_DELTA,
    STEP_START,
    TOOL,
    Chunk,
    Codec,
    Lane,
    Role,
)
from perdure.core.codecs.draft import Draft
from perdure.core.state.output_rows import Line, parse_lines
from perdure.core.text import dumps

MAX_DELTA_CHARS = 2**16
"""Merged deltas go out in pieces of this size, so that no replay frame passes a client's message limit."""
MAX_CHAR_BYTES = 4
ENTRY_BYTES = 128
"""What each chunk or run of deltas adds to a reply's size, beyond its own bytes."""
GAP_BYTES = 32
"""Enough to end endless updates, and little enough for a thousand calls to report their progress for minutes."""

PROSE = ("text", "reasoning")
_FRAMING = (Role.STEP_START, Role.STEP_END)

Piece = tuple[int, Chunk]
"""A chunk and the offset just past it."""

_Deltas: TypeAlias = tuple[Lane, list[str], Chunk]
"""A run of deltas: their lane, their texts, and the first of them as it came."""
_Entry: TypeAlias = Chunk | _Deltas | None
"""None is a gap."""


class Reply:
    """A reply only grows. A withdrawal makes a new one, so a viewer can still tell what it had been sent."""

    def __init__(self, codec: Codec, cuts: tuple[int, ...] = (), withdrawn: Sequence[Chunk] = ()) -> None:
        self.codec = codec
        self.cuts = cuts
        """The offset that each withdrawal so far cut back to."""
        self.withdrawn = withdrawn
        """What the last withdrawal removed."""
        self.offset = 0
        self.open_lanes: dict[Lane, None] = {}
        self.calls: dict[str, int] = {}
        """For each call, the offset just past its latest chunk other than a delta."""
        self.unsettled: dict[str, None] = {}
        self.settled_to = 0
        """The offset just past the last tool result."""
        self.saved_to = 0
        """Where the current step begins."""
        self.updates: set[int] = set()
        """The offset just past each update that is not outdated."""
        self.outdated: list[int] = []
        """The same for each that has become outdated here, in that order."""
        self._versions: dict[Hashable, list[int]] = {}
        """For each thing that has had a version: the offsets just past its updates."""
        self._entries: list[_Entry] = []
        self._ends: list[int] = []
        self._last_role = OTHER
        self._growing: _Deltas = (NO_LANE, [], {})
        """The last run of deltas. More can merge into it while it is the last entry."""
        self._draft: Draft | None = None
        self._drafted = 0
        self._gaps = 0
        self._bytes = 0
        self._measured = 0
        self._entries_measured = 0
        self._size_measured = 0
        self._encoded: tuple[int, int, list[Piece], list[bytes]] = (0, 0, [], [])

    @property
    def revision(self) -> int:
        """How many times chunks were withdrawn. An offset means nothing under another revision."""
        return len(self.cuts)

    @property
    def awaits_result(self) -> bool:
        """Whether a call has its whole input and no result."""
        return any(("tool", id) not in self.open_lanes for id in self.unsettled)

    @property
    def size(self) -> int:
        """In bytes: deltas as UTF-8, other chunks as JSON. Measuring waits until someone asks."""
        index = bisect_right(self._ends, self._measured)
        while self._measured < self.offset:
            entry = self._entries[index]
            end = self._ends[index]
            if isinstance(entry, tuple):
                self._bytes += len(_tail(entry[1], end - self._measured).encode(errors="replace"))
            elif entry is not None:
                self._bytes += len(dumps(entry))
            self._measured = end
            index += 1
        self._entries_measured = len(self._entries)
        self._size_measured = self._bytes + GAP_BYTES * self._gaps + ENTRY_BYTES * (len(self._entries) - self._gaps)
        return self._size_measured

    def exceeds(self, limit: int) -> bool:
        """Whether `size` does. While one run of deltas grows far below the limit, nothing is measured."""
        if len(self._entries) == self._entries_measured:
            most_added = MAX_CHAR_BYTES * (self.offset - self._measured)
            if self._size_measured + most_added <= limit:
                return False
        return self.size > limit

    # Growing

    def extend(self, lines: Iterable[Line]) -> None:
        """Add chunks, mending what would make a client give up: a lane opens once, and before its deltas."""
        # A rebuild spends most of its time in this loop, which is why it is one function.
        sense = self.codec.sense
        entries = self._entries
        ends = self._ends
        open_lanes = self.open_lanes
        for line in lines:
            if not isinstance(line, dict):
                self._add_gaps(line)
                continue
            role, lane, text = sense(line)
            if role is DELTA:
                if self._last_role is DELTA and self._growing[0] == lane:
                    self._growing[1].append(text)
                    self.offset += len(text)
                    ends[-1] = self.offset
                elif text and (lane in open_lanes or self._open_prose(lane)):
                    self._growing = (lane, [text], line)
                    self._last_role = role
                    self.offset += len(text)
                    entries.append(self._growing)
                    ends.append(self.offset)
                continue
            if role is OPEN:
                if lane in open_lanes:
                    continue
                open_lanes[lane] = None
            elif role is CLOSE or role is RESULT:
                if lane in open_lanes:
                    del open_lanes[lane]
                elif lane[0] != "tool":
                    continue
            elif role is STEP_START:
                if self._last_role is STEP_START:
                    continue
            elif role is OTHER or role is TOOL:
                self._note_version(line)
            elif role is RICH_DELTA and not (lane in open_lanes or self._open_prose(lane)):
                continue
            self._last_role = role
            self.offset += 1
            entries.append(line)
            ends.append(self.offset)
            if lane[0] == "tool":
                self._note_call(role, lane)

    def read(self, offset: int, stored: bytes) -> None:
        """Add the lines of a stored row that begins at `offset`, less those already here."""
        lines = parse_lines(stored)
        for index, line in enumerate(lines):
            if offset == self.offset:
                self.extend(lines[index:])
                return
            if isinstance(line, int):
                offset += line
                self._add_gaps(max(0, offset - self.offset))
                continue
            role, lane, text = self.codec.sense(line)
            offset += len(text) if role is DELTA else 1
            if offset > self.offset:
                self.extend([self.codec.delta(lane, text[self.offset - offset :])])

    def cut_back(self, offset: int) -> "Reply":
        """The next revision, which has this one's chunks up to `offset`."""
        reply = Reply(self.codec, (*self.cuts, offset), self.chunks(offset))
        reply.saved_to = self.saved_to
        reply.extend(self.lines(0, offset))
        return reply

    # Reading

    def pieces(self, start: int, stop: int | None = None) -> list[Piece]:
        stop = self.offset if stop is None else stop
        pieces: list[Piece] = []
        index = bisect_right(self._ends, start)
        while start < stop:
            entry = self._entries[index]
            end = self._ends[index]
            index += 1
            if isinstance(entry, tuple):
                lane, texts, _ = entry
                text = _tail(texts, end - start)[: stop - start]
                at = 0
                while len(text) - at > MAX_DELTA_CHARS:
                    cut = _end_of_piece(text, at)
                    pieces.append((start + cut, self.codec.delta(lane, text[at:cut])))
                    at = cut
                pieces.append((start + len(text), self.codec.delta(lane, text[at:])))
            elif entry is not None:
                pieces.append((end, entry))
            start = end
        return pieces

    def encoded(self, start: int, stop: int) -> tuple[list[Piece], list[bytes]]:
        """The pieces between two offsets, and each as JSON. The log and the live viewers all ask for the same ones."""
        known_start, known_stop, pieces, lines = self._encoded
        if start != known_start or stop != known_stop:
            pieces = self.pieces(start, stop)
            lines = [dumps(chunk) for _, chunk in pieces]
            self._encoded = (start, stop, pieces, lines)
        return pieces, lines

    def chunks(self, start: int = 0, stop: int | None = None) -> list[Chunk]:
        return [chunk for _, chunk in self.pieces(start, stop)]

    def lines(self, start: int, stop: int) -> list[Line]:
        """The chunks between two offsets, with the gaps among them."""
        lines: list[Line] = []
        for end, chunk in self.pieces(start, stop):
            gaps = end - self.width(chunk) - start
            lines += [gaps, chunk] if gaps else [chunk]
            start = end
        return [*lines, stop - start] if start < stop else lines

    def width(self, chunk: Chunk) -> int:
        """How many offsets a chunk counts."""
        role, _, text = self.codec.sense(chunk)
        return len(text) if role is DELTA else 1

    def draft(self, stop: int | None = None) -> Draft:
        """The reply folded into parts, whole or up to `stop`. Folding waits until someone asks."""
        if stop is not None and stop < self.offset:
            draft = Draft()
            self.codec.fold(draft, self.chunks(0, stop))
            return draft
        if self._draft is None:
            self._draft = Draft()
        self.codec.fold(self._draft, self._to_fold(self._drafted))
        self._drafted = self.offset
        return self._draft

    def _to_fold(self, start: int) -> list[Chunk]:
        """`chunks`, for a fold: it needs no offsets, and takes a delta of any length."""
        first = bisect_right(self._ends, start)
        if first == len(self._ends):
            return []
        chunks = self.chunks(start, self._ends[first])  # `start` may fall inside it
        for entry in self._entries[first + 1 :]:
            if isinstance(entry, dict):
                chunks.append(entry)
            elif entry is not None:
                lane, texts, first_delta = entry
                chunks.append(first_delta if len(texts) == 1 else self.codec.delta(lane, "".join(texts)))
        return chunks

    def past_framing(self, offset: int) -> int:
        """`offset`, moved past the step markers that directly follow it."""
        index = bisect_right(self._ends, offset)
        while self._role(index) in _FRAMING:
            offset = self._ends[index]
            index += 1
        return offset

    def closers(self, kinds: tuple[str, ...] | None = None) -> list[Chunk]:
        """Chunks that close the open lanes, innermost first. A tool's lane is left to whoever settles the call."""
        chunks: list[Chunk] = []
        for lane in reversed(self.open_lanes):
            kind, _ = lane
            if kind != "tool" and (kinds is None or kind in kinds):
                chunks += self.codec.close(lane)
        return chunks

    def lost_by_a_cut(self, offset: int) -> list[Chunk]:
        """The updates to add again after a cut, as the versions that stood at `offset` may be gone.

        None is gone where a step ends. After a cut elsewhere, as in mid-sentence, a part that stays has its latest.
        """
        since_it_stood = self._entries[bisect_right(self._ends, self._stood) : bisect_right(self._ends, offset)]
        if None not in since_it_stood:
            return []
        staying = self._latest_versions(0, offset)
        return [chunk for name, chunk in self._latest_versions(offset, self.offset).items() if name in staying]

    def _latest_versions(self, start: int, stop: int) -> dict[Hashable, Chunk]:
        latest = {self.codec.version_of(chunk): chunk for chunk in self.chunks(start, stop)}
        latest.pop(None, None)
        return latest

    @property
    def _stood(self) -> int:
        """The offset that a recovery goes back to, if it replaces the step."""
        return max(self.settled_to, self.saved_to)

    def _role(self, index: int) -> Role | None:
        entry = self._entries[index] if 0 <= index < len(self._entries) else None
        if entry is None:
            return None
        return DELTA if isinstance(entry, tuple) else self.codec.sense(entry)[0]

    # One chunk

    def _open_prose(self, lane: Lane) -> bool:
        if lane[0] in PROSE:
            self.extend(self.codec.open(lane))
        return lane in self.open_lanes

    def _note_call(self, role: Role, lane: Lane) -> None:
        id = lane[1]
        self.calls[id] = self.offset
        if role is TOOL:
            return
        updates = self._versions.pop(lane, None)  # a later call may have the same id
        if role is RESULT:
            self.unsettled.pop(id, None)
            self.settled_to = self.offset
            if updates:
                self._outdate(updates)
        else:
            self.unsettled[id] = None

    def _add_gaps(self, count: int) -> None:
        if count:
            self._gaps += count
            self._entries += [None] * count
            self._ends += range(self.offset + 1, self.offset + count + 1)
            self.offset += count
            self._last_role = OTHER

    def _note_version(self, chunk: Chunk) -> None:
        """For a chunk that is about to be added."""
        name = self.codec.version_of(chunk)
        if name is None:
            if self.codec.needs_earlier_versions(chunk):
                self._versions.clear()
            return
        if name not in self._versions:
            self._versions[name] = []
            return
        updates = self._versions[name]
        standing = [end for end in updates if end <= self._stood][-1:]  # a recovery may go back to this one
        self._outdate(end for end in updates if end not in standing)
        self._versions[name] = [*standing, self.offset + 1]
        self.updates.add(self.offset + 1)

    def _outdate(self, ends: Iterable[int]) -> None:
        for end in ends:
            index = bisect_right(self._ends, end - 1)
            if end <= self._measured:
                self._bytes -= len(dumps(self._entries[index]))
            self._entries[index] = None
            self._gaps += 1
            self.updates.remove(end)
            self.outdated.append(end)


def _tail(texts: list[str], count: int) -> str:
    """The last `count` characters, at a cost that does not depend on those before them."""
    first = len(texts) - 1
    have = len(texts[first])
    if have == count:
        return texts[-1]
    while have < count:
        first -= 1
        have += len(texts[first])
    return "".join(texts[first:])[have - count :]


def _end_of_piece(text: str, start: int) -> int:
    """Where to cut a long delta: between words, if there are any near the limit."""
    limit = start + MAX_DELTA_CHARS
    space = text.rfind(" ", start + MAX_DELTA_CHARS // 2, limit)
    return limit if space < 0 else space + 1
