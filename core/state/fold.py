"""A conversation as its log tells it.

The state is the fold of the log: it starts empty, and `State.fold` applies one row after another. The owner, other
nodes and recovery all get their state this way, so they cannot disagree. Everything else only reads it.

A load may begin at a checkpoint. The state then lacks the turns and messages from before it, which is the *past*,
until `restore` folds in the parts that someone has recalled.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from msgspec import Raw, Struct
from msgspec.structs import replace

from perdure.core.codecs import codec_named
from perdure.core.codecs.codec import Chunk, Codec
from perdure.core.log import Mark, Recall, Row, Status
from perdure.core.state import context, marks
from perdure.core.state import records as r
from perdure.core.state.call_ids import CallIds
from perdure.core.state.chunks import Reply
from perdure.core.state.debts import Debts
from perdure.core.state.ledger import Ledger
from perdure.core.state.transcript import Message, Transcript
from perdure.core.state.tree import Tree
from perdure.core.state.turn import Run, Turn
from perdure.core.text import Json, dumps, loads

REPLIES_IN_MEMORY = 3
RECEIPTS_IN_MEMORY = 1024


class PastIsMissing(Exception):
    """The store does not have rows that a checkpoint rests on."""


class SinceCheckpoint(Struct):
    """What has been added to the log since its last checkpoint, or since its start."""

    seq: int = 0
    first_message: int = 0
    turns: int = 0
    kept_bytes: int = 0


class State:
    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        """The vocabulary that the agent speaks now. A turn keeps the one that it was asked in."""
        self.head = 0
        """The `seq` of the last row."""
        self.receipts: dict[str, r.Receipt] = {}
        self._no_reply = Reply(codec)
        self._empty()

    def _empty(self, owner: str | None = None) -> None:
        self.details = r.Details(owner)
        self._is_described = False
        self.transcript = Transcript()
        self.debts = Debts()
        self.context = r.Context()
        self.turns: dict[str, Turn] = {}
        self.runs: dict[str, Run] = {}
        self.asked_by: dict[str, Turn] = {}
        """The turn that brought each user message."""
        self.replies: dict[str, Message] = {}
        """The reply of each turn that left one, on the branch or not."""
        self.queue: list[Turn] = []
        self.active: Turn | None = None
        self.latest: Turn | None = None
        """The turn that began last, unless the transcript was rewritten since."""
        self.call_ids = CallIds(self.transcript)
        self.barred: dict[str, int] = {}
        """Tools with an unknown outcome, and the `seq` at which that was found."""
        self.has_children = False
        self.has_foreign_rows = False
        self.since = SinceCheckpoint()
        self.base = 0
        """The `seq` of the checkpoint that the load began with, until all of the past has been recalled. Else 0."""
        self.looked_up: dict[str, bool] = {}
        """The marks that have been looked for in the past, and whether each was there."""
        self._late_for_past: list[r.CallSettled | r.ChildHeard] = []
        self._with_chunks: list[Turn] = []
        self._last_shelved = b""

    # Reading

    @property
    def status(self) -> Status:
        if self.active and self.active.phase == "paused":
            return "waiting"
        if self.has_unfinished_turn:
            return "running"
        is_used = self.transcript.count or self.turns or self._is_described or self.debts.holds_a_send
        return "idle" if is_used else "empty"

    @property
    def has_unfinished_turn(self) -> bool:
        return bool(self.active or self.queue)

    def admits(self, user: str | None) -> bool:
        """Whether a user may read and write here: it is theirs, or nobody has used it. None stands for the server."""
        owner = self.details.owner
        return user is None or user == owner or (owner is None and self.status == "empty")

    @property
    def streaming(self) -> Run | None:
        """The run that has begun and not ended."""
        return self.active.run if self.active and self.active.phase != "paused" else None

    @property
    def to_run(self) -> list[Turn]:
        """The queued turns that will run. A passed one stays in the queue only to keep its message's place."""
        return [turn for turn in self.queue if turn.phase == "queued"]

    @property
    def to_follow(self) -> Turn | None:
        """The turn that a client joins: the one under way, or else the next to run, or else the last."""
        return self.active or next(iter(self.to_run), self.latest)

    @property
    def newest(self) -> Turn | None:
        """The turn that was submitted last."""
        return next(reversed(self.turns.values()), None)

    @property
    def summary(self) -> r.Summary | None:
        """The summary that requests begin with."""
        transcript = self.transcript
        for summary in reversed(self.context.summaries):
            # One that ends at the branch's last message would hide the question that a regenerate asks again.
            if transcript.is_on_branch(summary.through) and summary.through < transcript.branch[-1]:
                return summary
        return None

    def asker_at(self, position: int) -> Turn | None:
        """The turn that brought a user's message of the transcript. `asked_by` has only that of its last edit."""
        message = self.transcript.in_memory[self.transcript.branch[position]]
        brought_it = (turn for turn in reversed(self.turns.values()) if turn.seq == message.seq)
        return next(brought_it, self.asked_by.get(message.place.id))

    def reply_of(self, turn: Turn) -> Json | None:
        """A turn's reply, if it has one and that is still in the history."""
        if turn is self.active:
            return turn.message()
        if turn.id not in self.replies or self.transcript.position(turn.id) is None:
            return None
        reply: Json = loads(self.replies[turn.id].body)
        return reply

    def messages(self, *, reply: bool = True, start: int = 0) -> list[bytes]:
        """The transcript from a position on, then the unfinished reply."""
        bodies = self.transcript.bodies(start)
        message = self.active.message() if reply and self.active else None
        if message:
            bodies.append(dumps(message))
        return bodies

    def history(self) -> list[Json]:
        return [loads(body) for body in self.messages()]

    def history_at(self, turn: Turn, offset: int) -> list[Json]:
        """The history as it was when a turn's reply had reached an offset."""
        before = self.transcript.bodies(stop=self.transcript.position(turn.id))
        history = [loads(body) for body in before]
        message = turn.message(offset)
        return [*history, message] if message else history

    def queued_messages(self) -> list[Json]:
        return [turn.submitted.message for turn in self.queue if turn.submitted.message]

    def new_marks(self) -> list[Mark]:
        """The marks for all that was added since the last checkpoint."""
        found: list[Mark] = []
        for number in range(self.since.first_message, self.transcript.count):
            found += marks.marks_of(self.transcript.in_memory[number])
        for run in takewhile(lambda run: run.seq > self.since.seq, reversed(self.runs.values())):
            found.append(Mark(marks.by_request(run.request), run.seq))
        return found

    def missed_before(self, record: r.Record | r.Foreign) -> list[r.Record]:
        """Stand-ins for the rows that this process will never read, as a clearing or a checkpoint came first."""
        missed: list[r.Record] = []
        if isinstance(record, r.Cleared):
            missed += [r.Passed(turn.id, record.at, "stopped") for turn in self.to_run]
            if self.active:
                missed.append(r.Ended(record.at, "stopped", self.active.reply.offset, Raw(b"null")))
        if isinstance(record, r.Cleared | r.Checkpointed):
            missed += [receipt for receipt in record.receipts if receipt.input not in self.receipts]
        return missed

    # Folding

    def fold(self, row: Row, record: r.Record | r.Foreign, lines: bytes = b"") -> None:
        """Apply a row, given as `parse_row` reads it."""
        if self.head == 0 and isinstance(record, r.Checkpointed):
            self._begin_at(row.seq, record)
        self.head = row.seq
        if row.kept:
            self.since.kept_bytes += len(row.body)
        self.apply(row.seq, record, lines)

    def fold_output(self, turn: Turn, chunks: Iterable[Chunk], cursor: Json | None) -> bool:
        """Apply an `Output` that is not encoded yet. Returns whether it adds anything, and so is the next row."""
        adds = turn.extend(chunks, cursor)
        if adds:
            self.head += 1
        return adds

    def apply(self, seq: int, record: r.Record | r.Foreign, lines: bytes = b"") -> None:
        """Apply a record. One that is about a turn that is not here follows a foreign one, and is passed over."""
        match record:
            case r.Output() | r.Attempted() | r.Requesting() | r.Metered() | r.Ended() if self.active:
                self._apply_to_turn(self.active, seq, record, lines)  # every turn has these, so they come first
            case r.Receipt():
                self._note_receipt(record)
            case r.Submitted():
                self._submit(seq, record)
            case r.Passed():
                if record.turn in self.turns:
                    self.turns[record.turn].pass_over(seq, record)
                    self._file_passed()
            case r.Began():
                if record.turn in self.turns:
                    self._begin(self.turns[record.turn])
            case r.CallSettled():
                self._settle(seq, record)
            case r.ChildHeard():
                self._hear_child(record)
            case r.Owed() | r.Tried() | r.Done():
                self.debts.apply(seq, record)
            case r.Rewritten():
                self._rewrite(seq, record)
            case r.Described():
                self.details = record.details
                self._is_described = True
            case r.Cleared():
                self._empty(record.owner)
            case r.Checkpointed():
                self.since = SinceCheckpoint(seq, record.messages, turns=len(self.queue))
                self.has_foreign_rows |= record.version > r.CHECKPOINT_VERSION
            case r.Foreign():
                self.has_foreign_rows = True
                if self.active:
                    self.active.mark_foreign()
            case _:
                if self.active:
                    self._apply_to_turn(self.active, seq, record, lines)

    def _note_receipt(self, receipt: r.Receipt) -> None:
        self.receipts[receipt.input] = receipt
        if len(self.receipts) > RECEIPTS_IN_MEMORY:
            oldest = next(iter(self.receipts))
            del self.receipts[oldest]

    def _submit(self, seq: int, record: r.Submitted) -> None:
        codec = codec_named(record.vocabulary or self.codec.name, self.codec)
        reply = self._no_reply if codec is None or codec is self.codec else Reply(codec)
        readable = codec is not None
        turn = Turn(record, seq, Ledger(record.turn), reply, whole=readable, foreign=not readable)
        self.turns[turn.id] = turn
        self.runs[record.request] = turn.open_run(record.request, seq)
        self.queue.append(turn)
        self.since.turns += 1
        if turn.message_id:
            self.asked_by[turn.message_id] = turn

    def _begin(self, turn: Turn) -> None:
        self.queue.remove(turn)
        self.active = turn
        self.latest = turn
        self._with_chunks.append(turn)
        if len(self._with_chunks) > REPLIES_IN_MEMORY:
            self._shrink(self._with_chunks.pop(0))
        if turn.submitted.message:
            self._file_question(turn)
            # A message that was already queued is no answer to an outcome that its writer had not seen.
            self.barred = {name: seq for name, seq in self.barred.items() if seq > turn.seq}
        turn.begin(self.transcript.last)

    def _shrink(self, old: Turn) -> None:
        """Clients tend to send the same fields with every turn, so turns in a row share one copy."""
        old.forget_chunks(self._no_reply)
        if old.submitted.fields or old.submitted.client_tools:
            fields = dumps(old.submitted.fields)
            if fields != self._last_shelved:
                self._last_shelved = fields
            old.shelve(self._last_shelved)

    def _apply_to_turn(self, turn: Turn, seq: int, record: r.TurnRecord, lines: bytes) -> None:
        if isinstance(record, r.Metered):
            self._note_tokens(turn, record)
        elif isinstance(record, r.Planned | r.Ended):
            self._judge_trial(turn, record)
        elif isinstance(record, r.Switched):
            self.context = context.after_switch(self.context, turn.trial, record.model)
        turn.apply(seq, record, lines)
        if isinstance(record, r.Planned):
            self.call_ids.known.update(call.id for call in record.calls)
        elif isinstance(record, r.Deferred):
            self.has_children |= bool(record.child)
        elif isinstance(record, r.Resumed):
            self.runs[record.request] = turn.run
        elif isinstance(record, r.Ended):
            self._end(turn, seq, record)

    def _note_tokens(self, turn: Turn, metered: r.Metered) -> None:
        request = turn.open_requests.get(metered.number)
        tokens = metered.usage.get("input_tokens")
        if request and tokens and request.purpose == "step" and not metered.estimated:
            self.context = replace(self.context, measured_size=request.size, measured_tokens=tokens)

    def _judge_trial(self, turn: Turn, record: r.Planned | r.Ended) -> None:
        trial = turn.close_trial()
        was_refused = turn.interruption is not None and turn.interruption.cause == "refusal"
        if isinstance(record, r.Planned) or record.outcome == "completed":
            self.context = context.after_success(self.context, trial, self.transcript.count - 1)
        elif not (was_refused and record.outcome == "failed"):
            self.context = context.after_no_verdict(self.context, trial)

    def _hear_child(self, record: r.ChildHeard) -> None:
        if record.key.turn in self.turns:
            self.turns[record.key.turn].hear(record)
        elif self.base:
            self._late_for_past.append(record)

    def _settle(self, seq: int, record: r.CallSettled) -> None:
        turn = self.turns.get(record.key.turn)
        if turn is None:
            self._late_for_past.append(record)
            return
        entry = turn.settle(record)
        if entry and record.result.kind == "unknown":
            self.barred[entry.call.name] = seq

    def _end(self, turn: Turn, seq: int, record: r.Ended) -> None:
        self.active = None
        self.call_ids.known.update(record.unplanned)
        body = bytes(record.message)
        if body != b"null":
            self.replies[turn.id] = self.transcript.add(turn.id, body, seq, record.at)
        self._file_passed()

    def _rewrite(self, seq: int, record: r.Rewritten) -> None:
        self.transcript.cut(record.keep, record.rejoined)
        self.latest = None
        for slot, message in enumerate(record.tail):
            self.transcript.add(message["id"], dumps(message), seq, record.time_of(slot), slot)
            self._note_call_ids(message)

    def _file_passed(self) -> None:
        while self.active is None and self.queue and self.queue[0].phase == "passed":
            self._file_question(self.queue.pop(0))

    def _file_question(self, turn: Turn) -> None:
        message = turn.submitted.message
        if message:
            self.transcript.add(message["id"], dumps(message), turn.seq, turn.submitted.at)

    def _note_call_ids(self, message: Json) -> None:
        self.call_ids.known.update(part["toolCallId"] for part in message["parts"] if "toolCallId" in part)

    # The past

    def _begin_at(self, seq: int, checkpoint: r.Checkpointed) -> None:
        self.base = seq
        self.transcript = Transcript(Tree(checkpoint.messages, checkpoint.offshoots), checkpoint.branch)
        self.call_ids = CallIds(self.transcript)
        self.details = checkpoint.details
        self.barred = dict(checkpoint.barred)
        self.has_children = checkpoint.has_children
        self.context = checkpoint.context or r.Context()
        for submitted_at, submitted in checkpoint.queue:
            self._submit(submitted_at, submitted)
        for debt in checkpoint.debts:
            self.debts.apply(seq, debt)

    def restore(self, recall: Recall, rows: Sequence[Row], found: Sequence[Mark]) -> None:
        """Fold in what was recalled. Raises `PastIsMissing` if it is not all there."""
        if recall.base != self.base:
            return  # the past has been cleared since, or recalled whole
        if recall.spans is None:
            self._restore_all(rows)
            return
        self._restore_messages(marks.messages_at(found, rows))
        names = {mark.name for mark in found}
        for span in recall.spans:
            is_there = span.first in names and span.last in names
            if marks.names_a_number(span.first) and not is_there:
                raise PastIsMissing(f"the store has no mark {span.first!r}")
            self.looked_up[span.first] = is_there

    def _restore_messages(self, messages: Iterable[Message]) -> None:
        messages = list(messages)
        self.transcript.restore(messages)
        for message in messages:
            if b'"toolCallId"' in message.body:
                self._note_call_ids(loads(message.body))

    def _restore_all(self, rows: Sequence[Row]) -> None:
        past = State(self.codec)
        for row in takewhile(lambda row: row.seq <= self.base, rows):
            past.fold(row, *r.parse_row(row.body))
        if past.head != self.base or past.base:
            raise PastIsMissing(f"the store does not have the rows up to {self.base}")
        self.transcript.restore(past.transcript.in_memory.values(), past.transcript.archived)
        self.turns = past.turns | self.turns
        self.runs = past.runs | self.runs
        self.asked_by = past.asked_by | self.asked_by
        self.replies = past.replies | self.replies
        self.call_ids.known |= past.call_ids.known
        self.base = 0
        for record in self._late_for_past:
            if isinstance(record, r.ChildHeard):
                self._hear_child(record)
            elif record.key.turn in self.turns:
                self.turns[record.key.turn].settle(record)
        self._late_for_past = []
