"""Takes a turn's tool calls through the scheduler and the ledger, so that each gets exactly one result.

The ledger is what is stored, and the scheduler is what this process is doing about it. `enrol` fills the scheduler from
the ledger, both after a step is planned and after a takeover. A call's start is written before its `RunTool` is given,
so a call with a start and no result may have taken effect. It runs again only if it is idempotent.

A producer's side effects come one by one, through `request`. Each holds a ticket, on which the producer waits. So
do a tool's inner steps, which run in that tool's slot.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from perdure.core.clock import Clock
from perdure.core.commands import CancelTool, OutcomeUnknown, RunTool, SettleEffect
from perdure.core.gate import Gate
from perdure.core.inputs import Answer, Report
from perdure.core.policy import Policy
from perdure.core.scheduler import Scheduler, after_interruption
from perdure.core.state import records as r
from perdure.core.state.ledger import Entry
from perdure.core.state.records import Call, CallKey, Result
from perdure.core.state.turn import Turn
from perdure.core.text import Json
from perdure.core.turn import children, repeats, results
from perdure.core.turn.outbox import Outbox
from perdure.core.turn.results import not_run, result_chunks, result_of, unknown
from perdure.core.writer import Writer


class Calls:
    def __init__(self, writer: Writer, gate: Gate, clock: Clock, policy: Policy, outbox: Outbox) -> None:
        self._writer = writer
        self._state = writer.state
        self._gate = gate
        self._clock = clock
        self._outbox = outbox
        self._wait_timeout = policy.wait_timeout
        self._patience = policy.stall_timeout
        self._source = policy.source
        self._scheduler: Scheduler[CallKey] = Scheduler(on_error=policy.on_tool_error)
        self._tickets: dict[CallKey, int] = {}
        self._enrolled = False
        self._planned_here: tuple[str, int] | None = None
        """The turn and the step that this process planned last."""
        self._starved_since: float | None = None

    @property
    def running(self) -> bool:
        """Whether this process is at work on a call."""
        return any(not self._entry(key).deferred for key in self._scheduler.running)

    @property
    def idle(self) -> bool:
        """Whether every open call, if there is any, waits for an answer."""
        return self._enrolled and self._all_running_wait and not self._scheduler.has_work_to_start

    @property
    def _all_running_wait(self) -> bool:
        return all(self._entry(key).waits for key in self._scheduler.running)

    def is_running(self, key: CallKey) -> bool:
        return key in self._scheduler.running

    # Starting

    def take_over(self) -> None:
        self._enrolled = False

    def set_limit(self, limit: int | None) -> None:
        self._scheduler.set_limit(limit)

    def plan(self, turn: Turn, planned: r.Planned) -> None:
        calls = [self._with_time_limit(call) for call in repeats.matched(turn, planned.calls)]
        self._writer.write(replace(planned, calls=calls))
        for entry in list(turn.ledger.open.values()):
            if entry.awaits_a_person:
                self._outbox.expire(entry, entry.call.wait_timeout)
        for call in calls:
            if call.approval and call.runner != "producer":  # a producer has written its own request
                self._writer.output(turn, turn.codec.approval_request(call.id, call.approval))
        self._planned_here = (turn.id, turn.ledger.steps)
        self._enrolled = False

    def _with_time_limit(self, call: Call) -> Call:
        return replace(call, wait_timeout=call.wait_timeout or self._wait_timeout)

    def run(self, turn: Turn) -> None:
        """Start every call that may start."""
        if not self._enrolled:
            self._enrolled = True
            self._enrol(turn)
        keys = self._scheduler.start()
        while keys:
            for key in keys:
                self._start(turn.ledger.entries[key])
            keys = self._scheduler.start()
        self._watch_for_starvation()

    def request(self, turn: Turn, ticket: int, call: Call) -> None:
        """A producer asks for a side effect. If it asked before a crash, it gets the recorded result."""
        earlier = turn.ledger.effect_like(call)
        outcome = earlier.outcome if earlier else None
        if earlier is None or outcome is None or outcome.kind == "not-run":
            self._request_afresh(turn, ticket, call)
        elif outcome.kind == "unknown" and call.reconcilable and earlier.key not in self._scheduler.lingering:
            self._tickets[earlier.key] = ticket
            self._reconcile(earlier)
        else:
            self._gate.emit(SettleEffect(ticket, outcome))

    def request_within(self, key: CallKey, ticket: int, call: Call) -> None:
        """A running call asks for an inner step."""
        if key in self._scheduler.running:
            self.request(self._state.turns[key.turn], ticket, replace(call, within=self._entry(key).idempotency_key))
        else:
            self._gate.emit(SettleEffect(ticket, not_run("The call is over.")))

    def _request_afresh(self, turn: Turn, ticket: int, call: Call) -> None:
        [call] = repeats.matched(turn, [call])
        self._writer.write(r.EffectRequested(self._clock.now, call))
        entry = next(reversed(turn.ledger.entries.values()))
        self._tickets[entry.key] = ticket
        may_run = call.idempotent or not entry.follows_cut_run
        if may_run and call.within:
            self._scheduler.restore(entry.key)
            self._start(entry)
        elif may_run:
            self._scheduler.add(entry.key)
        elif call.reconcilable:
            self._reconcile(entry)
        else:
            self._settle(entry, unknown())

    def _enrol(self, turn: Turn) -> None:
        """Schedule the turn's open calls: those just planned, or those that another process left."""
        self._scheduler.set_limit(turn.limit)
        cut = []
        for entry in list(turn.ledger.open.values()):
            if entry.key in self._scheduler or entry.call.runner != "server":
                continue
            if entry.is_effect:  # it runs again only if the producer asks again
                is_unknown = entry.starts and not entry.call.idempotent
                self._settle(entry, unknown() if is_unknown else not_run(results.INTERRUPTED))
            elif entry.deferred:
                self._scheduler.restore(entry.key)
            elif entry.starts:
                self._scheduler.restore(entry.key)
                cut.append(entry)
            else:
                self._scheduler.add(entry.key, gated=entry.awaits_decision)
        for entry in cut:
            fate = after_interruption(idempotent=entry.call.idempotent, reconcilable=entry.call.reconcilable)
            if fate == "unknown":
                self.finish(entry, unknown())
            else:
                self._run(entry, reconcile=fate == "reconcile")

    def _start(self, entry: Entry) -> None:
        if entry.call.invalid:
            self.finish(entry, Result("error", error=entry.call.invalid))
        elif entry.call.inherits is not None:
            self.finish(entry, self._state.turns[entry.key.turn].submitted.inherited[entry.call.inherits].result)
        elif self._source == "producer" and not entry.is_effect:  # a model planned it, before a deploy
            self.finish(entry, not_run(results.AGENT_CHANGED))
        elif entry.call.name in self._state.barred:
            self.finish(entry, not_run(results.BARRED))
        else:
            self._run(entry)

    def _reconcile(self, entry: Entry) -> None:
        self._scheduler.restore(entry.key)
        self._run(entry, reconcile=True)

    def _run(self, entry: Entry, *, reconcile: bool = False) -> None:
        key = entry.key
        run = RunTool(
            key=key,
            call=entry.call,
            idempotency_key=entry.idempotency_key,
            turn=self._state.turns[key.turn].submitted,
            reconcile=reconcile,
            ticket=self._tickets.get(key),
            inherited=not entry.is_effect and (key.turn, key.step) != self._planned_here,
            started_before=entry.starts > 0,
        )
        self._writer.write(r.CallStarted(key, self._clock.now, reconcile))
        self._gate.emit(run)

    def _watch_for_starvation(self) -> None:
        """Work that timed out keeps its slot until it really ends. The calls behind it do not wait for ever."""
        now = self._clock.now
        is_starved = self._all_running_wait and self._scheduler.has_work_to_start  # all that could has been started
        if not is_starved:
            self._starved_since = None
            return
        if self._starved_since is None:
            self._starved_since = now
        deadline = self._starved_since + self._patience
        if now < deadline:
            self._clock.wake(deadline)
        else:
            self._starved_since = None
            self._skip(self._scheduler.skip_queued(), results.STARVED)

    # Results

    def preliminary(self, key: CallKey, output: object) -> None:
        if key in self._scheduler.running and key.step:
            call = self._entry(key).call
            turn = self._state.turns[key.turn]
            self._writer.output(turn, turn.codec.output(call.id, call.name, output, preliminary=True))

    def emitted(self, key: CallKey, part: Json) -> None:
        """A tool that runs again after a crash emits the same again, which is shown once."""
        if key in self._scheduler.running:
            turn = self._state.turns[key.turn]
            if not turn.reply.draft().has_whole(part):
                self._writer.output(turn, turn.codec.part(part))

    def free(self, key: CallKey) -> None:
        """The work on a call has ended, after the call was given its result."""
        self._scheduler.free(key)

    def ended(self, key: CallKey, report: Report, *, final: bool) -> None:
        is_the_cancelled_run = key in self._scheduler.lingering and not report.is_definite
        if key in self._scheduler.running and not is_the_cancelled_run:
            entry = self._entry(key)
            self.finish(entry, result_of(entry, report), lingers=not final)
        elif final:
            self._scheduler.free(key)
            self.late(key, report)

    def late(self, key: CallKey, report: Report) -> None:
        """Record, once, what really became of a call that nobody here is waiting for."""
        turn = self._state.turns.get(key.turn)
        entry = turn.ledger.entries.get(key) if turn else None
        if turn is None or entry is None or not entry.starts or entry.late or not report.is_definite:
            return
        result = result_of(entry, report)
        if key in self._scheduler.running and not entry.deferred:  # it is being run again, or reconciled
            self._gate.emit(CancelTool(key))
            self.finish(entry, result, lingers=True)
        elif key in self._scheduler.running:
            self.finish(entry, result)
        elif entry.result is None:
            self._settle(entry, result)
            if result.kind == "error" and self._scheduler.stops_on_error:
                self._skip([other.key for other in turn.ledger.open.values() if _is_queued(other)], results.SKIPPED)
        elif entry.result.kind != "ok":
            self._writer.write(r.CallSettled(key, self._clock.now, result))

    def answer(self, turn: Turn, answers: Iterable[Answer], caller: object) -> bool:
        """Take the first answer to each question, and return whether there was any."""
        asked = {entry.call.id: entry for entry in turn.ledger.open.values() if entry.call.id}
        asked |= {entry.call.approval: entry for entry in turn.ledger.open.values() if entry.call.approval}
        head = self._state.head
        for answer in answers:
            entry = asked.get(answer.to)
            if entry is None:
                continue
            if answer.approved is not None and entry.awaits_decision:
                self._decide(turn, entry, answer.approved, answer.reason, caller)
                self._pass_on(turn, entry, answer, caller)
            elif answer.approved is None and entry.awaits_output:
                result = Result("ok", answer.output) if answer.error is None else Result("error", error=answer.error)
                self._settle(entry, result)
                self._pass_on(turn, entry, answer, caller)
        return self._state.head > head

    def _pass_on(self, turn: Turn, entry: Entry, answer: Answer, caller: object) -> None:
        if entry.call.relay:
            child = children.address(turn.ledger.entries[entry.call.relay.via])
            self._outbox.send(children.passed_on(entry, answer, caller), child)

    def _decide(self, turn: Turn, entry: Entry, approved: bool, reason: str | None, caller: object) -> None:
        self._writer.write(r.Decided(entry.key, self._clock.now, approved, caller))
        self._writer.output(turn, turn.codec.approval_response(entry.call.id, entry.call.approval, approved, reason))
        self._outbox.call_off_expiry(entry)
        if approved:
            self._scheduler.approve(entry.key)
        else:
            self._scheduler.discard(entry.key)
            self._settle(entry, Result("denied"))

    def finish(self, entry: Entry, result: Result, *, lingers: bool = False) -> None:
        """Give a call that has started its result. An inner step's failure is for its tool to deal with."""
        if entry.key not in self._scheduler.running:  # it was deferred, and has not been enrolled since a takeover
            self._scheduler.restore(entry.key)
        failed = result.kind != "ok" and not entry.call.within
        skipped = self._scheduler.finish(entry.key, failed=failed, lingers=lingers)
        self._settle(entry, result)
        self._skip(skipped, results.SKIPPED)

    def drop(self, entry: Entry, result: Result) -> None:
        """Give a call that has not started here its result."""
        self._scheduler.discard(entry.key)
        self._settle(entry, result)

    def _skip(self, keys: Iterable[CallKey], why: str) -> None:
        for key in keys:
            self.drop(self._entry(key), not_run(why))

    def _settle(self, entry: Entry, result: Result) -> None:
        key = entry.key
        self._outbox.call_off_expiry(entry)
        if entry.child and not entry.child_has_ended:
            self._dismiss_child(entry)
        is_still_unknown = entry.result is not None and result.kind == "unknown"
        if not is_still_unknown:
            # A planned call's output is stored in its chunk, and then in the message.
            stored = result if entry.is_effect else replace(result, output=None)
            self._writer.write(r.CallSettled(key, self._clock.now, stored))
            if result.kind == "unknown" and not entry.call.relay:
                self._gate.emit(OutcomeUnknown(key, entry.call.name))
        if not entry.is_effect:
            turn = self._state.turns[key.turn]
            self._writer.output(turn, result_chunks(turn.codec, entry.call.id, entry.call.name, result))
        elif key in self._tickets:
            self._gate.emit(SettleEffect(self._tickets.pop(key), result))

    def _dismiss_child(self, entry: Entry) -> None:
        self._outbox.send(children.stop(entry), children.address(entry))
        for relay in self._state.turns[entry.key.turn].ledger.relays_of(entry.key).values():
            if relay.result is None:
                self.drop(relay, unknown("was stopped") if relay.approved else not_run(results.UNFINISHED))

    def _entry(self, key: CallKey) -> Entry:
        return self._state.turns[key.turn].ledger.entries[key]

    # Ending

    def forget_requests(self) -> None:
        """The producer is gone. Its running side effects finish and are recorded; the queued ones never start."""
        self._skip([key for key in self._tickets if key not in self._scheduler.running], results.INTERRUPTED)

    def cancel(self) -> set[CallKey]:
        """Stop all work, and return the calls that never ran, as their first start was still waiting for its commit."""
        cancelled, _ = self._scheduler.stop()
        self._starved_since = None
        revoked = {run.key: run for run in self._gate.revoke(RunTool)}
        for key in revoked:  # also a reconciliation that the call's own result has overtaken
            self._scheduler.free(key)
        for key in cancelled:
            if self._entry(key).deferred:
                self._scheduler.free(key)
            elif key not in revoked:
                self._gate.emit(CancelTool(key))
        return {key for key, run in revoked.items() if not run.reconcile}

    def settle_all(self, turn: Turn, *, spare_commits: bool = False) -> None:
        """The turn is ending, so every open call gets its result now, unless it may be committing and is spared."""
        unstarted = self.cancel()
        for entry in list(turn.ledger.open.values()):
            if entry.result:  # a relayed call, which has gone with its child
                continue
            if spare_commits and entry.may_be_committing:
                continue
            never_ran = not entry.starts or (entry.key in unstarted and not entry.call.idempotent)
            if entry.awaits_output:
                self._settle(entry, not_run(results.UNANSWERED))
            elif never_ran:
                self._settle(entry, not_run(results.UNFINISHED))
            else:
                self._settle(entry, result_of(entry, Report("cancelled")))
        self._tickets = {key: ticket for key, ticket in self._tickets.items() if key in turn.ledger.open}

    def ask_about_commits(self, turn: Turn) -> None:
        """Have each call that a stop has spared find out whether its write stands."""
        for entry in turn.ledger.open.values():
            if entry.key not in self._scheduler.running:
                self._reconcile(entry)


def _is_queued(entry: Entry) -> bool:
    return entry.call.runner == "server" and not entry.starts
