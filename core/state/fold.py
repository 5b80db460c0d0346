"""A conversation as its log tells it. The owner, other nodes and recovery all get here through `State.apply`."""

from typing import Literal, assert_never

from attrs import Factory, define
from msgspec import Raw

from perdure.core.codecs.codec import Codec, Ending
from perdure.core.log import Status
from perdure.core.model import Strategy
from perdure.core.state import records as r
from perdure.core.state.chunks import Reply
from perdure.core.state.ledger import Ledger
from perdure.core.state.transcript import Transcript
from perdure.core.text import Json, dumps, loads

REPLIES_IN_MEMORY = 3
RECEIPTS_IN_MEMORY = 1024


@define
class Spent:
    """What a turn has used of its budget."""

    interruptions: int = 0
    crashes: int = 0
    errors: int = 0


@define(eq=False)
class Turn:
    submitted: r.Submitted
    seq: int
    ledger: Ledger
    reply: Reply
    phase: Literal["queued", "passed", "ready", "generating", "tools", "paused", "ended"] = "queued"
    runs: list["Run"] = Factory(list)
    whole: bool = True
    """Whether `reply` holds every chunk. Those of an ended turn expire."""
    continuation: Strategy | None = None
    attempts: int = 0
    last_recovery: r.Attempted | None = None
    step_offset: int = 0
    """Where the current step begins. Nothing before it is ever withdrawn."""
    cursor: Json | None = None
    limit: int | None = None
    interruption: r.Interrupted | None = None
    """Set from an interruption until work starts again, so that a second crash in between is not charged."""
    recovering: bool = False
    """Set from an interruption until there is something new to show."""
    resume_wanted: bool = False
    spent: Spent = Factory(Spent)
    progress: int = 0
    high_water: int = 0
    """The furthest offset that a withdrawn attempt had reached."""
    usage: dict[str, int] = Factory(dict)

    @property
    def id(self) -> str:
        return self.submitted.turn

    @property
    def run(self) -> "Run":
        return self.runs[-1]

    @property
    def message_id(self) -> str | None:
        """The id of the user's message, if the turn brought one."""
        return self.submitted.message["id"] if self.submitted.message else None


@define(eq=False)
class Run:
    """The share of a turn that one request streams: all of it, or up to or from a wait for a person."""

    request: str
    turn: Turn
    seq: int
    start: int = 0
    """Where the run before it stopped, so that it carries the answers given in between."""
    stop: int = 0
    ending: Ending | None = None
    ended_at: float = 0.0
    paused: bool = False
    """Whether it ended in a wait for a person. Its `ending` becomes the turn's if no run follows."""

    @property
    def resumed(self) -> bool:
        return self is not self.turn.runs[0]


