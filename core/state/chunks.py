"""One reply's chunks, with adjacent deltas merged.

An offset counts one for each character of a delta and one for any other chunk, so it names the same place however
the deltas are merged or split.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from perdure.core.codecs.codec import Chunk, Codec, Lane, Role
from perdure.core.codecs.draft import Draft
from perdure.core.text import dumps

MAX_DELTA_CHARS = 2**16
"""Merged deltas go out in pieces of this size, so that no replay frame passes a client's message limit."""

PROSE = ("text", "reasoning")
_DELTA = Role.DELTA
_FRAMING = (Role.STEP_START, Role.STEP_END)

Piece = tuple[int, Chunk]
"""A chunk and the offset just past it."""


class _Deltas:
    __slots__ = ("lane", "texts")

    def __init__(self, lane: Lane, text: str) -> None:
        self.lane = lane
        self.texts = [text]

    def tail(self, count: int) -> str:
        """The last `count` characters, at a cost that does not depend on those before them."""
        texts = self.texts
        first = len(texts) - 1
        have = len(texts[first])
        if have == count:
            return texts[-1]
        while have < count:
            first -= 1
            have += len(texts[first])
        return "".join(texts[first:])[have - count :]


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
        self._entries: list[Chunk | _Deltas] = []
        self._ends: list[int] = []
        self._growing: _Deltas | None = None
        """The last entry, if more deltas can merge into it."""
        self._draft: Draft | None = None
        self._drafted = 0
        self._encoded: tuple[int, int, list[Piece], list[bytes]] = (0, 0, [], [])

    @property
    def revision(self) -> int:
        """How many times chunks were withdrawn. An offset means nothing under another revision."""
        return len(self.cuts)

    @property
    def awaits_result(self) -> bool:
        """Whether a call has its whole input and no result."""
        return any(("tool", id) not in self.open_lanes for id in self.unsettled)

    def extend(self, chunks: Iterable[Chunk]) -> None:
        """Add chunks, mending what would make a client give up: a lane opens once, and before its deltas."""
        sense = self.codec.sense
        for chunk in chunks:
            role, lane, text = sense(chunk)
            growing = self._growing
            if role is not _DELTA:
                self._add(chunk, role, lane)
            elif growing is not None and growing.lane == lane:
                growing.texts.append(text)
                self.offset += len(text)
                self._ends[-1] = self.offset
            elif text and self._ensure_open(lane):
                self._growing = _Deltas(lane, text)
                self.offset += len(text)
                self._entries.append(self._growing)
                self._ends.append(self.offset)

    def catch_up(self, offset: int, chunks: list[Chunk]) -> None:
        """Add stored chunks that begin at `offset`, less those already here."""
        for index, chunk in enumerate(chunks):
            if offset == self.offset:
                self.extend(chunks[index:])
                return
            role, lane, text = self.codec.sense(chunk)
            offset += len(text) if role is _DELTA else 1
            if offset > self.offset:
                self.extend([self.codec.delta(lane, text[self.offset - offset :])])

    def cut_back(self, offset: int) -> "Reply":
        """The next revision, which has this one's chunks up to `offset`."""
        reply = Reply(self.codec, (*self.cuts, offset), self.chunks(offset))
        reply.extend(self.chunks(0, offset))
        return reply

    def pieces(self, start: int, stop: int | None = None) -> list[Piece]:
        stop = self.offset if stop is None else stop
        pieces: list[Piece] = []
        index = bisect_right(self._ends, start)
        while start < stop:
            entry = self._entries[index]
            end = self._ends[index]
            index += 1
            if isinstance(entry, _Deltas):
                text = entry.tail(end - start)[: stop - start]
                at = 0
                while len(text) - at > MAX_DELTA_CHARS:
                    cut = _end_of_piece(text, at)
                    pieces.append((start + cut, self.codec.delta(entry.lane, text[at:cut])))
                    at = cut
                pieces.append((start + len(text), self.codec.delta(entry.lane, text[at:])))
            else:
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

    def draft(self, stop: int | None = None) -> Draft:
        """The reply folded into parts, whole or up to `stop`. Folding waits until someone asks."""
        if stop is not None and stop < self.offset:
            draft = Draft()
            self.codec.fold(draft, self.chunks(0, stop))
            return draft
        if self._draft is None:
            self._draft = Draft()
        self.codec.fold(self._draft, self.chunks(self._drafted))
        self._drafted = self.offset
        return self._draft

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

    def _role(self, index: int) -> Role | None:
        if not 0 <= index < len(self._entries):
            return None
        entry = self._entries[index]
        return _DELTA if isinstance(entry, _Deltas) else self.codec.sense(entry)[0]

    def _ensure_open(self, lane: Lane) -> bool:
        if lane not in self.open_lanes and lane[0] in PROSE:
            self.extend(self.codec.open(lane))
        return lane in self.open_lanes

    def _add(self, chunk: Chunk, role: Role, lane: Lane) -> None:
        is_tool = lane[0] == "tool"
        if role is Role.OPEN:
            if lane in self.open_lanes:
                return
            self.open_lanes[lane] = None
        elif role is Role.RICH_DELTA:
            if not self._ensure_open(lane):
                return
        elif role in (Role.CLOSE, Role.RESULT):
            if lane not in self.open_lanes and not is_tool:
                return
            self.open_lanes.pop(lane, None)
        elif role is Role.STEP_START and self._role(len(self._entries) - 1) is Role.STEP_START:
            return
        self.offset += 1
        self._entries.append(chunk)
        self._ends.append(self.offset)
        self._growing = None
        if is_tool:
            self.calls[lane[1]] = self.offset
            if role is Role.RESULT:
                self.unsettled.pop(lane[1], None)
                self.settled_to = self.offset
            elif role is not Role.TOOL:
                self.unsettled[lane[1]] = None


def _end_of_piece(text: str, start: int) -> int:
    """Where to cut a long delta: between words, if there are any near the limit."""
    limit = start + MAX_DELTA_CHARS
    space = text.rfind(" ", start + MAX_DELTA_CHARS // 2, limit)
    return limit if space < 0 else space + 1
