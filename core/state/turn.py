"""One turn, as its records tell it: a user's message, and all that was done to answer it.

A turn is always in one of seven phases, and only a record moves it:

    phase       what it means                              record     next phase
    ----------  -----------------------------------------  ---------  ----------
    queued      It waits for the turns before it.          Began      ready
                                                           Passed     passed
    ready       It is next to call the model.              Attempted  generating
    generating  The model or producer is writing a step,   Attempted  generating
                or was until it was interrupted.           Planned    tools
    tools       The step's calls are being run.            Attempted  generating
                                                           Paused     paused
    paused      A call waits for an answer.                Resumed    tools
    passed      It was skipped or stopped in the queue.
    ended       It is completed, stopped or failed.

`Ended` leads to `ended` from ready, generating, tools and paused. An interruption is no phase: the turn stays where it
was, and `interruption` is set until work starts again.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, TypeAlias, assert_never

from attrs import Factory, define
from msgspec.structs import replace

from perdure.core.codecs import codec_of
from perdure.core.codecs.codec import Chunk, Codec, Ending
from perdure.core.model import ProviderDetail, Strategy
from perdure.core.state import records as r
from perdure.core.state.chunks import Reply
from perdure.core.state.context import Trial
from perdure.core.state.ledger import Entry, Ledger
from perdure.core.text import Json, loads

Phase: TypeAlias = Literal["queued", "ready", "generating", "tools", "paused", "passed", "ended"]


@define
class Spent:
    """What a turn has used of its budget."""

    interruptions: int = 0
    crashes: int = 0
    errors: int = 0


@define(eq=False)
class Run:
    """The share of a turn that one request streams: all of it, or up to or from a wait for a person."""

    request: str
    turn: "Turn"
    seq: int
    start: int = 0
    """Where the run before it stopped, so that it carries the answers given in between."""
    stop: int = 0
    ending: Ending | None = None
    ended_at: float = 0.0
    ended_by: int = 0
    """The `seq` of the record that ended it. After a `Paused`, the turn's `Ended` changes only the `ending`."""
    loan: r.Lent | None = None

    @property
    def resumed(self) -> bool:
        return self is not self.turn.runs[0]

    @property
    def extent(self) -> int:
        """The offset that it has reached. The last run also carries what happened after it paused."""
        return self.turn.reply.offset if self is self.turn.run else self.stop


