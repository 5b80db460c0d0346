"""One call of the model or producer, and how its chunks enter the reply.

An attempt that recovers a step is held back at first: until its text has joined the prefix, or until it has
something to put in place of what it withdraws.
"""

from collections.abc import Sequence

from perdure.core.codecs.codec import Chunk, Lane, Role
from perdure.core.codecs.draft import Draft
from perdure.core.journal import Journal
from perdure.core.state import records as r
from perdure.core.state.chunks import PROSE
from perdure.core.state.fold import Turn
from perdure.core.text import mend
from perdure.core.turn import merge, recovery
from perdure.core.turn.from_model import Scribe
from perdure.core.turn.from_producer import STARTED_OVER, Intake

MAX_HELD_CHUNKS = 10_000
_DELTAS = (Role.DELTA, Role.RICH_DELTA)


class DoesNotFit(Exception):
    """The continuation would splice two answers, so its step must be generated again."""


class NoReplacement(Exception):
    """The attempt ended with nothing to put in place of the text that it would withdraw."""


def withdraw(journal: Journal, turn: Turn, offset: int) -> None:
    """Cut the reply back. What comes next begins its own text."""
    if offset < turn.reply.offset:
        journal.write(r.Withdrawn(offset))
    journal.output(turn, turn.reply.closers(PROSE))


class Attempt:
    def __init__(self, id: str, journal: Journal, turn: Turn, plan: recovery.Plan, source: Scribe | Intake) -> None:
        self.id = id
        self.turn = turn
        self.plan = plan
        self.source = source
        self.heard = self._began = journal.now
        """When it last showed life."""
        self.effects: dict[tuple[str, str], int] = {}
        """How often it has asked for each side effect."""
        self._journal = journal
        self._codec = turn.reply.codec
        self.seam: merge.Seam | None = None
        if plan.strategy == "prefill" or plan.strategy == "anchor":
            self.seam = merge.Seam(plan.strategy, plan.prefix, trimmed=isinstance(source, Scribe))
        self._holding = self.seam is not None or plan.keep < turn.reply.offset
        self._held: list[Chunk] = []
        self._incoming: Lane | None = None
        self._alias: tuple[Lane, Lane] | None = None
        self._halves: dict[Lane, str] = {}
        self._streamed: int | None = 0  # None once progress is credited

    def add(self, chunks: Sequence[Chunk]) -> None:
        sense = self._codec.sense
        ready: list[Chunk] = []
        for chunk in chunks:
            if chunk is STARTED_OVER:
                self._store(ready)
                ready = []
                self._start_over()
                continue
            role, lane, text = sense(chunk)
            if role is Role.DELTA and (self._halves or not text.isascii()):
                chunk = self._codec.delta(lane, text := self._mend(lane, text))
            if self._holding:
                self._hold(ready, chunk, role, lane, text)
            elif self._alias and lane == self._alias[0]:
                self._redirect(ready, role, text)
            else:
                ready.append(chunk)
        self._store(ready)

    def finish(self) -> None:
        """Nothing more is coming, so what is held must be decided."""
        ready: list[Chunk] = []
        if self._holding and self.seam:
            self._join(ready, self.seam.end())
        elif self._holding:
            if self.turn.reply.draft().partial().text != self.turn.reply.draft(self.plan.keep).partial().text:
                raise NoReplacement
            self._replace(ready)
        self._store(ready)

    def _mend(self, lane: Lane, text: str) -> str:
        text = self._halves.pop(lane, "") + text
        if "\ud800" <= text[-1:] <= "\udbff":  # its other half is in the next delta
            text, self._halves[lane] = text[:-1], text[-1]
        return mend(text)

    def _hold(self, ready: list[Chunk], chunk: Chunk, role: Role, lane: Lane, text: str) -> None:
        kind = lane[0]
        if self.seam is None:
            self._held.append(chunk)
            shows = (role in _DELTAS and text) or kind == "tool" or (role is Role.OTHER and self._adds_a_part(chunk))
            if shows or len(self._held) > MAX_HELD_CHUNKS:
                self._replace(ready)
        elif kind == "text" and role in _DELTAS:
            self._incoming = lane
            self._join(ready, self.seam.feed(text))
        elif kind == "tool":
            self._join(ready, self.seam.end())
            ready.append(chunk)
        elif role is Role.CLOSE and lane == self._incoming:
            self._join(ready, self.seam.end())
            self._redirect(ready, role, text)
        elif kind not in PROSE and role not in (Role.STEP_START, Role.STEP_END):
            self._held.append(chunk)  # the step has begun already, and fresh reasoning has no place in mid-sentence

    def _adds_a_part(self, chunk: Chunk) -> bool:
        self._codec.fold(scratch := Draft(), [chunk])
        return bool(scratch.partial().parts)

    def _replace(self, ready: list[Chunk]) -> None:
        withdraw(self._journal, self.turn, self.plan.keep)
        ready += self._held
        self._holding, self._held = False, []

    def _join(self, ready: list[Chunk], verdict: merge.Verdict) -> None:
        if isinstance(verdict, merge.Misfit):
            raise DoesNotFit
        if isinstance(verdict, merge.Undecided):
            return
        ready += self._held
        self._holding, self._held = False, []
        cut = next((lane for lane in reversed(self.turn.reply.open_lanes) if lane[0] == "text"), None)
        if self._incoming:
            self._alias = (self._incoming, cut or self._incoming)
            self._redirect(ready, Role.DELTA, verdict.text)
        elif cut:
            ready += self._codec.close(cut)

    def _redirect(self, ready: list[Chunk], role: Role, text: str) -> None:
        """Write the continuation's text into the part that was cut."""
        assert self._alias
        if role in _DELTAS:
            if self.seam and self.seam.strays(text):
                raise DoesNotFit
            ready.append(self._codec.delta(self._alias[1], text))
        elif role is Role.CLOSE:
            ready += self._codec.close(self._alias[1])
            self._alias = None

    def _start_over(self) -> None:
        """The text since the last settled call repeats what came before that call."""
        if self._holding and self.seam:
            self.seam = merge.Seam("anchor" if self.seam.anchor else "prefill", self.plan.prefix, trimmed=False)
            self._incoming = None
        elif not self._holding:
            withdraw(self._journal, self.turn, recovery.firm_offset(self.turn))
            self._alias = None

    def _store(self, chunks: list[Chunk]) -> None:
        if self._holding:
            return  # not even the cursor, which would reattach a new response to the old text
        journal, turn, source = self._journal, self.turn, self.source
        start = turn.reply.offset
        journal.output(turn, chunks, source.cursor if isinstance(source, Scribe) else None)
        if self._streamed is None or turn.reply.offset <= max(start, turn.high_water):
            return
        self._streamed += turn.reply.offset - start
        throttled = self._streamed < recovery.PROGRESS_CHARS and journal.now - self._began < recovery.PROGRESS_SECONDS
        if any(self._codec.is_milestone(c) or (not throttled and self._codec.is_content(c)) for c in chunks):
            self._streamed = None
            journal.write(r.Progressed())
