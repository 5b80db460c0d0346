"""Moves the owner's turns along: begin, attempt, run calls, wait for a person, recover, end.

Events only record what happened. `advance` then asks `recovery.what_next` what the state calls for, and does it, until
there is something to wait for. The phases that a turn goes through are in `state/turn.py`.

Little is held here that the log does not have: the attempt under way, and a question put to the agent. Both may be
lost at any moment, and the next owner then starts from the log.
"""

from typing import assert_never

from attrs import frozen
from msgspec import Raw

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import needs
from perdure.core.clock import Clock
from perdure.core.context.view import view_of
from perdure.core.gate import Gate
from perdure.core.log import Recall
from perdure.core.model import ProviderDetail
from perdure.core.policy import Policy
from perdure.core.state import records as r
from perdure.core.state.chunks import PROSE
from perdure.core.state.transcript import Bodies
from perdure.core.state.turn import Turn
from perdure.core.text import Json, dumps
from perdure.core.turn import checkpoints, children, recovery
from perdure.core.turn.attempt import Attempt, DoesNotFit, NoReplacement, withdraw
from perdure.core.turn.calls import Calls
from perdure.core.turn.fitting import Fitting
from perdure.core.turn.from_model import InvalidEvent
from perdure.core.turn.from_producer import ProducerFailed
from perdure.core.turn.meter import Meter
from perdure.core.turn.outbox import Outbox
from perdure.core.turn.results import close_calls, not_run, unshown_effects
from perdure.core.turn.waits import Waits
from perdure.core.turn.watchdog import Watchdog
from perdure.core.writer import Writer

OWN_REQUEST = 0
"""The ticket of the request that a model's attempt is."""
STEERED = "steered"
HOOK_TIMEOUT = 30.0
OWN_TOOL_TIMEOUT = 600.0
"""How long a producer may be silent while it runs a tool outside the ledger."""


@frozen
class _Question:
    """An `AskRecovery` that has no answer yet."""

    id: str
    until: float