@define(eq=False)
class Turn:
    submitted: r.Submitted
    seq: int
    ledger: Ledger
    reply: Reply
    phase: Phase = "queued"
    runs: list[Run] = Factory(list)
    whole: bool = True
    """Whether `reply` holds every chunk. Those of an ended turn expire."""
    foreign: bool = False
    """Whether it has a record or a vocabulary that this node cannot read, so that only another node can go on."""
    continuation: Strategy | None = None
    question: int | None = None
    """The number of the message that it answers."""
    attempts: int = 0
    step_offset: int = 0
    """Where the current step begins. Nothing before it is ever withdrawn."""
    saved: list[object] = Factory(list)
    """What its producer has saved, until the turn ends."""
    cursor: Json | None = None
    limit: int | None = None
    """How many of the current step's calls may run at once."""
    interruption: r.Interrupted | None = None
    """Set from an interruption until work starts again, so that a second crash in between is not charged."""
    recovering: bool = False
    """Set from an interruption until there is something new to show."""
    resume_wanted: bool = False
    spent: Spent = Factory(Spent)
    high_water: int = 0
    """The furthest offset that a withdrawn attempt had reached."""
    usage: dict[str, int] = Factory(dict)
    requests: list[r.Metered] = Factory(list)
    open_requests: dict[int, r.Requesting] = Factory(dict)
    requests_begun: int = 0
    trial: Trial = Factory(Trial)
    """What the current step does without, so that the provider will take its request."""
    detail: ProviderDetail | None = None
    """What a provider said of the turn's last error."""
    _trace: str = ""
    shelved_fields: bytes = b""
    """Once the turn is old, its `fields` as JSON, which takes a fraction of the memory."""

    @property
    def trace(self) -> str:
        """The `traceparent` that makes its spans one trace, in whichever process they are."""
        return self.submitted.trace or self._trace

    @property
    def id(self) -> str:
        return self.submitted.turn

    @property
    def codec(self) -> Codec:
        return self.reply.codec

    @property
    def run(self) -> Run:
        return self.runs[-1]

    @property
    def message_id(self) -> str | None:
        """The id of the user's message, if the turn brought one."""
        return self.submitted.message["id"] if self.submitted.message else None

    @property
    def tokens(self) -> int:
        """Input and output, of all its requests, estimates included."""
        usages = [request.usage for request in self.requests]
        return sum(usage.get("input_tokens", 0) + usage.get("output_tokens", 0) for usage in usages)

    @property
    def own_usage(self) -> Counter[str]:
        """`usage` without that of its children."""
        usage = Counter(self.usage)
        for request in self.requests:
            if request.purpose == "child" and request.is_exact:
                usage.subtract(request.usage)
        return usage

    def message(self, stop: int | None = None) -> Json | None:
        """The reply as a message, whole or up to an offset. None while it shows nothing."""
        message = self.reply.draft(stop).message(self.id)
        shows_something = any(part["type"] != "step-start" for part in message["parts"])
        return message if shows_something else None

    def account(self) -> r.Account:
        """For a turn whose last run has ended."""
        ending = self.run.ending
        assert ending
        return r.Account(
            turn=self.id,
            outcome=ending.outcome,
            reason=ending.reason,
            usage=dict(self.usage),
            caller=self.submitted.caller,
            fields=loads(self.shelved_fields) if self.shelved_fields else self.submitted.fields,
            requests=list(self.requests),
            detail=self.detail,
        )

    # For the fold

    def open_run(self, request: str, seq: int) -> Run:
        start = self.run.stop if self.runs else 0
        self.runs.append(Run(request, self, seq, start))
        return self.run

    def pass_over(self, seq: int, record: r.Passed) -> None:
        self.phase = "passed"
        self._end_run(seq, record.at, Ending(record.outcome))

    def begin(self, question: int | None) -> None:
        self.question = question
        self.phase = "ready"
        self.reply = Reply(self.codec)

    def mark_foreign(self) -> None:
        self.foreign = True

    def forget_chunks(self, empty: Reply) -> None:
        self.reply = empty
        self.whole = False

    def shelve(self, fields: bytes) -> None:
        self.shelved_fields = fields
        self.submitted = replace(self.submitted, fields={}, client_tools=[])

    def extend(self, chunks: Iterable[Chunk], cursor: Json | None) -> bool:
        """Returns whether that added anything."""
        start = self.reply.offset
        self.reply.extend(chunks)
        if self.reply.offset == start and cursor is None:
            return False
        self.recovering = False
        self.cursor = cursor or self.cursor
        return True

    def hear(self, record: r.ChildHeard) -> None:
        self.ledger.hear(record.key, record.number, waits=record.waits)
        self._credit_progress()
        for request in record.requests:
            self.requests.append(replace(request, purpose="child"))
            if request.is_exact:
                self._count_usage(request.usage)

    def close_trial(self) -> Trial:
        trial = self.trial
        self.trial = trial.for_next_step()
        return trial

    def settle(self, record: r.CallSettled) -> Entry | None:
        if record.result.kind == "ok":
            self._credit_progress()
        return self.ledger.settle(record.key, record.at, record.result)

    def apply(self, seq: int, record: r.TurnRecord, lines: bytes) -> None:
        match record:
            case r.Output():
                self._read_output(record, lines)
            case r.Attempted():
                self._attempt(record)
            case r.Requesting():
                self.open_requests[record.number] = record
                self.requests_begun = record.number + 1
            case r.Metered():
                self._meter(record)
            case r.Ended():
                self._end(seq, record)
            case r.Chose():
                self.continuation = record.continuation
            case r.Traced():
                self._trace = record.trace
            case r.Squeezed() | r.Trimmed() | r.Summarised():
                self.trial.apply(record)
            case r.Switched():
                self.trial = Trial(switches=self.trial.switches + 1)
            case r.Withdrawn():
                self._withdraw(record.offset)
            case r.Saved():
                self._save(record)
            case r.Progressed():
                self._credit_progress()
            case r.Interrupted():
                self._interrupt(record)
            case r.Planned():
                self._plan(record)
            case r.EffectRequested():
                self.ledger.request(record.call)
            case r.CallStarted():
                self.interruption = None
                self.ledger.start(record.key, record.at)
            case r.Deferred():
                self.ledger.defer(record)
            case r.Relayed():
                self.ledger.relay(record.call)
            case r.Decided():
                self.ledger.decide(record.key, record.approved, record.caller)
            case r.Lent():
                self.run.loan = record
            case r.Paused():
                self._pause(seq, record)
            case r.ResumeWanted():
                self.resume_wanted = True
            case r.Resumed():
                self.phase = "tools"
                self.resume_wanted = False
                self.open_run(record.request, seq)
            case _:
                assert_never(record)

    def _read_output(self, record: r.Output, lines: bytes) -> None:
        self.recovering = False
        self.cursor = record.cursor
        if record.offset > self.reply.offset:
            self.whole = False
        if not self.whole:
            return
        is_first = self.reply.offset == 0 and self.reply.revision == 0
        if is_first and not self.submitted.vocabulary:
            self.reply = Reply(codec_of(lines, self.codec))
        self.reply.read(record.offset, lines)

    def _attempt(self, record: r.Attempted) -> None:
        self.phase = "generating"
        self.interruption = None
        self.attempts += 1
        if record.action == "step":
            self._begin_step(self.reply.offset)
        if record.strategy != "reattach":
            self.cursor = None

    def _save(self, record: r.Saved) -> None:
        self.saved.append(record.state)
        if record.offset is not None:
            self._begin_step(record.offset)

    def _begin_step(self, offset: int) -> None:
        self.step_offset = offset
        self.reply.saved_to = offset

    def _meter(self, record: r.Metered) -> None:
        self.open_requests.pop(record.number, None)
        self.trial.apply(record)
        if record.outcome != "unsent":
            self.requests.append(record)
        if record.is_exact:
            self._count_usage(record.usage)

    def _withdraw(self, offset: int) -> None:
        self.high_water = max(self.high_water, self.reply.offset)
        if offset > self.reply.offset:
            self.whole = False
        if self.whole:
            self.reply = self.reply.cut_back(offset)

    def _interrupt(self, record: r.Interrupted) -> None:
        self.interruption = record
        self.recovering = True
        self.detail = record.detail or self.detail
        if record.cause == "crash":
            self.spent.interruptions += 1
            self.spent.crashes += 1
        elif record.cause in ("error", "stall"):
            self.spent.interruptions += 1
            self.spent.errors += 1

    def _plan(self, record: r.Planned) -> None:
        self.phase = "tools"
        self.limit = record.limit
        self.cursor = None
        self.ledger.plan(record.calls)
        self._count_usage(record.usage)
        self._credit_progress()

    def _pause(self, seq: int, record: r.Paused) -> None:
        self.phase = "paused"
        self.interruption = None
        self.recovering = False
        self._end_run(seq, record.at, Ending("waiting"))
        if record.length != self.reply.offset:
            self.whole = False

    def _end(self, seq: int, record: r.Ended) -> None:
        ending = Ending(record.outcome, record.reason)
        if self.phase == "paused":
            self.run.ending = ending
        else:
            self._end_run(seq, record.at, ending)
        self.phase = "ended"
        self.saved = []
        self.detail = record.detail or self.detail
        self.recovering = False
        self._count_usage(record.usage)
        if record.length != self.reply.offset:
            self.whole = False

    def _end_run(self, seq: int, at: float, ending: Ending) -> None:
        run = self.run
        run.ending = ending
        run.ended_at = at
        run.ended_by = seq
        run.stop = self.reply.offset

    def _credit_progress(self) -> None:
        self.spent.crashes = 0
        self.spent.errors = 0
        self.trial.renew()

    def _count_usage(self, usage: dict[str, int]) -> None:
        for name, count in usage.items():
            self.usage[name] = self.usage.get(name, 0) + count
