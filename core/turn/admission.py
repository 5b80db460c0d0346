"""What each input does to a conversation. The server's history is the truth: a client's copy is only a request.

Clients have one way to say "answer this message", so a send is told apart by what the transcript has under its id:

    no such message                   a new message: it is queued, by the overlap policy
    the message, with other content   an edit: a new branch starts there
    the message, unchanged            a regenerate if the client says so, or if it was never answered;
                                      otherwise a repeat, which attaches to the turn that answers it

A send goes on from the branch that its client shows. If it follows, edits or regenerates a message of a branch that was
left, that branch becomes the transcript again. A client that has only fallen behind on this branch changes nothing.

Who may send is decided here too. Only the process that has the conversation admits inputs, one at a time, so of two
users' first sends exactly one makes it theirs.
"""

from typing import assert_never

from msgspec import UNSET
from msgspec.structs import replace

from perdure.core import inputs as i
from perdure.core.clock import Clock
from perdure.core.policy import Policy
from perdure.core.state import records as r
from perdure.core.state.debts import LATER
from perdure.core.state.fold import State
from perdure.core.state.transcript import Message
from perdure.core.state.turn import Turn
from perdure.core.text import Json, loads
from perdure.core.turn import children, repeats
from perdure.core.turn.lifecycle import Lifecycle
from perdure.core.turn.rewriting import Rewriting, invalid
from perdure.core.writer import Writer

MAX_DEBTS = 1000
"""No further send is taken for later while a conversation owes this much."""

TOO_NEW = "This was sent through a newer version of the server than the one that has the conversation. Try again."
NOT_YOURS = "You are not allowed to use this conversation."


