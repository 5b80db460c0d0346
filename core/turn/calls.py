"""Takes a turn's tool calls through the scheduler and the ledger, so that each gets exactly one result."""

from collections.abc import Iterable

import msgspec

from perdure.core.codecs.codec import Chunk, Codec
from perdure.core.codecs.draft import parsed, tool_name
from perdure.core.commands import CancelTool, OutcomeUnknown, RunTool, SettleEffect
from perdure.core.inputs import Answer, Report
from perdure.core.journal import Journal
from perdure.core.policy import Policy
from perdure.core.scheduler import Scheduler, after_interruption
from perdure.core.state import records as r
from perdure.core.state.fold import Turn
from perdure.core.state.ledger import Entry
from perdure.core.state.records import Call, CallKey, Result
from perdure.core.turn.from_model import whole_call
from perdure.core.turn.from_producer import INTERRUPTED

UNKNOWN = (
    "The outcome of this call is unknown: it {how}, and may or may not have taken effect. "
    "Do not call this tool again. Tell the user, and ask them how to go on."
)
BARRED = (
    "Not run: an earlier call of this tool has an unknown outcome, so it is refused until the user's next message. "
    "Ask the user how to go on."
)
SKIPPED = "Not run, because an earlier call failed."
STARVED = "Not run, because an earlier call that timed out is still at work."
UNFINISHED = "Not run: the turn ended first."
UNANSWERED = "The turn ended before the client answered this call. It may have run."


def result_chunks(codec: Codec, id: str, name: str, result: Result) -> list[Chunk]:
    if result.kind == "ok":
        return codec.output(id, name, result.output)
    return codec.output_denied(id, name) if result.kind == "denied" else codec.output_error(id, name, result.error)


