"""Moves the owner's turns along: begin, attempt, tool step, wait for a person, recover, end.

Events only record what happened. `advance` then looks at the state and starts whatever is next, so a turn that was
loaded after a crash goes on by the same code as one that never stopped.
"""

from attrs import frozen
from msgspec import Raw, structs

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.codecs.codec import Chunk
from perdure.core.codecs.draft import is_settled, tool_name
from perdure.core.journal import Journal
from perdure.core.policy import Policy
from perdure.core.state import records as r
from perdure.core.state.chunks import PROSE
from perdure.core.state.fold import Turn, reply_message
from perdure.core.text import dumps
from perdure.core.turn import recovery
from perdure.core.turn.attempt import Attempt, DoesNotFit, NoReplacement, withdraw
from perdure.core.turn.calls import Calls, close_calls, unshown_effects
from perdure.core.turn.from_model import Scribe
from perdure.core.turn.from_producer import Intake, ProducerFailed

HOOK_TIMEOUT = 30.0
OWN_TOOL_TIMEOUT = 600.0
"""How long a producer may be silent while it runs a tool outside the ledger."""


@frozen
class _Backoff:
    until: float


@frozen
class _Question:
    id: str
    until: float


class Driver:
    def __init__(self, journal: Journal, policy: Policy) -> None:
        self._journal = journal
        self._state = journal.state
        self._policy = policy
        self.calls = Calls(journal, policy)
        self.attempt: Attempt | None = None
        self.draining = False
        self._wait: _Backoff | _Question | None = None
        self._choice: e.RecoveryChosen | None = None
        self._enrolled = False
        self._starved_since: float | None = None

    @property
    def under_way(self) -> Turn | None:
        """The turn that the log shows some process to be working on."""
        turn = self._state.active
        return turn if turn and turn.phase in ("generating", "tools") and turn.interruption is None else None

    def take_over(self, cut: Turn | None) -> None:
        """Recover the turn that a process which is gone had under way, unless it has been ended since."""
        if cut and cut is self.under_way:
            self._interrupt(cut, "crash")

    def advance(self) -> None:
        while not self.draining and self._wait is None and self._step():
            pass

    def _step(self) -> bool:
        """Start the next thing. Returns whether something else may now be due."""
        state, journal, turn = self._state, self._journal, self._state.active
        if turn is None:
            if state.queue:
                journal.write(r.Began(state.queue[0].id, journal.now))
            return state.active is not None
        if turn.phase == "paused":
            if moved_on := any(queued.phase == "queued" for queued in state.queue):
                self.end(turn, "completed")
            return moved_on
        if not self._enrolled:
            self._enrolled = True
            self.calls.enrol(turn)
        self.calls.start(turn)
        if self.calls.scheduler.starved:
            self._starved_since = self._starved_since or journal.now
            journal.wake(self._starved_since + self._policy.stall_timeout)
            return False
        self._starved_since = None
        if self.attempt or self.calls.scheduler.running:
            return False
        if turn.phase == "generating":
            return self._recover(turn)
        if turn.ledger.open:
            journal.write(r.Paused(journal.now, turn.reply.offset))
            return True
        if turn.phase == "tools" and self._policy.source == "model":
            journal.output(turn, self._policy.codec.step_end())
        if turn.ledger.steps >= self._policy.max_steps:
            self.end(turn, "failed", f"The turn reached its limit of {self._policy.max_steps} steps.")
            return True
        self._begin_attempt(turn, recovery.Plan("step", turn.reply.offset))
        return False

    # Attempts

    def _begin_attempt(self, turn: Turn, plan: recovery.Plan) -> None:
        journal, codec, reply = self._journal, self._policy.codec, turn.reply
        draft = reply.draft(plan.keep)
        partial = draft.partial()
        settled = partial.has_settled_tool_results
        journal.write(r.Attempted(journal.now, plan.action, plan.strategy, len(partial.text), settled))
        id = f"{turn.id}-{turn.attempts}"
        source: Scribe | Intake
        if self._policy.source == "producer":
            source = Intake(codec, id, partial.parts)
        elif plan.strategy == "reattach":
            lane = next((lane for lane in reply.open_lanes if lane[0] in PROSE), None)
            source = Scribe(codec, id, self._state.call_ids, resumes=True, lane=lane)
        else:
            source = Scribe(codec, id, self._state.call_ids, resumes=False)
        self.attempt = attempt = Attempt(id, journal, turn, plan, source)
        history, anchor = self._state.messages(reply=False), attempt.seam.anchor if attempt.seam else ""
        journal.emit(
            c.StartAttempt(
                id, turn.submitted, turn.attempts, plan.action, history, draft.message(turn.id), partial,
                plan.strategy, plan.prefix, anchor, turn.cursor,
            )
        )  # fmt: skip
        journal.wake(journal.now + self._policy.stall_timeout)

    def _current(self, id: str) -> Attempt | None:
        """The attempt that an event is about, unless it has been given up."""
        attempt = self.attempt
        if attempt is None or attempt.id != id:
            return None
        attempt.heard = self._journal.now
        return attempt

    def prepared(self, event: e.Prepared) -> None:
        if attempt := self._current(event.attempt):
            turn = attempt.turn
            turn.limit = self.calls.scheduler.limit = event.limit
            if event.continuation != (turn.continuation or self._policy.continuation):
                self._journal.write(r.Chose(event.continuation))

    def produced(self, event: e.Produced) -> None:
        if (attempt := self._current(event.attempt)) is None:
            return
        turn, source = attempt.turn, attempt.source
        chunks: list[Chunk] = []
        try:
            try:
                chunks.extend(source.take(event.items))
            finally:
                attempt.add(chunks)
        except DoesNotFit:
            self._interrupt(turn, "misfit")
        except ProducerFailed:
            self._interrupt(turn, "error", "the producer reported an error.")
        except ValueError as fault:
            self.end(turn, "failed", f"The agent wrote an invalid {self._policy.codec.name} chunk: {fault}")
        else:
            if turn.reply.offset > self._policy.max_reply_chars:
                self.end(turn, "failed", f"The reply passed its limit of {self._policy.max_reply_chars} characters.")

    def finished(self, event: e.Finished) -> None:
        if (attempt := self._current(event.attempt)) is None:
            return
        journal, codec, turn, source = self._journal, self._policy.codec, attempt.turn, attempt.source
        chunks, calls = source.finish(event.calls) if isinstance(source, Scribe) else ([], [])
        try:
            attempt.add(chunks)
            attempt.finish()
        except DoesNotFit:
            self._interrupt(turn, "misfit")
            return
        except NoReplacement:
            self.end(turn, "failed", "The reply was interrupted, and generating it again gave nothing.")
            return
        self.attempt, turn.cursor = None, None
        journal.output(turn, turn.reply.closers())
        if isinstance(source, Intake):
            calls = _left_to_a_person(turn)
        if calls:
            journal.write(r.Planned(journal.now, calls, turn.limit, event.finish.usage))
            asked = [call for call in calls if call.approval and call.runner != "producer"]
            journal.output(turn, [chunk for call in asked for chunk in codec.approval_request(call.id, call.approval)])
            self._enrolled = False
            return
        if isinstance(source, Scribe):
            journal.output(turn, codec.step_end())
        reason = source.finish_reason if isinstance(source, Intake) else None
        self.end(turn, "completed", reason or event.finish.reason, event.finish.usage)

    def failed(self, event: e.Failed) -> None:
        if (attempt := self._current(event.attempt)) is None:
            return
        if event.kind == "transient":
            self._interrupt(attempt.turn, "error", event.reason, event.retry_after)
        elif event.kind == "misfit" and attempt.plan.strategy:
            self._interrupt(attempt.turn, "misfit", event.reason)
        else:
            self.end(attempt.turn, "failed", event.reason)

    def effect_wanted(self, event: e.EffectWanted) -> None:
        attempt, call = self._current(event.attempt), event.call
        if attempt is None or not isinstance(attempt.source, Intake):
            self._journal.emit(c.SettleEffect(event.ticket, r.Result("not-run", error="The attempt is over.")))
            return
        occurrence = attempt.effects.get((call.name, call.arguments), 0)
        attempt.effects[call.name, call.arguments] = occurrence + 1
        call = structs.replace(call, id=attempt.source.shown_id(call.id), occurrence=occurrence)
        self.calls.request(attempt.turn, event.ticket, call)

    def _drop_attempt(self, abandon: dict[str, object] | None = None) -> None:
        attempt, self.attempt = self.attempt, None
        unstarted = self._journal.revoke(lambda command: isinstance(command, c.StartAttempt))
        if abandon or (attempt and not unstarted):
            self._journal.emit(c.CancelAttempt(attempt.id if attempt else "", abandon))
        self.calls.forget_requests()

    # Recovery

    def _interrupt(self, turn: Turn, cause: r.Cause, reason: str = "", retry_after: float | None = None) -> None:
        journal, budget = self._journal, self._policy.budget
        self._drop_attempt()
        journal.write(r.Interrupted(journal.now, cause, reason))
        journal.emit(c.TurnRecovering(turn.id, cause))
        if error := recovery.exhausted(budget, turn.spent, reason):
            self.end(turn, "failed", error)
        elif delay := recovery.backoff(budget, turn, cause, retry_after):
            self._wait = _Backoff(journal.now + delay)
            journal.wake(self._wait.until)

    def _recover(self, turn: Turn) -> bool:
        assert turn.interruption
        journal, cause = self._journal, turn.interruption.cause
        if self._policy.asks_on_recovery and cause != "misfit" and self._choice is None:
            self._wait = _Question(f"{turn.id}-{turn.attempts}", journal.now + HOOK_TIMEOUT)
            partial = turn.reply.draft().partial()
            journal.emit(c.AskRecovery(self._wait.id, turn.submitted, cause, turn.spent.interruptions, partial))
            journal.wake(self._wait.until)
            return False
        choice, self._choice = self._choice, None
        persist = turn.submitted.persist if choice is None or choice.persist is None else choice.persist
        if choice and not choice.resume:
            if not persist and not turn.reply.settled_to and not unshown_effects(turn):
                withdraw(journal, turn, recovery.firm_offset(turn))
            self.end(turn, "failed", "The reply was interrupted, and the agent chose not to recover it.")
            return True
        self._settle_what_stands(turn)
        strategy = "restart" if cause == "misfit" else turn.continuation or self._policy.continuation
        self._begin_attempt(turn, recovery.plan(turn, strategy, persist=persist))
        return False

    def _settle_what_stands(self, turn: Turn) -> None:
        """A producer must see each call that took effect, with a result, or it would plan that call again."""
        reply, effects = turn.reply, unshown_effects(turn)
        firm = max([recovery.firm_offset(turn), *(reply.calls.get(id, 0) for id in effects)])
        if effects or any(turn.step_offset < reply.calls[id] <= firm for id in reply.unsettled):
            withdraw(self._journal, turn, firm)
            self._journal.output(turn, close_calls(turn, keep_approved=True))

    def recovery_chosen(self, event: e.RecoveryChosen) -> None:
        if isinstance(self._wait, _Question) and self._wait.id == event.question:
            self._wait, self._choice = None, event

    def tick(self) -> None:
        journal, now, wait = self._journal, self._journal.now, self._wait
        if wait and now < wait.until:
            journal.wake(wait.until)
        elif wait:
            self._wait = None
            self._choice = e.RecoveryChosen(now, wait.id) if isinstance(wait, _Question) else None
        if self._starved_since is not None and now >= self._starved_since + self._policy.stall_timeout:
            self.calls.give_up_on_queue()
        if attempt := self.attempt:
            patience = self._policy.stall_timeout
            if self.calls.scheduler.running or journal.committed < journal.head:
                attempt.heard = now  # it waits for us
            elif isinstance(attempt.source, Intake) and attempt.turn.reply.awaits_result:
                patience = max(patience, OWN_TOOL_TIMEOUT)
            if now >= attempt.heard + patience:
                self._interrupt(attempt.turn, "stall", f"nothing arrived for {patience:g} seconds.")
            else:
                journal.wake(min(attempt.heard + patience, now + self._policy.stall_timeout))

    # Ending

    def end(self, turn: Turn, outcome: r.TurnOutcome, reason: str = "", usage: dict[str, int] | None = None) -> None:
        journal, codec = self._journal, self._policy.codec
        self._drop_attempt(turn.cursor)
        self._wait = self._choice = self._starved_since = None
        self.calls.settle_all(turn)
        journal.output(turn, [*turn.reply.closers(PROSE), *close_calls(turn)])
        journal.output(turn, turn.reply.closers())
        if outcome != "completed" and reply_message(turn):
            journal.output(turn, codec.metadata({"outcome": outcome}))
        message = dumps(reply_message(turn))
        unplanned = [id for id in turn.reply.calls if id not in self._state.call_ids]
        journal.write(r.Ended(journal.now, outcome, turn.reply.offset, Raw(message), reason, usage or {}, unplanned))
        journal.emit(c.TurnEnded(turn, None if message == b"null" else message))

    def hand_over(self, *, force: bool) -> bool:
        """Stop working, unless tools still run. Returns whether the conversation can be released."""
        if self.calls.scheduler.running and not force:
            return False
        self._drop_attempt()
        self.calls.cancel()
        if self.under_way:
            self._journal.write(r.Interrupted(self._journal.now, "handover"))
        return True


def _left_to_a_person(turn: Turn) -> list[r.Call]:
    """The calls that a producer ended on, for a client to approve or run."""
    if not turn.reply.unsettled:
        return []
    calls = []
    for part in reversed(turn.reply.draft().partial().parts):
        if part["type"] == "text" and part["text"].strip():
            break
        if "toolCallId" not in part or is_settled(part) or part.get("providerExecuted"):
            continue
        call = r.Call(part["toolCallId"], tool_name(part), dumps(part.get("input")).decode(), "client")
        if part["state"] == "approval-requested":
            calls.append(structs.replace(call, runner="producer", approval=str(part["approval"]["id"])))
        elif part["state"] == "input-available":
            calls.append(call)
    return calls[::-1]
