"""One conversation: events in, commands out.

Any process may hold a conversation and serve its viewers from the log. Only the one that has `Acquired` it acts on
inputs and runs turns. Every event goes through the same four steps:

1. It is applied. Whatever it writes changes the state at once.
2. The owner starts whatever the state now calls for.
3. The viewers hear what has changed.
4. The rows that were written leave as one `Append`. The other commands wait at the gate until that is committed.
"""

from collections.abc import Iterable, Sequence
from typing import assert_never

from msgspec.structs import replace

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core import needs
from perdure.core.backlog import Ask, Backlog, Mail, TakeOver
from perdure.core.clock import Clock
from perdure.core.context.view import view_of
from perdure.core.gate import Gate
from perdure.core.inputs import Input, LateResult, Submit, Unreadable, parse_input
from perdure.core.log import Row
from perdure.core.policy import Policy
from perdure.core.receipts import Receipts
from perdure.core.state import records as r
from perdure.core.state.fold import State
from perdure.core.state.output_rows import joined
from perdure.core.state.pages import Page
from perdure.core.state.transcript import Bodies
from perdure.core.turn.admission import Admission, changes_nothing
from perdure.core.turn.handover import Handover
from perdure.core.turn.lifecycle import Lifecycle
from perdure.core.viewers.everyone import Viewers
from perdure.core.writer import Writer


