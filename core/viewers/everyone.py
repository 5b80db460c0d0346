"""All of a conversation's viewers, sockets and streams alike, as the conversation sees them."""

from collections.abc import Sequence

from perdure.core import events as e
from perdure.core.clock import Clock
from perdure.core.commands import Close
from perdure.core.gate import Gate
from perdure.core.inputs import Input
from perdure.core.state.fold import State
from perdure.core.state.records import Rewritten
from perdure.core.viewers.audience import Audience
from perdure.core.viewers.broadcast import Broadcast
from perdure.core.viewers.handshake import Handshake
from perdure.core.viewers.loans import Loans
from perdure.core.viewers.streams import Streams
from perdure.core.viewers.users import Users
from perdure.core.writer import Applied


class Viewers:
    def __init__(self, agent: str, conversation: str, state: State, gate: Gate, clock: Clock) -> None:
        self._state = state
        self._gate = gate
        self._users = Users(state)
        self.loans = Loans(state, clock)
        self._audience = Audience(state, gate, clock)
        self._handshake = Handshake(agent, conversation, state, clock, self._audience, self.loans)
        self._broadcast = Broadcast(conversation, state, self._audience, self._handshake)
        self._streams = Streams(conversation, state, gate, self.loans)

    def __bool__(self) -> bool:
        return bool(self._audience.sockets or self._streams.viewers)

    def handle(self, event: e.ViewerEvent) -> Input | None:
        """Returns the input that a frame holds."""
        if isinstance(event, e.SocketOpened | e.StreamOpened) and not self._users.enter(event):
            self._send_away([event.viewer])
            return None
        match event:
            case e.FrameReceived():
                input = self._handshake.receive(event)
                return self._users.signed(event.viewer, input) if input else None
            case e.SocketOpened():
                if not self._audience.sockets:
                    self._broadcast.start()
                self._handshake.open(event)
            case e.StreamOpened():
                self._streams.open(event)
            case e.ViewerLeft():
                self.loans.leave(event.viewer, for_good=event.for_good)
                self._remove(event.viewer)
        return None

    def hear(self, applied: Sequence[Applied]) -> None:
        """Tell everyone what has been applied to the state since they last heard."""
        if applied:
            self._send_away(self._users.strangers())
            if self._lacks_the_new_branch(applied):
                self._send_away(self.dismiss())
        if self._audience.sockets:
            self._broadcast.hear(applied)
        if self._streams.viewers:
            self._streams.hear()

    def tick(self) -> None:
        self._audience.tick()
        self._handshake.tick()

    def end_event(self) -> None:
        self._audience.send_list_if_due()

    def dismiss(self) -> list[int]:
        """Forget every viewer, and return their numbers."""
        viewers = [*self._audience.sockets, *self._streams.viewers]
        for viewer in viewers:
            self._remove(viewer)
        return viewers

    def _lacks_the_new_branch(self, applied: Sequence[Applied]) -> bool:
        """Another node may go back to messages that this one never loaded. Viewers that return have them recalled."""
        held_from = self._state.transcript.held_from
        if not held_from:
            return False
        rewrites = [change.record for change in applied if isinstance(change.record, Rewritten)]
        leaves_no_list = bool(self._audience.sockets) and any(rewrite.keep <= held_from for rewrite in rewrites)
        return leaves_no_list or any(rewrite.rejoined for rewrite in rewrites)

    def _send_away(self, viewers: list[int]) -> None:
        for viewer in viewers:
            self._remove(viewer)
            self._gate.emit(Close(viewer, "restart"))

    def _remove(self, viewer: int) -> None:
        self._users.leave(viewer)
        self.loans.leave(viewer)
        self._audience.remove(viewer)
        self._streams.leave(viewer)
