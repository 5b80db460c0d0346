"""The attempt under way: begins it, takes in what it reports, and puts on record how it ended.

An attempt ends in one of three ways. It finishes its step, which plans calls or closes the turn. It is *interrupted*,
and `recovery.py` then says how the turn goes on. Or it fails for good, and the turn with it.
"""

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.clock import Clock
from perdure.core.context.view import view_of
from perdure.core.gate import Gate
from perdure.core.model import ProviderDetail
from perdure.core.policy import Policy
from perdure.core.state import records as r
from perdure.core.state.transcript import Bodies
from perdure.core.state.turn import Turn
from perdure.core.text import Json
from perdure.core.turn import recovery
from perdure.core.turn.attempt import Attempt, DoesNotFit, NoReplacement
from perdure.core.turn.calls import Calls
from perdure.core.turn.closing import Closing
from perdure.core.turn.fitting import Fitting
from perdure.core.turn.from_model import InvalidEvent
from perdure.core.turn.from_producer import ProducerFailed
from perdure.core.turn.meter import Meter
from perdure.core.turn.results import not_run
from perdure.core.turn.watchdog import Watchdog
from perdure.core.writer import Writer

OWN_REQUEST = 0
"""The ticket of the request that a model's attempt is."""
OWN_TOOL_TIMEOUT = 600.0
"""How long a producer may be silent while it runs a tool outside the ledger."""


