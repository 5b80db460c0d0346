"""One call of the model or producer, and how its chunks enter the reply.

An attempt that begins a step just adds to the reply. One that recovers a step is held back at first, so that viewers
never see text vanish with nothing in its place, or two answers spliced:

- A **continuation** is held until the seam has judged that its text joins the prefix. That text is then redirected
  into the part that was cut. If the prefix stops short of the cut and the text goes another way, what was shown
  after the prefix is withdrawn at the same moment.
- A **replacement** is held until it has something to show. Only then is the cut step withdrawn.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from perdure.core.clock import Clock
from perdure.core.codecs.codec import DELTAS, Chunk, Lane, Role
from perdure.core.codecs.draft import Draft, Partial
from perdure.core.model import Finish, ToolCall
from perdure.core.policy import Policy
from perdure.core.state import records as r
from perdure.core.state.chunks import PROSE
from perdure.core.state.ledger import Signature
from perdure.core.state.turn import Turn
from perdure.core.text import mend
from perdure.core.turn import merge, recovery
from perdure.core.turn.from_model import FromModel
from perdure.core.turn.from_producer import STARTED_OVER, FromProducer
from perdure.core.turn.sentences import stops_in_code
from perdure.core.turn.terms import left_to_a_person
from perdure.core.writer import Writer

MAX_HELD_CHUNKS = 10_000


class DoesNotFit(Exception):
    """The continuation would splice two answers, so it is dropped. Its message is the reason to store."""


class NoReplacement(Exception):
    """The attempt ended with nothing to put in place of the text that it would withdraw."""


class _Redirect(NamedTuple):
    incoming: Lane
    cut: Lane


def withdraw(writer: Writer, turn: Turn, offset: int) -> None:
    """Cut the reply back. What comes next begins its own text."""
    if offset < turn.reply.offset:
        writer.write(r.Withdrawn(offset))
    writer.output(turn, turn.reply.closers(PROSE))


class Attempt:
    def __init__(
        self, writer: Writer, clock: Clock, policy: Policy, turn: Turn, plan: recovery.Plan, partial: Partial
    ) -> None:
        self.id = f"{turn.id}-{turn.attempts}"
        self.turn = turn
        self.plan = plan
        self.limit = turn.limit
        """How many of its calls may run at once."""
        self._writer = writer
        self._clock = clock
        self._codec = turn.codec
        self._source = self._new_source(policy, partial)
        self._effects: Counter[Signature] = Counter()
        self._seam = self._new_seam()
        self._holding = self._seam is not None or plan.keep < turn.reply.offset
        self._held: list[Chunk] = []
        self._incoming: Lane | None = None
        """The lane in which a continuation's text arrives."""
        self._redirect: _Redirect | None = None
        self._halves: dict[Lane, str] = {}
        """For each lane, the first half of a surrogate pair whose second is in the next delta."""
        self._first_chunk_at: float | None = None
        self._streamed = 0
        self._progressed = False
        self._chose_to_stop = False
        """Whether the model of a continuation by anchor has said that its answer is whole."""

    @property
    def finish_reason(self) -> str | None:
        """Why a producer says that it ended."""
        return self._source.finish_reason if isinstance(self._source, FromProducer) else None

    @property
    def is_held_back(self) -> bool:
        """While it is, the reply may end in text of a cut attempt that has yet to be withdrawn."""
        return self._holding

    @property
    def usage(self) -> dict[str, int]:
        """The tokens that a producer's own chunks report."""
        return dict(self._source.usage) if isinstance(self._source, FromProducer) else {}

    def set_limit(self, limit: int | None) -> None:
        self.limit = limit

    def number_effect(self, call: r.Call) -> r.Call:
        """A side effect as the ledger knows it: under the id that clients see, and counted among its likes."""
        like = (call.name, call.arguments)
        occurrence = self._effects[like]
        self._effects[like] += 1
        id = self._source.shown_id(call.id) if isinstance(self._source, FromProducer) else call.id
        return replace(call, id=id, occurrence=occurrence)

    def take(self, items: Sequence[Any]) -> None:
        """Add what was produced. If the source raises, what came before the fault is added all the same."""
        chunks: list[Chunk] = []
        try:
            chunks.extend(self._source.take(items))
        finally:
            self._add(chunks)
        if self.plan.anchor:
            self._chose_to_stop |= any(isinstance(item, Finish) and item.reason == "stop" for item in items)

    def finish(self, asked: Sequence[tuple[ToolCall, r.Call]]) -> list[r.Call]:
        """Nothing more is coming, so what is held must be decided. Returns the calls that the step ends in."""
        calls: list[r.Call] = []
        if self._chose_to_stop and not (asked or self._holding):
            self._check_the_end()
        if isinstance(self._source, FromModel):
            chunks, calls = self._source.finish(asked)
            self._add(chunks)
        ready: list[Chunk] = []
        if self._holding and self._seam:
            self._join(ready, self._seam.end())
        elif self._holding:
            if self._would_withdraw_text():
                raise NoReplacement
            self._replace(ready)
        self._store(ready)
        self._writer.output(self.turn, self.turn.reply.closers())
        return calls if isinstance(self._source, FromModel) else left_to_a_person(self.turn)

    def _new_source(self, policy: Policy, partial: Partial) -> FromModel | FromProducer:
        if policy.source == "producer":
            return FromProducer(policy.codec, self._codec, self.id, partial.parts)
        taken_ids = self._writer.state.call_ids
        if self.plan.strategy != "reattach":
            return FromModel(self._codec, self.id, taken_ids, resumes=False)
        lane = next((lane for lane in self.turn.reply.open_lanes if lane[0] in PROSE), None)
        return FromModel(self._codec, self.id, taken_ids, resumes=True, lane=lane)

    def _new_seam(self) -> merge.Seam | None:
        plan = self.plan
        if not plan.prefix:
            return None
        return merge.Seam(plan.prefix, plan.anchor, plan.in_doubt, is_model=isinstance(self._source, FromModel))

    def _add(self, chunks: Sequence[Chunk]) -> None:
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
                text = self._mend(lane, text)
                chunk = self._codec.delta(lane, text)
            if self._holding and self._seam:
                self._hold_continuation(self._seam, ready, chunk, role, lane, text)
            elif self._holding:
                self._hold_replacement(ready, chunk, role, lane, text)
            elif self._redirect and lane == self._redirect.incoming:
                self._write_into_cut(ready, role, text)
            else:
                ready.append(chunk)
        self._store(ready)

    def _mend(self, lane: Lane, text: str) -> str:
        text = self._halves.pop(lane, "") + text
        ends_in_a_half = "\ud800" <= text[-1:] <= "\udbff"
        if ends_in_a_half:
            self._halves[lane] = text[-1]
            text = text[:-1]
        return mend(text)

    # A replacement

    def _hold_replacement(self, ready: list[Chunk], chunk: Chunk, role: Role, lane: Lane, text: str) -> None:
        self._held.append(chunk)
        if self._shows_something(chunk, role, lane, text) or len(self._held) > MAX_HELD_CHUNKS:
            self._replace(ready)

    def _shows_something(self, chunk: Chunk, role: Role, lane: Lane, text: str) -> bool:
        if lane[0] == "tool":
            return True
        if role is not Role.OTHER:
            return role in DELTAS and bool(text)
        scratch = Draft()
        self._codec.fold(scratch, [chunk])
        return bool(scratch.partial().parts)

    def _would_withdraw_text(self) -> bool:
        reply = self.turn.reply
        return reply.draft().partial().text != reply.draft(self.plan.keep).partial().text

    def _replace(self, ready: list[Chunk]) -> None:
        withdraw(self._writer, self.turn, self.plan.keep)
        self._let_go(ready)

    # A continuation

    def _hold_continuation(
        self, seam: merge.Seam, ready: list[Chunk], chunk: Chunk, role: Role, lane: Lane, text: str
    ) -> None:
        kind, _ = lane
        if kind == "text" and role in DELTAS:
            self._incoming = lane
            self._join(ready, seam.feed(text))
        elif kind == "tool":
            self._join(ready, seam.end())
            ready.append(chunk)
        elif role is Role.CLOSE and lane == self._incoming:
            self._join(ready, seam.end())
            self._write_into_cut(ready, role, text)
        elif kind not in PROSE and role not in (Role.STEP_START, Role.STEP_END):
            self._held.append(chunk)  # the step has begun already, and fresh reasoning has no place in mid-sentence

    def _join(self, ready: list[Chunk], verdict: merge.Verdict) -> None:
        if isinstance(verdict, merge.Misfit):
            special_reason = self.plan.misfit_without_echo if verdict.lacks_echo else None
            raise DoesNotFit(special_reason or self.plan.misfit)
        if isinstance(verdict, merge.Undecided):
            return
        text = verdict.text
        must_reopen = bool(self.plan.in_doubt) and self._cut_lane() is None  # only a withdrawal opens a part again
        if must_reopen and not verdict.replaces:
            text = self.plan.in_doubt + text
        if verdict.replaces or must_reopen:
            self._writer.write(r.Withdrawn(self.plan.keep))  # its part stays open, to be written into
        self._let_go(ready)
        cut = self._cut_lane()
        if self._incoming:
            self._redirect = _Redirect(self._incoming, cut or self._incoming)
            self._write_into_cut(ready, Role.DELTA, text)
        elif cut:
            ready += self._codec.close(cut)

    def _cut_lane(self) -> Lane | None:
        return next((lane for lane in reversed(self.turn.reply.open_lanes) if lane[0] == "text"), None)

    def _check_the_end(self) -> None:
        """A model that was told to begin inside its answer may forget to close the code block. It is asked again."""
        if stops_in_code(recovery.continuable_text(self.turn, recovery.firm_offset(self.turn))):
            raise DoesNotFit(self.plan.misfit)

    def _write_into_cut(self, ready: list[Chunk], role: Role, text: str) -> None:
        assert self._redirect
        if role in DELTAS:
            if self._seam and self._seam.strays(text):
                raise DoesNotFit(recovery.STEP_MISFIT)
            ready.append(self._codec.delta(self._redirect.cut, text))
        elif role is Role.CLOSE:
            ready += self._codec.close(self._redirect.cut)
            self._redirect = None

    # Both

    def _let_go(self, ready: list[Chunk]) -> None:
        ready += self._held
        self._held = []
        self._holding = False

    def _start_over(self) -> None:
        """The text since the last settled call repeats what came before that call."""
        if not self._holding:
            withdraw(self._writer, self.turn, recovery.firm_offset(self.turn))
            self._redirect = None
        elif self._seam:
            self._seam = self._new_seam()
            self._incoming = None

    def _store(self, chunks: list[Chunk]) -> None:
        if self._holding:
            return  # not even the cursor, which would reattach a new response to the old text
        turn = self.turn
        start = turn.reply.offset
        self._writer.output(turn, chunks, self._source.cursor if isinstance(self._source, FromModel) else None)
        if not self._progressed and turn.reply.offset > max(start, turn.high_water):
            self._streamed += turn.reply.offset - start
            self._credit_progress(chunks)

    def _credit_progress(self, chunks: list[Chunk]) -> None:
        """Progress renews the budget, so a first token, which even a deadly turn may get, is not enough."""
        now = self._clock.now
        if self._first_chunk_at is None:
            self._first_chunk_at = now
        streamed_long = now - self._first_chunk_at >= recovery.PROGRESS_SECONDS
        streamed_enough = streamed_long or self._streamed >= recovery.PROGRESS_CHARS
        for chunk in chunks:
            if self._codec.is_milestone(chunk) or (streamed_enough and self._codec.is_content(chunk)):
                self._progressed = True
                self._writer.write(r.Progressed())
                return
