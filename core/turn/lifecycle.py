"""Moves the owner's turns along: begin, attempt, run calls, wait for a person, recover, end.

Events only record what happened. `advance` then asks `recovery.what_next` what the state calls for, and does it, until
there is something to wait for. The phases that a turn goes through are in `state/turn.py`.

Little is held that the log does not have: the attempt under way, in `generation.py`, and a question put to the agent.
Both may be lost at any moment, and the next owner then starts from the log.
"""

from typing import assert_never

from msgspec import Struct

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import needs
from perdure.core.clock import Clock
from perdure.core.gate import Gate
from perdure.core.log import Recall
from perdure.core.policy import Policy
from perdure.core.state import records as r
from perdure.core.state.turn import Turn
from perdure.core.turn import checkpoints, recovery
from perdure.core.turn.attempt import withdraw
from perdure.core.turn.calls import Calls
from perdure.core.turn.closing import Closing
from perdure.core.turn.generation import Generation
from perdure.core.turn.outbox import Outbox
from perdure.core.turn.results import close_calls, unshown_effects
from perdure.core.turn.waits import Waits
from perdure.core.writer import Writer

STEERED = "steered"
HOOK_TIMEOUT = 30.0


class _Question(Struct, frozen=True):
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
        self._closing = Closing(writer, gate, clock, policy, self.calls, self.outbox)
        self.generation = Generation(writer, gate, clock, policy, self.calls, self._closing)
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
            self.generation.interrupt(cut, "crash")
        elif self._state.active and not self._state.active.foreign:
            self.generation.close_lost_requests(self._state.active)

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
        is_settling = bool(self._gate.held(c.SettleEffect))
        return is_settling and turn.reply.unsettled.keys() <= unshown_effects(turn).keys()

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
        if not turn.foreign and self.generation.end_if_too_large(turn):
            self._asked = None
            return True
        steered = self._policy.overlap == "steer" and bool(state.to_run)
        if self.generation.attempt:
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

    def _take(self, turn: Turn, step: recovery.Next) -> bool:
        match step:
            case recovery.RunCalls():
                self.calls.run(turn)
                return self.calls.idle
            case recovery.BeginStep() | recovery.Recover() if not self.generation.fitting.prepare(turn):
                pass
            case recovery.BeginStep():
                if turn.phase == "tools" and self._policy.source == "model":
                    self._writer.output(turn, turn.codec.step_end())
                self.generation.begin(turn, recovery.Plan("step", turn.reply.offset))
            case recovery.Recover():
                self._recover(turn, step)
            case recovery.WaitForAPerson():
                self._closing.pause(turn)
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

    # Recovery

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
        self.generation.begin(turn, recovery.plan(turn, step.strategy, persist=step.persist))

    def tick(self) -> None:
        now = self._clock.now
        question = self._asked
        if isinstance(question, _Question):
            if now < question.until:
                self._clock.wake(question.until)
            else:
                self._asked = e.RecoveryChosen(now, question.id)
        self.generation.check_for_stall()

    # Ending

    def stop(self, turn: Turn) -> None:
        """A stop waits for the true result of a call that may be committing. A second stop ends that wait."""
        is_committing = any(entry.may_be_committing for entry in turn.ledger.open.values())
        if self.outbox.owes_stop(turn) or turn.foreign or not is_committing:
            self.end(turn, "stopped")
            return
        self.outbox.owe_stop(turn)
        self.generation.drop("stopped")
        self.calls.settle_all(turn, spare_commits=True)
        self.calls.ask_about_commits(turn)

    def _go_on_stopping(self, turn: Turn) -> bool:
        if turn.ledger.open and not turn.foreign:
            self.calls.ask_about_commits(turn)  # after a takeover, nobody has asked here
            return False
        self.end(turn, "stopped")
        return True

    def end(self, turn: Turn, outcome: r.TurnOutcome, reason: str = "") -> None:
        self._asked = None
        self.generation.end(turn, outcome, reason)

    def stop_working(self) -> None:
        """Leave the turn as it is, for another process to go on with at no cost to its budget."""
        self.generation.drop("cut")
        self._asked = None
        self.calls.cancel()
        if self.under_way:
            self._writer.write(r.Interrupted(self._clock.now, "handover"))