class Generation:
    def __init__(
        self, writer: Writer, gate: Gate, clock: Clock, policy: Policy, calls: Calls, closing: Closing
    ) -> None:
        self._writer = writer
        self._state = writer.state
        self._gate = gate
        self._clock = clock
        self._policy = policy
        self._calls = calls
        self._closing = closing
        self._meter = Meter(writer, clock)
        self.watchdog = Watchdog(writer.state, gate, clock)
        self.fitting = Fitting(writer, gate, clock, policy, self._meter)
        self.attempt: Attempt | None = None
        self._requests: dict[int, int] = {}
        """The number of each of the attempt's open requests, by its ticket."""

    def begin(self, turn: Turn, plan: recovery.Plan) -> None:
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
            anchor=plan.anchor,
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
                self._calls.request(attempt.turn, event.ticket, attempt.number_effect(event.call))
            case e.SaveWanted():
                ends_step = event.ends_step and not attempt.is_held_back
                self._writer.write(r.Saved(event.state, attempt.turn.reply.offset if ends_step else None))
            case e.RequestBegan():
                self._request_began(attempt.turn, event)
            case e.RequestEnded() if event.ticket in self._requests:
                self._meter.finish(attempt.turn, self._requests.pop(event.ticket), event.finish)
        self.watchdog.hear()

    def _request_began(self, turn: Turn, event: e.RequestBegan) -> None:
        error = recovery.out_of_tokens(turn, self._policy)
        if error:
            self.end(turn, "failed", error)
            return
        size = view_of(self._state, turn, turn.reply.draft().message(turn.id)).size
        self._requests[event.ticket] = self._meter.begin(turn, "step", event.model, size, turn.reply.offset)

    def tool_ended(self, event: e.ToolEnded) -> None:
        was_waited_for = self._calls.running
        self._calls.ended(event.key, event.report, final=event.final)
        if was_waited_for:
            self.watchdog.hear()

    def _prepared(self, attempt: Attempt, event: e.Prepared) -> None:
        attempt.set_limit(event.limit)
        self._calls.set_limit(event.limit)
        turn = attempt.turn
        if event.continuation != (turn.continuation or self._policy.continuation):
            self._writer.write(r.Chose(event.continuation))
        if OWN_REQUEST not in self._requests:
            return
        model = event.model or self._policy.model
        self._requests[OWN_REQUEST] = self._meter.send(turn, self._requests[OWN_REQUEST], model)
        if not self.fitting.suits(turn, model):
            self.drop("unsent")
            self.interrupt(turn, "refusal", "the request was fitted to another model.")

    def _produced(self, attempt: Attempt, event: e.Produced) -> None:
        turn = attempt.turn
        try:
            attempt.take(event.items)
        except DoesNotFit as misfit:
            self.interrupt(turn, "misfit", str(misfit))
        except ProducerFailed:
            self.interrupt(turn, "error", "the producer reported an error.")
        except InvalidEvent as fault:
            self.end(turn, "failed", str(fault))
        except ValueError as fault:
            self.end(turn, "failed", f"The agent wrote an invalid {self._policy.codec.name} chunk: {fault}")
        else:
            self.end_if_too_large(turn)

    def end_if_too_large(self, turn: Turn) -> bool:
        limit = self._policy.max_reply_bytes
        is_too_large = turn.reply.exceeds(limit)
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
            self.interrupt(turn, "misfit", str(misfit))
            return
        except NoReplacement:
            self.end(turn, "failed", "The reply was interrupted, and generating it again gave nothing.")
            return
        self.attempt = None
        self._meter.cut(turn, "cut")
        if calls or event.finish.reason == "paused":
            self._calls.plan(turn, r.Planned(self._clock.now, calls, attempt.limit, unmetered))
            return
        if self._policy.source == "model":
            self._writer.output(turn, turn.codec.step_end())
        self._calls.forget_requests()
        self._closing.close(turn, "completed", attempt.finish_reason or event.finish.reason, unmetered)

    def _failed(self, attempt: Attempt, event: e.Failed) -> None:
        turn = attempt.turn
        self._meter.cut(turn, "failed" if event.kind in ("transient", "permanent") else "refused")
        if event.kind == "transient":
            self.interrupt(turn, "error", event.reason, event.retry_after, event.detail)
        elif event.kind == "misfit" and attempt.plan.strategy:
            self.interrupt(turn, "misfit", event.reason, detail=event.detail)
        elif event.kind in ("too-long", "content"):
            self.interrupt(turn, "refusal", event.reason, detail=event.detail)
            error = self.fitting.refused(turn, event)
            if error:
                self.end(turn, "failed", error)
        else:
            self.end(turn, "failed", event.reason, event.detail)

    def check_for_stall(self) -> None:
        if self.attempt is None:
            return
        turn = self.attempt.turn
        timeout = self._policy.stall_timeout
        if self._calls.running:
            self.watchdog.hear()  # it waits for us
        runs_its_own_tool = self._policy.source == "producer" and turn.reply.awaits_result
        patience = max(timeout, OWN_TOOL_TIMEOUT) if runs_its_own_tool else timeout
        if self.watchdog.has_stalled(patience, recheck=timeout):
            self.interrupt(turn, "stall", f"nothing arrived for {patience:g} seconds.")

    # Giving an attempt up

    def interrupt(
        self,
        turn: Turn,
        cause: r.Cause,
        reason: str = "",
        retry_after: float | None = None,
        detail: ProviderDetail | None = None,
    ) -> None:
        self.drop("cut", stalled=cause == "stall")
        self._writer.write(r.Interrupted(self._clock.now, cause, reason, retry_after, detail))
        self._gate.emit(c.TurnRecovering(turn.id, cause))

    def end(self, turn: Turn, outcome: r.TurnOutcome, reason: str = "", detail: ProviderDetail | None = None) -> None:
        self.drop("stopped" if outcome == "stopped" else "cut", abandon=turn.cursor)
        self._closing.close(turn, outcome, reason, {}, detail)

    def drop(self, outcome: r.RequestOutcome, abandon: Json | None = None, *, stalled: bool = False) -> None:
        attempt = self.attempt
        self.attempt = None
        never_started = bool(self._gate.revoke(c.StartAttempt))
        if abandon or (attempt and not never_started):
            self._gate.emit(c.CancelAttempt(attempt.id if attempt else "", abandon, stalled))
        never_started |= self.fitting.cancel()
        turn = self._state.active
        if turn and not turn.foreign:
            self._meter.cut(turn, "unsent" if never_started else outcome)
        self._calls.forget_requests()

    def close_lost_requests(self, turn: Turn) -> None:
        """For those that a process which is gone left open outside any attempt, such as a summary's."""
        self._meter.cut(turn, "cut")