class Calls:
    def __init__(self, journal: Journal, policy: Policy) -> None:
        self._journal = journal
        self._state = journal.state
        self._codec = policy.codec
        self.scheduler: Scheduler[CallKey] = Scheduler(on_error=policy.on_tool_error)
        self._tickets: dict[CallKey, int] = {}

    # Starting

    def enrol(self, turn: Turn) -> None:
        """Schedule the turn's open calls: those just planned, or those that another process left."""
        self.scheduler.limit = turn.limit
        cut = []
        for entry in list(turn.ledger.open.values()):
            if entry.key in self.scheduler or entry.call.runner != "server":
                continue
            if not entry.key.step:  # a side effect runs again only if the producer asks again
                unknown = entry.started_at is not None and not entry.call.idempotent
                self._settle(entry, _unknown("was cut off") if unknown else Result("not-run", error=INTERRUPTED))
            elif entry.started_at is None:
                self.scheduler.add(entry.key, gated=entry.awaits_decision)
            else:
                self.scheduler.restore(entry.key)
                cut.append(entry)
        for entry in cut:
            fate = after_interruption(idempotent=entry.call.idempotent, reconcilable=entry.call.reconcilable)
            if fate == "unknown":
                self._finish(entry, _unknown("was cut off"))
            else:
                self._run(entry, reconcile=fate == "reconcile")

    def start(self, turn: Turn) -> None:
        while keys := self.scheduler.start():
            for key in keys:
                entry = turn.ledger.entries[key]
                if entry.call.invalid:
                    self._finish(entry, Result("error", error=entry.call.invalid))
                elif entry.call.name in self._state.barred:
                    self._finish(entry, Result("not-run", error=BARRED))
                else:
                    self._run(entry)

    def request(self, turn: Turn, ticket: int, call: Call) -> None:
        """A producer asks for a side effect. If it asked before a crash, it gets the recorded result."""
        entry = turn.ledger.effects.get((call.name, call.arguments, call.occurrence))
        result = (entry.late or entry.result) if entry else None
        if entry is None or result is None or result.kind == "not-run":
            self._journal.write(r.EffectRequested(self._journal.now, call))
            key = next(reversed(turn.ledger.entries))
            self._tickets[key] = ticket
            self.scheduler.add(key)
        elif result.kind == "unknown" and call.reconcilable and entry.key not in self.scheduler.lingering:
            self._tickets[entry.key] = ticket
            self.scheduler.restore(entry.key)
            self._run(entry, reconcile=True)
        else:
            self._journal.emit(SettleEffect(ticket, result))

    def _run(self, entry: Entry, *, reconcile: bool = False) -> None:
        key, submitted = entry.key, self._state.turns[entry.key.turn].submitted
        self._journal.write(r.CallStarted(key, self._journal.now, reconcile))
        self._journal.emit(
            RunTool(key, entry.call, entry.idempotency_key, submitted, reconcile, self._tickets.get(key))
        )

    # Results

    def preliminary(self, key: CallKey, output: object) -> None:
        if key in self.scheduler.running and key.step:
            turn = self._state.turns[key.turn]
            call = turn.ledger.entries[key].call
            self._journal.output(turn, self._codec.output(call.id, call.name, output, preliminary=True))

    def ended(self, key: CallKey, report: Report, *, final: bool) -> None:
        if key in self.scheduler.running:
            entry = self._state.turns[key.turn].ledger.entries[key]
            self._finish(entry, _result(entry.call, report), lingers=not final)
        elif final:
            self.scheduler.free(key)
            self.late(key, report)

    def late(self, key: CallKey, report: Report) -> None:
        """Record, once, what really became of a call that nobody here is waiting for."""
        turn = self._state.turns.get(key.turn)
        entry = turn.ledger.entries.get(key) if turn else None
        if entry is None or entry.started_at is None or entry.late or report.kind not in ("ok", "error"):
            return
        if key in self.scheduler.running:  # it is being run again, or reconciled
            self._journal.emit(CancelTool(key))
            self._finish(entry, _result(entry.call, report), lingers=True)
        elif entry.result is None:
            failed = report.kind == "error" and self.scheduler.stops_on_error
            self._settle(entry, _result(entry.call, report))
            if failed and turn:
                self._skip([e.key for e in turn.ledger.open.values() if _is_queued(e)], SKIPPED)
        elif entry.result.kind != "ok":
            self._journal.write(r.CallSettled(key, self._journal.now, _result(entry.call, report)))

    def answer(self, turn: Turn, answers: Iterable[Answer], caller: object) -> bool:
        """Take the first answer to each question, and return whether there was any."""
        pending = {
            id: entry for entry in turn.ledger.open.values() for id in (entry.call.id, entry.call.approval) if id
        }
        head = self._journal.head
        for answer in answers:
            entry = pending.get(answer.to)
            if entry and answer.approved is not None and entry.awaits_decision:
                self._decide(turn, entry, answer.approved, answer.reason, caller)
            elif entry and answer.approved is None and entry.awaits_output:
                failed = answer.error is not None
                self._settle(
                    entry, Result("error", error=answer.error or "") if failed else Result("ok", answer.output)
                )
        return self._journal.head > head

    def _decide(self, turn: Turn, entry: Entry, approved: bool, reason: str | None, caller: object) -> None:
        self._journal.write(r.Decided(entry.key, self._journal.now, approved, caller))
        self._journal.output(turn, self._codec.approval_response(entry.call.id, entry.call.approval, approved, reason))
        if approved:
            self.scheduler.approve(entry.key)
        else:
            self.scheduler.discard(entry.key)
            self._settle(entry, Result("denied"))

    def _finish(self, entry: Entry, result: Result, *, lingers: bool = False) -> None:
        skipped = self.scheduler.finish(entry.key, failed=result.kind != "ok", lingers=lingers)
        self._settle(entry, result)
        self._skip(skipped, SKIPPED)

    def _skip(self, keys: Iterable[CallKey], why: str) -> None:
        for key in keys:
            self.scheduler.discard(key)
            self._settle(self._state.turns[key.turn].ledger.entries[key], Result("not-run", error=why))

    def _settle(self, entry: Entry, result: Result) -> None:
        journal, key, call = self._journal, entry.key, entry.call
        if entry.result is None or result.kind != "unknown":
            # A planned call's output is stored in its chunk, and then in the message.
            stored = msgspec.structs.replace(result, output=None) if key.step else result
            journal.write(r.CallSettled(key, journal.now, stored))
            if result.kind == "unknown":
                journal.emit(OutcomeUnknown(key, call.name))
        if key.step:
            journal.output(self._state.turns[key.turn], result_chunks(self._codec, call.id, call.name, result))
        elif key in self._tickets:
            journal.emit(SettleEffect(self._tickets.pop(key), result))

    # Ending

    def give_up_on_queue(self) -> None:
        self._skip(self.scheduler.skip_queued(), STARVED)

    def forget_requests(self) -> None:
        """The producer is gone. Its running side effects finish and are recorded; the queued ones never start."""
        self._skip([key for key in self._tickets if key not in self.scheduler.running], INTERRUPTED)

    def cancel(self) -> set[CallKey]:
        """Stop all work, and return the calls whose start was still waiting for its commit."""
        cancelled, _ = self.scheduler.stop()
        revoked = self._journal.revoke(lambda command: isinstance(command, RunTool))
        unstarted = {command.key for command in revoked if isinstance(command, RunTool)}
        for key in cancelled:
            if key in unstarted:
                self.scheduler.free(key)
            else:
                self._journal.emit(CancelTool(key))
        return {command.key for command in revoked if isinstance(command, RunTool) and not command.reconcile}

    def settle_all(self, turn: Turn) -> None:
        """The turn is ending, so every open call gets its result now."""
        unstarted = self.cancel()
        for entry in list(turn.ledger.open.values()):
            if entry.awaits_output:
                self._settle(entry, Result("not-run", error=UNANSWERED))
            elif entry.started_at is None or (entry.key in unstarted and not entry.call.idempotent):
                self._settle(entry, Result("not-run", error=UNFINISHED))
            else:
                self._settle(entry, _result(entry.call, Report("cancelled")))
        self._tickets.clear()


