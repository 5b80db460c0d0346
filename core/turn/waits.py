"""Calls that have left this process: to the outside world, or to a sub-agent. No task waits for them.

A tool *defers* its call in place of returning. The call keeps its slot, and gets its result from an input, which any
node may take. A turn whose open calls all wait in this way pauses, as it does for a person.

Any wait can have a time limit. That is a debt to this conversation, which is called off when the answer comes.
"""

from perdure.core import events as e
from perdure.core import inputs as i
from perdure.core.clock import Clock
from perdure.core.codecs.draft import parsed
from perdure.core.commands import Watch
from perdure.core.context.trims import RELAY_MARK
from perdure.core.gate import Gate
from perdure.core.state import records as r
from perdure.core.state.ledger import Entry
from perdure.core.state.turn import Run, Turn
from perdure.core.turn import children, results
from perdure.core.turn.calls import Calls
from perdure.core.turn.from_model import whole_call
from perdure.core.turn.outbox import Outbox
from perdure.core.writer import Writer

NOT_ANSWERED = "Not run: nobody answered in time."
CLIENT_SILENT = "The client did not answer this call in time. It may have run."


class Waits:
    def __init__(self, own: r.Address, writer: Writer, gate: Gate, clock: Clock, calls: Calls, outbox: Outbox) -> None:
        self._own = own
        self._writer = writer
        self._state = writer.state
        self._gate = gate
        self._clock = clock
        self._calls = calls
        self._outbox = outbox
        self._watched_run: Run | None = None
        self._watched = 0
        """How much of the ledger's `set_to_work` has been dealt with in that run."""

    def defer(self, event: e.ToolDeferred) -> None:
        turn = self._state.active
        if turn is None or not self._calls.is_running(event.key):
            self._calls.free(event.key)
            return
        entry = turn.ledger.entries[event.key]
        objection = children.objection(turn) if event.child else None
        if objection:
            self._calls.finish(entry, results.not_run(objection))
            return
        self._writer.write(r.Deferred(event.key, self._clock.now, event.child, event.harmless))
        self._outbox.expire(entry, event.timeout or entry.call.wait_timeout)
        if event.child:
            task = children.start(self._own, turn, entry, event.task, event.trace)
            self._outbox.send(task, children.address(entry))

    def watch(self) -> None:
        """Have the progress of each child that is at work shown, for as long as the run streams."""
        run = self._state.streaming
        if run is None or not run.turn.ledger.children:
            return
        ledger = run.turn.ledger
        start = self._watched if run is self._watched_run else 0
        self._watched_run = run
        self._watched = len(ledger.set_to_work)
        for key in dict.fromkeys(ledger.set_to_work[start:]):
            if self.watches(key):
                self._gate.emit(Watch(key, children.address(ledger.entries[key])))

    def watches(self, key: r.CallKey) -> bool:
        run = self._state.streaming
        entry = run.turn.ledger.open.get(key) if run else None
        return entry is not None and not entry.waits

    # Inputs

    def resolve(self, resolve: i.Resolve) -> bool:
        """Returns whether a call took the result. It may come before the tool has returned, or after a crash."""
        turn = self._state.active or self._state.latest
        entries = turn.ledger.entries.values() if turn else ()
        entry = next((entry for entry in entries if entry.call.id == resolve.call and entry.starts), None)
        if turn is None or entry is None or entry.child or entry.call.runner != "server":
            return False
        if entry.result is None and turn is self._state.active:
            self._calls.finish(entry, results.result_of(entry, resolve.report))
            self._go_on(turn, resolve.id)
            return True
        if entry.outcome and entry.outcome.kind == "unknown":
            self._calls.late(entry.key, resolve.report)
            return True
        return False

    def expire(self, expire: i.Expire) -> None:
        turn = self._state.active
        entry = turn.ledger.open.get(expire.key) if turn else None
        if turn is None or entry is None:
            return
        if entry.deferred:
            self._calls.finish(entry, results.result_of(entry, i.Report("timeout")))
        elif entry.awaits_a_person:
            self._calls.drop(entry, results.not_run(NOT_ANSWERED if entry.awaits_decision else CLIENT_SILENT))
        self._go_on(turn, expire.id)

    def lend(self, borrow: i.Borrow) -> None:
        turn = self._state.active
        if turn is None or turn.foreign or turn.run.request != borrow.request:
            return
        now = self._clock.now
        loan = turn.run.loan
        if loan and loan.tab != borrow.tab and now < loan.until:
            return
        since = loan.since if loan and loan.tab == borrow.tab else now
        self._writer.write(r.Lent(borrow.tab, since, now + borrow.seconds, borrow.is_stream))

    def hear(self, news: i.ChildNews) -> None:
        """A child's usage counts even if its call has been settled since, or erased."""
        turn = self._state.turns.get(news.key.turn)
        entry = turn.ledger.entries.get(news.key) if turn else None
        if entry and news.number <= entry.news:
            return
        self._writer.write(r.ChildHeard(news.key, self._clock.now, news.number, news.report is None, news.requests))
        if turn is None or entry is None:
            return
        if turn is not self._state.active or entry.result:
            if news.report:
                self._calls.late(entry.key, news.report)
            return
        self._update_relays(turn, entry, news)
        if news.report:
            self._calls.finish(entry, results.result_of(entry, news.report))
        self._go_on(turn, news.id)

    def _update_relays(self, turn: Turn, entry: Entry, news: i.ChildNews) -> None:
        relays = turn.ledger.relays_of(entry.key)
        for id, relay in relays.items():
            if relay.result is None and id in news.results:
                self._calls.drop(relay, news.results[id])
        for asked in news.asks:
            if asked.id not in relays:
                self._relay(turn, entry, children.relayed(entry, asked))

    def _relay(self, turn: Turn, entry: Entry, call: r.Call) -> None:
        codec = turn.codec
        self._writer.write(r.Relayed(self._clock.now, call))
        mark = {RELAY_MARK: {"parentCallId": entry.call.id}}
        chunks = whole_call(codec, call.id, call.name, parsed(call.arguments), turn.id, mark)
        if call.approval:
            chunks += codec.approval_request(call.id, call.approval)
        self._writer.output(turn, chunks)

    def _go_on(self, turn: Turn, request: str) -> None:
        """No client asked for this run, so it goes by the id of the input that began it."""
        if turn.phase == "paused" and not turn.ledger.awaits_a_person:
            self._writer.write(r.Resumed(request, self._clock.now))