class State:
    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self._no_reply = Reply(codec)
        self.receipts: dict[str, r.Receipt] = {}
        self._empty()

    def _empty(self) -> None:
        self.transcript = Transcript()
        self.archive: list[bytes] = []
        """Messages that a regenerate, an edit or `setMessages` removed."""
        self.turns: dict[str, Turn] = {}
        self.runs: dict[str, Run] = {}
        self.asked_by: dict[str, Turn] = {}
        """The turn that brought each user message."""
        self.queue: list[Turn] = []
        self.active: Turn | None = None
        self.latest: Turn | None = None
        """The turn that began last, unless the transcript was rewritten since."""
        self.call_ids: set[str] = set()
        self.barred: dict[str, int] = {}
        """Tools with an unknown outcome, and the `seq` at which that was found."""
        self._recent: list[Turn] = []

    @property
    def status(self) -> Status:
        if self.active and self.active.phase == "paused":
            return "waiting"
        if self.active or self.queue:
            return "running"
        return "idle" if self.transcript or self.turns else "empty"

    @property
    def streaming(self) -> Run | None:
        """The run that has begun and not ended."""
        return self.active.run if self.active and self.active.phase != "paused" else None

    @property
    def newest(self) -> Turn | None:
        """The turn that was submitted last."""
        return next(reversed(self.turns.values()), None)

    def reply_of(self, turn: Turn) -> Json | None:
        """A turn's reply, if it has one and that is still in the history."""
        if turn is self.active:
            return reply_message(turn)
        return None if (at := self.transcript.position(turn.id)) is None else self.transcript.message(at)

    def messages(self, reply_to: int | None = None, *, reply: bool = True) -> list[bytes]:
        """The transcript, then the unfinished reply, whole or up to an offset."""
        if reply and (turn := self.active) and (message := reply_message(turn, reply_to)):
            return [*self.transcript.bodies, dumps(message)]
        return self.transcript.bodies.copy()

    def history(self, reply_to: int | None = None) -> list[Json]:
        return [loads(body) for body in self.messages(reply_to)]

    def queued_messages(self) -> list[Json]:
        return [turn.submitted.message for turn in self.queue if turn.submitted.message]

    def missed_before(self, cleared: r.Cleared) -> list[r.Record]:
        """Stand-ins for the rows that a clearing deleted before this process had read them."""
        missed: list[r.Record] = [r.Passed(t.id, cleared.at, "stopped") for t in self.queue if t.phase == "queued"]
        if self.active:
            missed.append(r.Ended(cleared.at, "stopped", self.active.reply.offset, Raw(b"null")))
        return missed + [receipt for receipt in cleared.receipts if receipt.input not in self.receipts]

    def apply(self, seq: int, record: r.Record, lines: bytes = b"") -> None:
        match record:
            case r.Receipt():
                self.receipts[record.input] = record
                if len(self.receipts) > RECEIPTS_IN_MEMORY:
                    del self.receipts[next(iter(self.receipts))]
            case r.Submitted():
                turn = self.turns[record.turn] = Turn(record, seq, Ledger(record.turn), self._no_reply)
                self._open_run(turn, record.request, seq)
                self.queue.append(turn)
                if turn.message_id:
                    self.asked_by[turn.message_id] = turn
            case r.Passed():
                turn = self.turns[record.turn]
                turn.phase = "passed"
                _end_run(turn, Ending(record.outcome), record.at)
                self._file_passed()
            case r.Began():
                self._begin(self.turns[record.turn])
            case r.CallSettled():
                self._settle(seq, record)
            case r.Rewritten():
                self.archive += self.transcript.cut(record.keep)
                self.latest = None
                for message in record.tail:
                    self.transcript.add(message)
                    self.call_ids.update(part["toolCallId"] for part in message["parts"] if "toolCallId" in part)
            case r.Cleared():
                self._empty()
            case _:
                assert self.active, f"row {seq} belongs to no turn"
                self._apply_to_turn(self.active, seq, record, lines)

    def _apply_to_turn(self, turn: Turn, seq: int, record: r.TurnRecord, lines: bytes) -> None:
        match record:
            case r.Output():
                turn.recovering = False
                turn.cursor = record.cursor
                turn.whole &= record.offset <= turn.reply.offset
                if turn.whole:
                    turn.reply.catch_up(record.offset, self.codec.read(lines))
            case r.Attempted():
                turn.phase, turn.interruption = "generating", None
                turn.attempts += 1
                if record.action == "step":
                    turn.step_offset = turn.reply.offset
                else:
                    turn.last_recovery = record
                if record.strategy != "reattach":
                    turn.cursor = None
            case r.Chose():
                turn.continuation = record.continuation
            case r.Withdrawn():
                turn.high_water = max(turn.high_water, turn.reply.offset)
                turn.whole &= record.offset <= turn.reply.offset
                if turn.whole:
                    turn.reply.withdraw(record.offset)
            case r.Progressed():
                _credit(turn)
            case r.Interrupted():
                turn.interruption, turn.recovering = record, True
                turn.spent.interruptions += record.cause in ("crash", "error", "stall")
                turn.spent.crashes += record.cause == "crash"
                turn.spent.errors += record.cause in ("error", "stall")
            case r.Planned():
                turn.phase, turn.limit, turn.cursor = "tools", record.limit, None
                turn.ledger.plan(record.calls)
                self.call_ids.update(call.id for call in record.calls)
                _count_usage(turn, record.usage)
                _credit(turn)
            case r.EffectRequested():
                turn.ledger.request(record.call)
            case r.CallStarted():
                turn.interruption = None
                entry = turn.ledger.entries[record.key]
                if entry.started_at is None:
                    entry.started_at = record.at
            case r.Decided():
                turn.ledger.decide(record.key, record.approved, record.caller)
            case r.Paused():
                turn.phase, turn.interruption, turn.recovering = "paused", None, False
                _end_run(turn, Ending("waiting"), record.at)
                turn.run.paused = True
                turn.whole &= turn.reply.offset == record.length
            case r.ResumeWanted():
                turn.resume_wanted = True
            case r.Resumed():
                turn.phase, turn.resume_wanted = "tools", False
                self._open_run(turn, record.request, seq)
            case r.Ended():
                self._end(turn, record)
            case _:
                assert_never(record)

    def _open_run(self, turn: Turn, request: str, seq: int) -> None:
        run = self.runs[request] = Run(request, turn, seq, turn.run.stop if turn.runs else 0)
        turn.runs.append(run)

    def _begin(self, turn: Turn) -> None:
        self.queue.remove(turn)
        self.active = self.latest = turn
        turn.phase, turn.reply = "ready", Reply(self.codec)
        self._recent.append(turn)
        if len(self._recent) > REPLIES_IN_MEMORY:
            old = self._recent.pop(0)
            old.reply, old.whole = self._no_reply, False
        if turn.submitted.message:
            self.transcript.add(turn.submitted.message)
            # A message that was already queued is no answer to an outcome that its writer had not seen.
            self.barred = {name: seq for name, seq in self.barred.items() if seq > turn.seq}

    def _settle(self, seq: int, record: r.CallSettled) -> None:
        turn = self.turns[record.key.turn]
        turn.ledger.settle(record.key, record.at, record.result)
        if record.result.kind == "unknown":
            self.barred[turn.ledger.entries[record.key].call.name] = seq
        elif record.result.kind == "ok":
            _credit(turn)

    def _end(self, turn: Turn, record: r.Ended) -> None:
        if turn.phase != "paused":
            _end_run(turn, Ending(record.outcome, record.reason), record.at)
        turn.run.ending = Ending(record.outcome, record.reason)
        turn.phase, turn.recovering, self.active = "ended", False, None
        turn.whole &= turn.reply.offset == record.length
        self.call_ids.update(record.unplanned)
        _count_usage(turn, record.usage)
        if (body := bytes(record.message)) != b"null":
            self.transcript.add_encoded(turn.id, body)
        self._file_passed()

    def _file_passed(self) -> None:
        while self.active is None and self.queue and self.queue[0].phase == "passed":
            if message := self.queue.pop(0).submitted.message:
                self.transcript.add(message)


def reply_message(turn: Turn, stop: int | None = None) -> Json | None:
    """The reply as a message, or None while it shows nothing."""
    message = turn.reply.draft(stop).message(turn.id)
    return message if any(part["type"] != "step-start" for part in message["parts"]) else None


def _end_run(turn: Turn, ending: Ending, at: float) -> None:
    turn.run.ending, turn.run.ended_at, turn.run.stop = ending, at, turn.reply.offset


def _credit(turn: Turn) -> None:
    turn.progress += 1
    turn.spent.crashes = turn.spent.errors = 0


def _count_usage(turn: Turn, usage: dict[str, int]) -> None:
    for name, count in usage.items():
        turn.usage[name] = turn.usage.get(name, 0) + count