def unshown_effects(turn: Turn) -> dict[str, tuple[Call, Result]]:
    """A producer's side effects that have an outcome, which the reply does not show yet."""
    reply = turn.reply
    return {
        entry.call.id: (entry.call, result)
        for entry in turn.ledger.effects.values()
        if entry.call.id
        and (result := entry.late or entry.result)
        and result.kind != "not-run"
        and (entry.call.id in reply.unsettled or (entry.call.id not in reply.calls and not _was_written_off(entry)))
    }


def _was_written_off(entry: Entry) -> bool:
    """An idempotent call that was cut may have left the reply with its step. A late result must not bring it back
    without that step's text: the producer gets the result when it asks again."""
    return entry.result is not None and entry.result.kind == "not-run"


def close_calls(turn: Turn, *, keep_approved: bool = False) -> list[Chunk]:
    """Chunks that give each call in the reply a result: the ledger's if it has one."""
    reply, codec, effects = turn.reply, turn.reply.codec, unshown_effects(turn)
    chunks: list[Chunk] = []
    for id in reply.unsettled:
        part = reply.draft().call(id)
        if part is None or (keep_approved and part["state"] == "approval-responded" and id not in effects):
            continue
        if ("tool", id) in reply.open_lanes:
            chunks += codec.call_end(id, tool_name(part), parsed(str(part.get("input", ""))))
        result = effects.pop(id)[1] if id in effects else Result("not-run", error=INTERRUPTED)
        chunks += result_chunks(codec, id, tool_name(part), result)
    for id, (call, result) in effects.items():
        chunks += whole_call(codec, id, call.name, parsed(call.arguments), turn.id)
        chunks += result_chunks(codec, id, call.name, result)
    return chunks


def _is_queued(entry: Entry) -> bool:
    return entry.call.runner == "server" and entry.started_at is None


def _unknown(how: str, detail: str = "") -> Result:
    return Result("unknown", error=UNKNOWN.format(how=how), detail=detail)


def _result(call: Call, report: Report) -> Result:
    match report.kind:
        case "ok" | "error":
            return Result(report.kind, report.output, report.error, report.detail)
        case "timeout" | "cancelled":
            how = "timed out" if report.kind == "timeout" else "was stopped"
            return Result("error", error=f"The call {how}.") if call.idempotent else _unknown(how)
        case "unknown" | "missing":
            return _unknown("was cut off", report.detail)
