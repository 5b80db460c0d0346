"""All of a conversation's viewers, sockets and streams alike, as the conversation sees them."""

from collections.abc import Sequence

from perdure.core import events as e
from perdure.core.clock import Clock
from perdure.core.gate import Gate
from perdure.core.inputs import Input
from perdure.core.state.fold import State
from perdure.core.viewers.audience import Audience
from perdure.core.viewers.broadcast import Broadcast
from perdure.core.viewers.handshake import Handshake
from perdure.core.viewers.streams import Streams
from perdure.core.writer import Applied


class Viewers:
    def __init__(self, agent: str, conversation: str, state: State, gate: Gate, clock: Clock) -> None:
        self._audience = Audience(state, gate, clock)
        self._handshake = Handshake(agent, conversation, state, clock, self._audience)
        self._broadcast = Broadcast(conversation, state, self._audience, self._handshake)
        self._streams = Streams(conversation, state, gate)

    def __bool__(self) -> bool:
        return bool(self._audience.sockets or self._streams.viewers)

    def handle(self, event: e.ViewerEvent) -> Input | None:
        """Returns the input that a frame holds."""
        match event:
            case e.FrameReceived():
                return self._handshake.receive(event)
            case e.SocketOpened():
                if not self._audience.sockets:
                    self._broadcast.start()
                self._handshake.open(event)
            case e.StreamOpened():
                self._streams.open(event)
            case e.ViewerLeft():
                self._remove(event.viewer)
        return None

    def hear(self, applied: Sequence[Applied]) -> None:
        """Tell everyone what has been applied to the state since they last heard."""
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

    def _remove(self, viewer: int) -> None:
        self._audience.remove(viewer)
        self._streams.leave(viewer)