class Admission:
    def __init__(self, writer: Writer, clock: Clock, policy: Policy, lifecycle: Lifecycle) -> None:
        self._writer = writer
        self._state = writer.state
        self._clock = clock
        self._policy = policy
        self._lifecycle = lifecycle

    @property
    def _rewriting(self) -> Rewriting:
        """It is not kept, as it refers back to this object, and a cycle would keep the state from being freed."""
        return Rewriting(self._writer, self._clock, self._stop_all)

    def admit(self, input: i.Input | i.Unreadable) -> None:
        """Act on an input once, and write its receipt."""
        receipt = self._state.receipts.get(input.id)
        if receipt is None:
            receipt = self._act_if_allowed(input) or r.Receipt(input.id)
            if isinstance(input, i.Submit | i.Respond) and receipt.request not in (None, input.request):
                receipt = replace(receipt, alias=input.request)
        self._writer.write(receipt)

    def _act_if_allowed(self, input: i.Input | i.Unreadable) -> r.Receipt | None:
        state = self._state
        if isinstance(input, i.Unreadable):
            return r.Receipt(input.id, refusal="busy", reason=TOO_NEW)
        if not state.admits(input.user):
            return r.Receipt(input.id, refusal="forbidden", reason=NOT_YOURS)
        receipt = self._act(input)
        has_created_it = input.user is not None and state.details.owner is None and state.status != "empty"
        if has_created_it:
            self._describe(replace(state.details, owner=input.user))
        return receipt

    def _act(self, input: i.Input) -> r.Receipt | None:
        match input:
            case i.Submit():
                return self._submit(input)
            case i.Respond():
                return self._respond(input)
            case i.Stop():
                self._stop(input.request)
            case i.Clear():
                self._clear(disown=input.disown)
            case i.Update():
                self._update(input)
            case i.Switch():
                return self._rewriting.switch(input)
            case i.Fork():
                return self._fork(input)
            case i.SetMessages():
                self._rewriting.set_messages(input)
            case i.Import():
                return self._rewriting.add(input)
            case i.LateResult():
                self._lifecycle.calls.late(input.key, input.report)
            case i.Resolve():
                if not self._lifecycle.waits.resolve(input):
                    return invalid(input, "No call with that id waits for a result. Only the first one counts.")
            case i.Expire():
                self._lifecycle.waits.expire(input)
            case i.Borrow():
                self._lifecycle.waits.lend(input)
            case i.ChildNews():
                self._lifecycle.waits.hear(input)
            case i.Dismiss():
                self._dismiss(input)
            case _:
                assert_never(input)
        return None

    # Sending

    def _submit(self, submit: i.Submit) -> r.Receipt:
        transcript = self._state.transcript
        message = submit.message
        if submit.request in self._state.runs:
            return r.Receipt(submit.id, submit.request)
        if submit.at is not None and submit.at > self._clock.now:
            return self._send_later(submit)
        left = transcript.off_branch(message["id"] if message else submit.regenerate_after)
        if left and _reworks(submit, left):
            return self._rework(submit, left)
        if message is None:
            position = transcript.position(submit.regenerate_after)
            if position is None:
                return invalid(submit, "The message to regenerate from is not in this conversation.")
            return self._start_branch(submit, None, keep=position + 1)
        position = transcript.position(message["id"])
        if position is None:
            return self._submit_new(submit, message)
        stored = transcript.message(position)
        if stored["role"] != "user":
            return invalid(submit, f"The message has the id of a stored {stored['role']} message.")
        if stored["parts"] != message["parts"]:
            return self._start_branch(submit, message, keep=position)
        return self._submit_again(submit, position)

    def _send_later(self, submit: i.Submit) -> r.Receipt:
        debts = self._state.debts.open
        if LATER + submit.request not in debts:
            if len(debts) >= MAX_DEBTS:
                reason = f"This conversation already has {MAX_DEBTS} things waiting for their time."
                return r.Receipt(submit.id, refusal="full", reason=reason)
            self._lifecycle.outbox.send(replace(submit, at=None), at=submit.at, id=LATER + submit.request)
        return r.Receipt(submit.id, submit.request)

    def _submit_new(self, submit: i.Submit, message: Json) -> r.Receipt:
        state = self._state
        asker = state.asked_by.get(message["id"])
        if asker and asker in state.queue:
            if asker.submitted.message and asker.submitted.message["parts"] != message["parts"]:
                return invalid(submit, "This message is still queued. Edit it once its turn has begun.")
            return r.Receipt(submit.id, asker.run.request)
        if message["id"] in state.turns or message["id"] == submit.id:
            return invalid(submit, "The message has the id of a reply.")
        if state.active and submit.answers and not state.active.foreign:
            self._lifecycle.calls.answer(state.active, submit.answers, submit.caller)
        refusal = self._make_room(submit)
        if refusal:
            return refusal
        previous = state.transcript.off_branch(submit.after)
        if previous:
            self._rewriting.go_to(previous.place.number)
        return self._enqueue(submit, message)

    def _rework(self, submit: i.Submit, left: Message) -> r.Receipt:
        """Edit or regenerate on a branch that was left."""
        is_edit = _is_edit(submit, left)
        self._rewriting.go_to(left.place.parent if is_edit else left.place.number)
        return self._enqueue(submit, submit.message if is_edit else None)

    def _make_room(self, submit: i.Submit) -> r.Receipt | None:
        """Apply the overlap policy. Returns the refusal, if the message is not taken."""
        policy = self._policy
        waiting = self._state.to_run
        if policy.overlap in ("latest", "steer"):
            for turn in waiting:
                self._writer.write(r.Passed(turn.id, self._clock.now, "skipped"))
        elif policy.overlap == "drop" and (self._state.streaming or waiting):
            return r.Receipt(submit.id, refusal="busy", reason="A reply is in progress, so the message was dropped.")
        elif len(waiting) >= policy.max_queued:
            reason = f"This conversation already has {policy.max_queued} messages waiting. Send again after a reply."
            return r.Receipt(submit.id, refusal="full", reason=reason)
        return None

    def _submit_again(self, submit: i.Submit, position: int) -> r.Receipt:
        state = self._state
        asker = state.asker_at(position)
        is_last = position == len(state.transcript) - 1
        wants_another = submit.regenerate_after or (submit.rerun and not is_last)
        if wants_another or (is_last and self._may_try_again(asker)):
            return self._start_branch(submit, None, keep=position + 1)
        answering = state.active if is_last and state.active else asker
        return r.Receipt(submit.id, answering.run.request if answering else None)

    def _may_try_again(self, asker: Turn | None) -> bool:
        """A turn that left no reply may be tried again, unless it acted: only a regenerate repeats that."""
        state = self._state
        if state.has_unfinished_turn:
            return False
        was_regenerated = state.latest is not None and state.latest.submitted.message is None
        tried = state.latest if was_regenerated else asker
        return tried is None or not tried.ledger.started_for

    def _start_branch(self, submit: i.Submit, message: Json | None, keep: int) -> r.Receipt:
        self._rewriting.rewrite(keep, [])
        return self._enqueue(submit, message)

    def _enqueue(self, submit: i.Submit, message: Json | None) -> r.Receipt:
        submitted = r.Submitted(
            turn=submit.id,
            request=submit.request,
            at=self._clock.now,
            message=message,
            fields=submit.fields,
            caller=submit.caller,
            client_tools=submit.client_tools,
            persist=self._policy.persist if submit.persist is None else submit.persist,
            concurrency=submit.concurrency,
            vocabulary=submit.vocabulary or self._policy.codec.name,
            trace=submit.trace,
            parent=submit.parent,
            inherited=[] if message else repeats.inheritance(self._state),
        )
        self._writer.write(submitted)
        return r.Receipt(submit.id, submit.request)

    # Answering

    def _respond(self, respond: i.Respond) -> r.Receipt:
        state = self._state
        turn = state.active
        if respond.request in state.runs:
            return r.Receipt(respond.id, respond.request)
        if turn and turn.foreign:
            reason = "This reply was begun by another version of the agent or the server. Try again."
            return r.Receipt(respond.id, refusal="busy", reason=reason)
        answered = turn is not None and self._lifecycle.calls.answer(turn, respond.answers, respond.caller)
        if respond.insist and not answered:
            return invalid(respond, "No call with that id awaits such an answer. Only the first one counts.")
        if turn and turn.phase == "paused":
            self._resume_if_wanted(turn, respond, answered=answered)
        return r.Receipt(respond.id, state.latest.run.request if state.latest else None)

    def _resume_if_wanted(self, turn: Turn, respond: i.Respond, *, answered: bool) -> None:
        asks_to_resume = respond.resume and (answered or respond.request is not None)
        if not (asks_to_resume or turn.resume_wanted):
            return
        if not turn.ledger.awaits_a_person:
            self._writer.write(r.Resumed(respond.request or respond.id, self._clock.now))
        elif answered and not turn.resume_wanted:
            self._writer.write(r.ResumeWanted())

    # Stopping

    def _stop(self, request: str | None) -> None:
        state = self._state
        if request is None:
            turn = state.active or next(iter(state.queue), None)
        else:
            self._lifecycle.outbox.call_off(LATER + request)
            run = state.runs.get(request) or state.runs.get(self._request_behind(request))
            turn = run.turn if run else None
        if turn and turn is state.active:
            self._lifecycle.stop(turn)
        else:
            self._stop_turn(turn)

    def _dismiss(self, dismiss: i.Dismiss) -> None:
        if dismiss.task not in self._state.receipts:
            self._writer.write(r.Receipt(dismiss.task))  # so that the task, should it still come, counts as a repeat
        if dismiss.erase:
            self._clear(disown=False)
        else:
            self._stop(None)  # a child has one turn

    def _request_behind(self, alias: str) -> str:
        """The run that a client attached to, under a name of its own."""
        receipts = self._state.receipts.values()
        return next((receipt.request or "" for receipt in receipts if receipt.alias == alias), "")

    def _stop_turn(self, turn: Turn | None) -> None:
        if turn and turn is self._state.active:
            self._lifecycle.end(turn, "stopped")
        elif turn and turn.phase == "queued":
            self._writer.write(r.Passed(turn.id, self._clock.now, "stopped"))

    def _stop_all(self) -> None:
        for turn in [*self._state.queue, self._state.active]:
            self._stop_turn(turn)

    def _clear(self, *, disown: bool) -> None:
        self._stop_all()
        debts = self._lifecycle.outbox.outliving()
        entries = [entry for turn in self._state.turns.values() for entry in turn.ledger.entries.values()]
        with_children = [entry for entry in entries if entry.child]
        owner = None if disown else self._state.details.owner
        self._writer.write(r.Cleared(self._clock.now, list(self._state.receipts.values()), owner))
        for debt in debts:
            self._writer.write(debt)
        for entry in with_children:
            self._lifecycle.outbox.send(children.erase(entry), children.address(entry))
        if self._policy.delivers_erasures:
            self._lifecycle.outbox.owe_erasure()

    # The details

    def _update(self, update: i.Update) -> None:
        given = {"owner": update.owner, "title": update.title, "metadata": update.metadata}
        changes = {name: value for name, value in given.items() if value is not UNSET}
        self._describe(replace(self._state.details, **changes))

    def _describe(self, details: r.Details) -> None:
        self._writer.write(r.Described(self._clock.now, details))

    def _fork(self, fork: i.Fork) -> r.Receipt | None:
        state = self._state
        if state.status != "empty":
            return invalid(fork, "A conversation of that name exists already. Give the fork a new name.")
        self._rewriting.rewrite(0, fork.messages, fork.times)
        self._describe(replace(state.details, title=fork.title, metadata=fork.metadata))
        return None


def changes_nothing(state: State, input: i.Input) -> bool:
    match input:
        case i.Stop():
            return not (state.has_unfinished_turn or state.debts.holds_a_send)
        case i.Clear() | i.Respond(insist=False):
            return state.head == 0
    return False


def _is_edit(submit: i.Submit, stored: Message) -> bool:
    return submit.message is not None and submit.message["parts"] != loads(stored.body)["parts"]


def _reworks(submit: i.Submit, stored: Message) -> bool:
    """Whether a send that names a stored message edits it, or asks for another answer after it."""
    if submit.message and loads(stored.body)["role"] != "user":
        return False
    return bool(submit.regenerate_after) or submit.rerun or _is_edit(submit, stored)