class Conversation:
    def __init__(self, agent: str, name: str, policy: Policy | None = None) -> None:
        self.agent = agent
        self.name = name
        self.policy = policy or Policy()
        self._start_afresh()

    def _start_afresh(self, awaited: Iterable[str] = ()) -> None:
        self.owned = False
        self.state = State(self.policy.codec)
        self._clock = Clock()
        self._gate = Gate()
        self._writer = Writer(self.state)
        self._receipts = Receipts(self.state, self._gate, awaited)
        self._backlog = Backlog(self.state, self._gate)
        self._lifecycle = Lifecycle((self.agent, self.name), self._writer, self._gate, self._clock, self.policy)
        self._generation = self._lifecycle.generation
        self._admission = Admission(self._writer, self._clock, self.policy, self._lifecycle)
        self._handover = Handover(self.state, self._gate, self._clock, self._lifecycle)
        self._viewers = Viewers(self.agent, self.name, self.state, self._gate, self._clock)

    def close(self) -> None:
        """Forget the conversation, and free its memory now. A turn and its runs would wait for the collector."""
        for turn in self.state.turns.values():
            turn.runs.clear()
        self._start_afresh()

    # Reading

    @property
    def head(self) -> int:
        """The `seq` of the last row that was written or learned."""
        return self.state.head

    @property
    def committed(self) -> int:
        """What `state` shows may be told to a client once this reaches the `head` at which it was read."""
        return self._gate.committed

    @property
    def behind(self) -> bool:
        """Whether something that a client asked waits for a `Recalled`."""
        return bool(self._backlog.items)

    @property
    def busy(self) -> bool:
        """Whether dropping this object would lose work or leave a viewer or an input unanswered."""
        has_work = self.state.status == "running" or self._lifecycle.outbox.trying
        is_storing = self.committed < self.head  # also once it has been given up, and is no longer owned
        is_waiting = self._receipts.awaited or self.behind or self._handover.is_offering
        return bool((self.owned and has_work) or is_storing or self._viewers or is_waiting)

    def awaits(self, input_id: str) -> bool:
        """Whether an input that came through here is still on its way."""
        return self._receipts.is_on_its_way(input_id)

    def ignores(self, input: Input) -> bool:
        """Whether an input would change nothing, so that it need not be asked or stored. The log must be up to date."""
        if self._receipts.awaited or self.behind:
            return False
        return changes_nothing(self.state, input)

    def watches(self, key: r.CallKey) -> bool:
        return self.owned and self._lifecycle.waits.watches(key)

    def standing(self, submitted: r.Submitted) -> c.StartAttempt:
        """A turn as an attempt would find it now, for an adapter that must choose its settings before a tool runs."""
        turn = self.state.turns[submitted.turn]
        draft = turn.reply.draft()
        reply = draft.message(turn.id)
        return c.StartAttempt(
            attempt="",
            turn=submitted,
            number=turn.attempts,
            action="step",
            history=Bodies(self.state.transcript) if self.policy.reads_history else None,
            reply=reply,
            partial=draft.partial(),
            view=view_of(self.state, turn, reply),
            step=max(1, turn.ledger.steps),
        )

    def messages(self) -> list[bytes]:
        """The history for a client that loads the page. It needs `needs.branch`."""
        return Page().read(self.state)

    def resumable(self) -> str | None:
        """The request to replay to a client that asks to resume and does not say what it holds."""
        turn = self.state.to_follow
        return turn.run.request if turn and turn.whole else None

    # Events

    def handle(self, event: e.Event) -> list[c.Command]:
        self._clock.set(event.now)
        # Two events make up nearly all the traffic, and neither calls for anything new while its attempt goes on.
        if type(event) is e.Committed:
            return self._committed(event.seq)
        if type(event) is e.Produced:
            self._generation.report(event)
            if self._generation.attempt:
                self._tell_viewers()
                return self._commands()
        elif isinstance(event, e.Fenced):
            return self._fenced()
        else:
            self._apply(event)
        self._work_off_backlog()
        if self.owned:
            self._go_on()
        self._borrow()
        self._tell_viewers()
        self._viewers.end_event()
        if self._handover.draining and not self.owned:
            self._dismiss_viewers()
        return self._commands()

    def _apply(self, event: e.Event) -> None:
        lifecycle = self._lifecycle
        match event:
            case e.FrameReceived() | e.SocketOpened() | e.StreamOpened() | e.ViewerLeft():
                self._backlog.add(event)
            case e.Asked():
                self._backlog.add(self._expect(event.input))
            case e.Prepared() | e.Finished() | e.Failed() | e.EffectWanted() | e.KeptAlive():
                self._generation.report(event)
            case e.Summarised() | e.RequestBegan() | e.RequestEnded() | e.SaveWanted():
                self._generation.report(event)
            case e.Tick():
                self._tick()
            case e.Learned():
                assert not self.owned, "an owner that finds rows it did not write has been fenced"
                self._learn(event.rows)
            case e.Acquired():
                self._acquire(event)
            case e.Posted():
                self._take_mail(event.inbox)
            case e.Recalled():
                self._backlog.recalled(event.recall)
                self.state.restore(event.recall, event.rows, event.marks)
            case e.Drain():
                self._handover.drain(event)
            case e.RecoveryChosen():
                lifecycle.recovery_chosen(event)
            case e.ToolYielded():
                lifecycle.calls.preliminary(event.key, event.output)
            case e.Traced():
                if self.owned and self.state.active and self.state.active.id == event.turn:
                    self._writer.write(r.Traced(event.trace))
            case e.ToolEmitted():
                lifecycle.calls.emitted(event.key, event.part)
            case e.InnerCallWanted():
                lifecycle.calls.request_within(event.key, event.ticket, event.call)
            case e.ToolDeferred():
                lifecycle.waits.defer(event)
            case e.ToolEnded():
                self._tool_ended(event)
            case e.Delivered():
                lifecycle.outbox.delivered(event, owned=self.owned)
            case e.Committed() | e.Produced() | e.Fenced():
                raise AssertionError("`handle` deals with these itself")
            case _:
                assert_never(event)

    def _committed(self, seq: int) -> list[c.Command]:
        self._generation.watchdog.before_commit()
        self._receipts.confirm(seq)
        return self._gate.confirm(seq)

    def _tick(self) -> None:
        self._clock.ring()
        self._viewers.tick()
        if self.owned:
            self._lifecycle.tick()

    def _tool_ended(self, event: e.ToolEnded) -> None:
        """A definite result must reach the log, even if this process has lost the conversation or is about to."""
        key = event.key
        late = LateResult(f"{key.turn}/{key.step}/{key.position}", key, event.report)
        if self.owned:
            self._generation.tool_ended(event)
        if not event.report.is_definite:
            return
        if self.owned and not needs.turn(self.state, key.turn):
            self._receipts.safeguard(late)
        else:
            self._backlog.add(self._expect(late))

    # The log

    def _learn(self, rows: Iterable[Row]) -> None:
        base = self.state.base
        for row in joined(rows, after=self.state.head):
            record = self._writer.learn(row)
            self._gate.confirm(row.seq)
            if self.state.base > base:
                self._dismiss_viewers()  # they came when the log was empty, and the history is no longer all here
            if isinstance(record, r.Paused | r.Ended):
                self._tell_viewers()  # now, as its chunks are forgotten a few turns on
            if self._receipts.awaited:
                self._receipts.acknowledge()

    def _acquire(self, event: e.Acquired) -> None:
        self._learn(event.rows)
        self.owned = True
        self._writer.become_owner()
        self._handover.acquired()
        cut = self._lifecycle.under_way
        self._take_mail(event.inbox)
        self._backlog.add(TakeOver(cut))

    def _go_on(self) -> None:
        """Start whatever the state calls for, or give the conversation up."""
        if not self._handover.draining and not self._backlog.holds_takeover:
            self._handover.fail_if_unwanted()
            self._advance()
        release = self._handover.release()
        if release:
            self.owned = False
            self._gate.emit(release)
            self._work_off_backlog()

    def _advance(self) -> None:
        history = self._lifecycle.advance()
        if history:
            self._backlog.recall(history)
        owed_turn = self._lifecycle.outbox.advance()
        if owed_turn:
            self._backlog.recall(owed_turn)

    # Inputs

    def _expect(self, input: Input) -> Ask:
        self._receipts.expect(input)
        if isinstance(input, Submit) and not input.vocabulary:
            input = replace(input, vocabulary=self.policy.codec.name)
        return Ask(input)

    def _borrow(self) -> None:
        """This comes before the viewers hear, so that on the owner the tab that asked gets its call with no delay."""
        borrow = self._viewers.loans.next_request()
        while borrow:
            self._backlog.add(self._expect(borrow))
            self._work_off_backlog()
            borrow = self._viewers.loans.next_request()

    def _take_mail(self, inbox: Sequence[bytes]) -> None:
        for body in inbox if self.owned else ():
            self._backlog.add(Mail(parse_input(body)))

    def _work_off_backlog(self) -> None:
        while True:
            item = self._backlog.take(owned=self.owned)
            match item:
                case None:
                    return
                case Ask():
                    self._ask(item.input)
                case Mail() if self.owned:
                    self._admission.admit(item.input)
                    self._writer.consume(item.input.id)
                    self._receipts.acknowledge()
                    if isinstance(item.input, Unreadable):
                        self._handover.could_not_read_an_input()
                case TakeOver() if self.owned:
                    self._lifecycle.take_over(item.cut)
                case Mail() | TakeOver():
                    pass  # both are now the next owner's
                case _:
                    self._tell_viewers()  # the handshake relies on the live sockets being up to date
                    input = self._viewers.handle(item)
                    if input:
                        self._backlog.add_first(self._expect(input))

    def _ask(self, input: Input) -> None:
        if self.owned:
            self._admission.admit(input)
            self._receipts.safeguard(input)
        elif input.id not in self.state.receipts:
            self._gate.emit(c.Route(input))
        self._receipts.acknowledge()

    # The end of an event

    def _tell_viewers(self) -> None:
        self._viewers.hear(self._writer.take_applied())

    def _dismiss_viewers(self) -> None:
        for viewer in self._viewers.dismiss():
            self._gate.emit(c.Close(viewer, "restart"))

    def _commands(self) -> list[c.Command]:
        commands = self._gate.end_event(self.state.head)
        append = self._writer.take_append()
        if append:
            commands.insert(0, append)
        wake = self._clock.end_event()
        if wake:
            commands.append(wake)
        return commands

    def _fenced(self) -> list[c.Command]:
        """Drop all that is uncommitted. Running tools finish, and their results go to the new owner."""
        gate = self._gate
        attempt = self._generation.attempt
        waiting = self._backlog.items
        commands: list[c.Command] = [c.CancelAttempt(attempt.id)] if attempt else []
        commands += gate.revoke(c.CancelAttempt)
        viewers = [close.viewer for close in gate.revoke(c.Close)] + self._viewers.dismiss()
        viewers += [item.viewer for item in waiting if isinstance(item, e.SocketOpened | e.StreamOpened)]
        commands += [c.Close(viewer, "restart") for viewer in viewers]
        inputs = self._receipts.unstored() + [route.input for route in gate.revoke(c.Route)]
        inputs += [item.input for item in waiting if isinstance(item, Ask)]
        unacknowledged = [ack.receipt.input for ack in gate.revoke(c.Acknowledge)]
        self._start_afresh([*self._receipts.awaited, *unacknowledged, *(input.id for input in inputs)])
        return commands + [c.Route(input) for input in inputs]