class Lifecycle:
    def __init__(self, own: r.Address, writer: Writer, gate: Gate, clock: Clock, policy: Policy) -> None:
        self._writer = writer
        self._state = writer.state
        self._gate = gate
        self._clock = clock
        self._policy = policy
        self.outbox = Outbox(writer, gate, clock)
        self.calls = Calls(writer, gate, clock, policy, self.outbox)
        self.waits = Waits(own, writer, gate, clock, self.calls, self.outbox)
        self.watchdog = Watchdog(writer.state, gate, clock)
        self._meter = Meter(writer, clock)
        self.fitting = Fitting(writer, gate, clock, policy, self._meter)
        self.attempt: Attempt | None = None
        self._requests: dict[int, int] = {}
        """The number of each of the attempt's open requests, by its ticket."""
        self._asked: _Question | e.RecoveryChosen | None = None

    @property
    def under_way(self) -> Turn | None:
        """The turn that the log shows some process to be working on."""
        turn = self._state.active
        if turn is None or turn.foreign or turn.interruption:
            return None
        is_all_elsewhere = turn.ledger.open and all(entry.deferred for entry in turn.ledger.open.values())
        return turn if turn.phase == "generating" or (turn.phase == "tools" and not is_all_elsewhere) else None

    def take_over(self, cut: Turn | None) -> None:
        """Recover the turn that a process which is gone had under way, unless it has been ended since."""
        self.calls.take_over()
        if cut and cut is self.under_way:
            self._interrupt(cut, "crash")
        elif self._state.active and not self._state.active.foreign:
            self._meter.cut(self._state.active, "cut")  # a summary's

    def advance(self) -> Recall | None:
        """Returns what must be recalled before the turn can go further."""
        while True:
            history = needs.turn_history(self._state, self._policy)
            if history:
                return history
            if not self._step():
                self.waits.watch()
                return None

    @property
    def is_between_steps(self) -> bool:
        """Whether a producer is about to get the results of the calls that it has shown, and so can go on from them."""
        turn = self._state.active
        if turn is None or not turn.reply.unsettled or not self.calls.idle:
            return False
        return self._gate.holds(c.SettleEffect) and turn.reply.unsettled.keys() <= unshown_effects(turn).keys()

    def _step(self) -> bool:
        """Do the next thing. Returns whether something else may now be due."""
        state = self._state
        turn = state.active
        if turn is None:
            if checkpoints.is_due(state, self._policy):
                self._writer.write(checkpoints.checkpoint(state, self._clock.now))
            if state.queue:
                self._writer.write(r.Began(state.queue[0].id, self._clock.now))
            return state.active is not None
        if self.outbox.owes_stop(turn):
            return self._go_on_stopping(turn)
        if turn.phase == "paused":
            user_moved_on = bool(state.to_run)
            if user_moved_on:
                self.end(turn, "completed")
            return user_moved_on
        if not turn.foreign and self._end_if_too_large(turn):
            return True
        steered = self._policy.overlap == "steer" and bool(state.to_run)
        if self.attempt:
            self.calls.run(turn)
            return steered and self.is_between_steps and self._make_way(turn)
        if isinstance(self._asked, _Question):
            return False
        step = recovery.what_next(turn, self._policy, self._clock.now, calls_idle=self.calls.idle, choice=self._asked)
        if steered and isinstance(step, recovery.BeginStep) and turn.ledger.steps:
            return self._make_way(turn)
        return self._take(turn, step)

    def _make_way(self, turn: Turn) -> bool:
        """Steering: the reply ends at this step, and the next step is that of the message which came meanwhile."""
        self._gate.revoke(c.SettleEffect)
        self.end(turn, "completed", STEERED)
        return True

    def _tell_parent(self, turn: Turn) -> None:
        if turn.submitted.parent:
            self.outbox.send(children.news(turn), turn.submitted.parent.address)

    def _take(self, turn: Turn, step: recovery.Next) -> bool:
        match step:
            case recovery.RunCalls():
                self.calls.run(turn)
                return self.calls.idle
            case recovery.BeginStep() | recovery.Recover() if not self.fitting.prepare(turn):
                pass
            case recovery.BeginStep():
                if turn.phase == "tools" and self._policy.source == "model":
                    self._writer.output(turn, turn.codec.step_end())
                self._begin_attempt(turn, recovery.Plan("step", turn.reply.offset))
            case recovery.Recover():
                self._recover(turn, step)
            case recovery.WaitForAPerson():
                self._writer.write(r.Paused(self._clock.now, turn.reply.offset))
                self._tell_parent(turn)
                return True
            case recovery.GiveUp():
                if step.keep is not None:
                    withdraw(self._writer, turn, step.keep)
                self.end(turn, "failed", step.reason)
                return True
            case recovery.AskTheAgent():
                self._ask_the_agent(turn, step.cause)
            case recovery.Rest():
                self._clock.wake(step.until)
            case recovery.LeaveToOthers():
                pass
            case _:
                assert_never(step)
        return False

    # Attempts

    def _begin_attempt(self, turn: Turn, plan: recovery.Plan) -> None:
        draft = turn.reply.draft(plan.keep)
        partial = draft.partial()
        self._writer.write(r.Attempted(self._clock.now, plan.action, plan.strategy, len(partial.text)))
        reply = draft.message(turn.id)
        view = view_of(self._state, turn, reply)
        self._requests = {}
        if self._policy.source == "model":
            self._requests[OWN_REQUEST] = self._meter.begin(
                turn, "step", self.fitting.model, view.size, plan.keep, awaits_send=self._policy.reports_prepared
            )
        attempt = Attempt(self._writer, self._clock, self._policy, turn, plan, partial)
        self.attempt = attempt
        start = c.StartAttempt(
            attempt=attempt.id,
            turn=turn.submitted,
            number=turn.attempts,
            action=plan.action,
            history=Bodies(self._state.transcript) if self._policy.reads_history else None,
            reply=reply,
            partial=partial,
            strategy=plan.strategy,
            prefix=plan.prefix,
            anchor=attempt.anchor,
            cursor=turn.cursor,
            view=view,
            step=turn.ledger.steps + 1,
            saved=tuple(turn.saved),
            first_message=self._state.transcript.first_id,
            taken_call_ids=self._state.call_ids,
        )
        self._gate.emit(start)
        self.watchdog.hear()
        self._clock.wake(self._clock.now + self._policy.stall_timeout)

    def report(self, event: e.AttemptEvent) -> None:
        """Take in an attempt's event, unless that attempt has been given up."""
        attempt = self.attempt
        if attempt is None or attempt.id != event.attempt:
            if isinstance(event, e.EffectWanted):
                self._gate.emit(c.SettleEffect(event.ticket, not_run("The attempt is over.")))
            elif isinstance(event, e.Prepared | e.Summarised | e.Failed):
                self.fitting.report(event)
            return
        match event:
            case e.Produced():
                self._produced(attempt, event)
            case e.KeptAlive():
                self.watchdog.hear_keep_alive()
                return
            case e.Prepared():
                self._prepared(attempt, event)
            case e.Finished():
                self._finished(attempt, event)
            case e.Failed():
                self._failed(attempt, event)
            case e.EffectWanted():
                self.calls.request(attempt.turn, event.ticket, attempt.number_effect(event.call))
            case e.SaveWanted():
                ends_step = event.ends_step and not attempt.is_held_back
                self._writer.write(r.Saved(event.state, attempt.turn.reply.offset if ends_step else None))
            case e.RequestBegan():
                self._request_began(attempt.turn, event)
            case e.RequestEnded() if event.ticket in self._requests:
                self._meter.finish(attempt.turn, self._requests.pop(event.ticket), event.finish)
        self.watchdog.hear()

    def _request_began(self, turn: Turn, event: e.RequestBegan) -> None:
        limit = self._policy.max_turn_tokens
        if limit and turn.tokens >= limit:
            self.end(turn, "failed", f"The turn reached its limit of {limit} tokens.")
            return
        size = view_of(self._state, turn, turn.reply.draft().message(turn.id)).size
        self._requests[event.ticket] = self._meter.begin(turn, "step", event.model, size, turn.reply.offset)

    def tool_ended(self, event: e.ToolEnded) -> None:
        was_waited_for = self.calls.running
        self.calls.ended(event.key, event.report, final=event.final)
        if was_waited_for:
            self.watchdog.hear()

    def _prepared(self, attempt: Attempt, event: e.Prepared) -> None:
        attempt.set_limit(event.limit)
        self.calls.set_limit(event.limit)
        turn = attempt.turn
        if event.continuation != (turn.continuation or self._policy.continuation):
            self._writer.write(r.Chose(event.continuation))
        if OWN_REQUEST not in self._requests:
            return
        model = event.model or self._policy.model
        self._requests[OWN_REQUEST] = self._meter.send(turn, self._requests[OWN_REQUEST], model)
        if not self.fitting.suits(turn, model):
            self._drop_attempt("unsent")
            self._interrupt(turn, "refusal", "the request was fitted to another model.")

    def _produced(self, attempt: Attempt, event: e.Produced) -> None:
        turn = attempt.turn
        try:
            attempt.take(event.items)
        except DoesNotFit as misfit:
            self._interrupt(turn, "misfit", str(misfit))
        except ProducerFailed:
            self._interrupt(turn, "error", "the producer reported an error.")
        except InvalidEvent as fault:
            self.end(turn, "failed", str(fault))
        except ValueError as fault:
            self.end(turn, "failed", f"The agent wrote an invalid {self._policy.codec.name} chunk: {fault}")
        else:
            self._end_if_too_large(turn)

    def _end_if_too_large(self, turn: Turn) -> bool:
        limit = self._policy.max_reply_bytes
        is_too_large = turn.reply.size > limit
        if is_too_large:
            self.end(turn, "failed", f"The reply passed its limit of {limit} bytes.")
        return is_too_large

    def _finished(self, attempt: Attempt, event: e.Finished) -> None:
        turn = attempt.turn
        unmetered = attempt.usage or event.finish.usage
        if OWN_REQUEST in self._requests:
            self._meter.finish(turn, self._requests.pop(OWN_REQUEST), event.finish)
            unmetered = {}
        try:
            calls = attempt.finish(event.calls)
        except DoesNotFit as misfit:
            self._interrupt(turn, "misfit", str(misfit))
            return
        except NoReplacement:
            self.end(turn, "failed", "The reply was interrupted, and generating it again gave nothing.")
            return
        self.attempt = None
        self._meter.cut(turn, "cut")
        if calls or event.finish.reason == "paused":
            self.calls.plan(turn, r.Planned(self._clock.now, calls, attempt.limit, unmetered))
            return
        if self._policy.source == "model":
            self._writer.output(turn, turn.codec.step_end())
        self.calls.forget_requests()
        self._close(turn, "completed", attempt.finish_reason or event.finish.reason, unmetered)

    def _failed(self, attempt: Attempt, event: e.Failed) -> None:
        turn = attempt.turn
        self._meter.cut(turn, "failed" if event.kind in ("transient", "permanent") else "refused")
        if event.kind == "transient":
            self._interrupt(turn, "error", event.reason, event.retry_after, event.detail)
        elif event.kind == "misfit" and attempt.plan.strategy:
            self._interrupt(turn, "misfit", event.reason, detail=event.detail)
        elif event.kind in ("too-long", "content"):
            self._interrupt(turn, "refusal", event.reason, detail=event.detail)
            error = self.fitting.refused(turn, event)
            if error:
                self.end(turn, "failed", error)
        else:
            self.end(turn, "failed", event.reason, event.detail)

    def _drop_attempt(self, outcome: r.RequestOutcome, abandon: Json | None = None, *, stalled: bool = False) -> None:
        attempt = self.attempt
        self.attempt = None
        never_started = bool(self._gate.revoke(c.StartAttempt))
        if abandon or (attempt and not never_started):
            self._gate.emit(c.CancelAttempt(attempt.id if attempt else "", abandon, stalled))
        never_started |= self.fitting.cancel()
        turn = self._state.active
        if turn and not turn.foreign:
            self._meter.cut(turn, "unsent" if never_started else outcome)
        self.calls.forget_requests()

    # Recovery

    def _interrupt(
        self,
        turn: Turn,
        cause: r.Cause,
        reason: str = "",
        retry_after: float | None = None,
        detail: ProviderDetail | None = None,
    ) -> None:
        self._drop_attempt("cut", stalled=cause == "stall")
        self._writer.write(r.Interrupted(self._clock.now, cause, reason, retry_after, detail))
        self._gate.emit(c.TurnRecovering(turn.id, cause))

    def _ask_the_agent(self, turn: Turn, cause: r.Cause) -> None:
        question = _Question(f"{turn.id}-{turn.attempts}", self._clock.now + HOOK_TIMEOUT)
        self._asked = question
        partial = turn.reply.draft().partial()
        self._gate.emit(c.AskRecovery(question.id, turn.submitted, cause, turn.spent.interruptions, partial))
        self._clock.wake(question.until)

    def recovery_chosen(self, event: e.RecoveryChosen) -> None:
        if isinstance(self._asked, _Question) and self._asked.id == event.question:
            self._asked = event

    def _recover(self, turn: Turn, step: recovery.Recover) -> None:
        self._asked = None
        if step.close_calls_at is not None:
            withdraw(self._writer, turn, step.close_calls_at)
            self._writer.output(turn, close_calls(turn, keep_approved=True))
        self._begin_attempt(turn, recovery.plan(turn, step.strategy, persist=step.persist))

    def tick(self) -> None:
        now = self._clock.now
        question = self._asked
        if isinstance(question, _Question):
            if now < question.until:
                self._clock.wake(question.until)
            else:
                self._asked = e.RecoveryChosen(now, question.id)
        if self.attempt:
            self._check_for_stall(self.attempt.turn)

    def _check_for_stall(self, turn: Turn) -> None:
        timeout = self._policy.stall_timeout
        if self.calls.running:
            self.watchdog.hear()  # it waits for us
        runs_its_own_tool = self._policy.source == "producer" and turn.reply.awaits_result
        patience = max(timeout, OWN_TOOL_TIMEOUT) if runs_its_own_tool else timeout
        if self.watchdog.has_stalled(patience, recheck=timeout):
            self._interrupt(turn, "stall", f"nothing arrived for {patience:g} seconds.")

    # Ending

    def stop(self, turn: Turn) -> None:
        """A stop waits for the true result of a call that may be committing. A second stop ends that wait."""
        is_committing = any(entry.may_be_committing for entry in turn.ledger.open.values())
        if self.outbox.owes_stop(turn) or turn.foreign or not is_committing:
            self.end(turn, "stopped")
            return
        self.outbox.owe_stop(turn)
        self._drop_attempt("stopped")
        self.calls.settle_all(turn, spare_commits=True)
        self.calls.ask_about_commits(turn)

    def _go_on_stopping(self, turn: Turn) -> bool:
        if turn.ledger.open and not turn.foreign:
            self.calls.ask_about_commits(turn)  # after a takeover, nobody has asked here
            return False
        self.end(turn, "stopped")
        return True

    def end(self, turn: Turn, outcome: r.TurnOutcome, reason: str = "", detail: ProviderDetail | None = None) -> None:
        self._drop_attempt("stopped" if outcome == "stopped" else "cut", abandon=turn.cursor)
        self._close(turn, outcome, reason, {}, detail)

    def _close(
        self,
        turn: Turn,
        outcome: r.TurnOutcome,
        reason: str,
        usage: dict[str, int],
        detail: ProviderDetail | None = None,
    ) -> None:
        writer = self._writer
        self._asked = None
        self.outbox.call_off_stop(turn)
        self.calls.settle_all(turn)
        writer.output(turn, [*turn.reply.closers(PROSE), *close_calls(turn)])
        writer.output(turn, turn.reply.closers())
        if outcome != "completed" and turn.message():
            writer.output(turn, turn.codec.metadata({"outcome": outcome}))
        message = turn.message()
        body = dumps(message)
        unplanned = [id for id in turn.reply.calls if id not in self._state.call_ids.known]
        writer.write(r.Ended(self._clock.now, outcome, turn.reply.offset, Raw(body), reason, usage, unplanned, detail))
        self._gate.emit(c.TurnEnded(turn, body if message else None))
        self._tell_parent(turn)
        if self._policy.delivers_turn_ends:
            self.outbox.owe_end(turn)

    def stop_working(self) -> None:
        """Leave the turn as it is, for another process to go on with at no cost to its budget."""
        self._drop_attempt("cut")
        self._asked = None
        self.calls.cancel()
        if self.under_way:
            self._writer.write(r.Interrupted(self._clock.now, "handover"))
