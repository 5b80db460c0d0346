"""One conversation: events in, commands out.

Any process may hold a conversation and serve its viewers from the log. Only the one that has `Acquired` it acts on
inputs and runs turns.
"""

from collections.abc import Sequence
from typing import assert_never

import msgspec

from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.inputs import Input, LateResult
from perdure.core.journal import Journal
from perdure.core.policy import Policy
from perdure.core.state.fold import State
from perdure.core.state.records import Submitted
from perdure.core.text import dumps
from perdure.core.turn.admission import Admission
from perdure.core.turn.lifecycle import Driver
from perdure.core.viewers.handshake import Handshake
from perdure.core.viewers.streams import Streams

_decode_input = msgspec.json.Decoder(Input).decode


class Conversation:
    def __init__(self, agent: str, name: str, policy: Policy | None = None) -> None:
        self.agent = agent
        self.name = name
        self.policy = policy or Policy()
        self._forget()

    def _forget(self) -> None:
        self.owned = False
        self.state = State(self.policy.codec)
        self._journal = journal = Journal(self.state)
        self._driver = Driver(journal, self.policy)
        self._admission = Admission(journal, self.policy, self._driver)
        self._sockets = Handshake(self.agent, self.name, journal)
        self._streams = Streams(self.name, journal)
        journal.observers = (self._sockets, self._streams)

    @property
    def head(self) -> int:
        """The `seq` of the last row that was written or learned."""
        return self._journal.head

    @property
    def committed(self) -> int:
        """What `state` shows may be told to a client once this reaches the `head` at which it was read."""
        return self._journal.committed

    @property
    def busy(self) -> bool:
        """Whether dropping this object would lose work or leave a viewer or an input unanswered."""
        working = self.owned and (self.state.status == "running" or self.committed < self.head)
        return bool(working or self._sockets.viewers or self._streams.viewers or self._journal.awaited)

    def awaits(self, input_id: str) -> bool:
        """Whether an input that came through here is still on its way."""
        return input_id in self._journal.awaited or any(input.id == input_id for input in self._journal.unstored())

    def standing(self, submitted: Submitted) -> c.StartAttempt:
        """A turn as an attempt would find it now, for an adapter that must choose its settings before a tool runs."""
        turn = self.state.turns[submitted.turn]
        draft, history = turn.reply.draft(), self.state.messages(reply=False)
        return c.StartAttempt("", submitted, turn.attempts, "step", history, draft.message(turn.id), draft.partial())

    def messages(self) -> list[bytes]:
        """The history for a client that loads the page. A reply that is still streaming comes by replay instead."""
        state = self.state
        return state.messages(reply=state.streaming is None) + [dumps(message) for message in state.queued_messages()]

    def resumable(self) -> str | None:
        """The request to replay to a client that asks to resume and does not say what it holds."""
        turn = self.state.active or self.state.latest
        return turn.run.request if turn and turn.whole else None

    def handle(self, event: e.Event) -> list[c.Command]:
        journal, driver = self._journal, self._driver
        journal.now = event.now
        # Two events make up nearly all the traffic, so they skip the `match`.
        if type(event) is e.Committed:
            if driver.attempt:
                driver.attempt.heard = event.now
            return journal.confirm(event.seq)
        if type(event) is e.Produced:
            driver.produced(event)
            if driver.attempt:
                return journal.flush()
        elif isinstance(event, e.Fenced):
            return self._fenced()
        else:
            assert not isinstance(event, e.Committed | e.Produced)
            self._dispatch(event)
        if driver.draining:
            self._hand_over(force=isinstance(event, e.Drain) and event.force)
        elif self.owned:
            driver.advance()
        self._sockets.flush()
        return journal.flush()

    def _dispatch(self, event: e.ColdEvent) -> None:
        journal, driver = self._journal, self._driver
        match event:
            case e.FrameReceived():
                if input := self._sockets.receive(event):
                    self._ask(input)
            case e.Asked():
                self._ask(event.input)
            case e.Prepared():
                driver.prepared(event)
            case e.Finished():
                driver.finished(event)
            case e.Failed():
                driver.failed(event)
            case e.Tick():
                journal.woken()
                self._sockets.tick()
                if self.owned:
                    driver.tick()
            case e.SocketOpened():
                self._sockets.open(event)
            case e.StreamOpened():
                self._streams.open(event)
            case e.ViewerLeft():
                self._sockets.leave(event.viewer)
                self._streams.leave(event.viewer)
            case e.Learned():
                assert not self.owned, "an owner that finds rows it did not write has been fenced"
                journal.learn(event.rows)
            case e.Acquired():
                journal.learn(event.rows)
                self.owned = True
                cut = driver.under_way
                self._take_mail(event.inbox)  # first, as it may hold a stop or a tool's result
                driver.take_over(cut)
            case e.Posted():
                self._take_mail(event.inbox)
            case e.Drain():
                driver.draining = True
            case e.RecoveryChosen():
                driver.recovery_chosen(event)
            case e.EffectWanted():
                driver.effect_wanted(event)
            case e.ToolYielded():
                driver.calls.preliminary(event.key, event.output)
            case e.ToolEnded():
                self._tool_ended(event)
            case _:
                assert_never(event)

    def _ask(self, input: Input) -> None:
        journal = self._journal
        if self.owned:
            journal.awaited.add(input.id)
            self._admission.admit(input)
            journal.safeguard(input)
        elif receipt := self.state.receipts.get(input.id):
            journal.awaited.discard(input.id)
            journal.emit(c.Acknowledge(receipt))
        else:
            journal.awaited.add(input.id)
            journal.emit(c.Route(input))

    def _take_mail(self, inbox: Sequence[bytes]) -> None:
        for body in inbox if self.owned else ():
            input = _decode_input(body)
            self._admission.admit(input)
            self._journal.consume(input.id)

    def _tool_ended(self, event: e.ToolEnded) -> None:
        key = event.key
        late = LateResult(f"{key.turn}/{key.step}/{key.position}", key, event.report)
        definite = event.report.kind in ("ok", "error")
        if self.owned:
            self._driver.calls.ended(key, event.report, final=event.final)
            if definite:
                self._journal.safeguard(late)
        elif definite:
            self._ask(late)

    def _hand_over(self, *, force: bool) -> None:
        if self.owned and self._driver.hand_over(force=force):
            self.owned = False
            self._journal.emit(c.Release())
        if not self.owned:
            for close in self._dismiss():
                self._journal.emit(close)

    def _dismiss(self) -> list[c.Close]:
        viewers = [*self._sockets.viewers, *self._streams.viewers]
        self._sockets.viewers.clear()
        self._streams.viewers.clear()
        return [c.Close(viewer, "restart") for viewer in viewers]

    def _fenced(self) -> list[c.Command]:
        """Drop all that is uncommitted. Running tools finish, and their results go to the new owner."""
        journal, attempt = self._journal, self._driver.attempt
        commands: list[c.Command] = [c.CancelAttempt(attempt.id)] if attempt else []
        commands += journal.revoke(lambda command: isinstance(command, c.CancelAttempt))
        held = journal.revoke(lambda command: isinstance(command, c.Close))
        commands += [c.Close(close.viewer, "restart") for close in held if isinstance(close, c.Close)]
        commands += self._dismiss()
        held = journal.revoke(lambda command: isinstance(command, c.Acknowledge))
        unacknowledged = {ack.receipt.input for ack in held if isinstance(ack, c.Acknowledge)}
        inputs = journal.unstored()
        self._forget()
        self._journal.awaited = journal.awaited | unacknowledged | {input.id for input in inputs}
        return commands + [c.Route(input) for input in inputs]
