"""A conversation's open sockets, and what is on its way to them: live chunks, held-back ends and the message list."""

from bisect import insort
from collections.abc import Collection, Iterable
from math import inf
from typing import NamedTuple, TypeAlias

from perdure.core.clock import Clock
from perdure.core.codecs.codec import Chunk
from perdure.core.commands import Send
from perdure.core.gate import Gate
from perdure.core.inputs import Submit
from perdure.core.state.fold import State
from perdure.core.state.turn import Run, Turn
from perdure.core.text import dumps, loads
from perdure.core.viewers.sockets import Live, Socket, SocketState
from perdure.core.viewers.tabs import may_withhold, without_loans
from perdure.core.wire import cloudflare as f

SETTLE = 0.1
"""A tab applies chunks asynchronously, so a list right behind an end overtakes them."""
CATCH_UP = 0.5
"""A tab that gets a replay and its end between two renders keeps showing the error of its lost connection."""
CONFIRMED_BYTES_A_SECOND = 10_000
"""The larger a reply, the longer a tab must have given no answer before the reply is sent to it again."""

_ListForm: TypeAlias = tuple[int | None, bool, bool]
"""Its limit, whether it has a snapshot, and whether it lacks the calls that are on loan."""


class _HeldEnd(NamedTuple):
    due: float
    viewer: int
    frame: bytes


class Audience:
    def __init__(self, state: State, gate: Gate, clock: Clock) -> None:
        self._state = state
        self._gate = gate
        self._clock = clock
        self.sockets: dict[int, Socket] = {}
        self._live: dict[bytes, tuple[int, ...]] | None = None
        self._ends: list[_HeldEnd] = []
        self._list_at: float | None = None

    def add(self, socket: Socket) -> None:
        self.sockets[socket.viewer] = socket

    def remove(self, viewer: int) -> None:
        if self.sockets.pop(viewer, None):
            self._live = None

    def move(self, socket: Socket, state: SocketState) -> None:
        socket.enter(state)
        self._live = None

    @property
    def live(self) -> dict[bytes, tuple[int, ...]]:
        """The sockets that get the current run live, by the head of their frames."""
        if self._live is None:
            groups: dict[bytes, list[int]] = {}
            for viewer, socket in self.sockets.items():
                if isinstance(socket.state, Live):
                    groups.setdefault(socket.state.head, []).append(viewer)
            self._live = {head: tuple(viewers) for head, viewers in groups.items()}
        return self._live

    def reads_snapshots(self, socket: Socket) -> bool:
        """Whether it learns the history from chunks, and not from the list's UI messages."""
        return socket.vocabulary == self._state.codec.name and self._state.codec.has_snapshots

    def tick(self) -> None:
        self.send_ends(self._clock.now)
        if self._list_at is not None and self._clock.now < self._list_at:
            self._clock.wake(self._list_at)

    # Frames

    def send(self, viewers: Iterable[int], frames: list[bytes]) -> None:
        viewers = tuple(viewers)
        if viewers and frames:
            self._gate.emit(Send(viewers, frames))

    def tell(self, viewers: Iterable[int], type: str, **members: object) -> None:
        self.send(viewers, [f.notice(type, **members)])

    def tell_recovering(self, viewers: Iterable[int], recovering: bool) -> None:
        latest = self._state.latest
        self.tell(viewers, "chat_recovering", recovering=recovering, id=latest.run.request if latest else None)

    def send_chunks(self, viewers: Collection[int], head: bytes, chunks: Iterable[Chunk]) -> None:
        if viewers:
            self.send(viewers, f.chunks(head, map(dumps, chunks)))

    def send_reply(self, turn: Turn, start: int, stop: int) -> None:
        """Send a stretch of the reply to the live sockets."""
        pieces, lines = turn.reply.encoded(start, stop)
        if not may_withhold(turn, pieces):
            self.send_live(lines)
            return
        for head, viewers in self.live.items():
            for viewer in viewers:
                self.send_chunks([viewer], head, self.sockets[viewer].tab.chunks(turn, (chunk for _, chunk in pieces)))

    def send_live(self, lines: list[bytes]) -> None:
        for head, viewers in self.live.items():
            self._gate.emit(Send(viewers, f.chunks(head, lines)))

    # Ends

    def end(self, sockets: Iterable[Socket], frame: bytes) -> None:
        """Send a run's last frame, later to those that have only just had its replay."""
        ready = []
        for socket in sockets:
            socket.copy.note_end(self._clock.now)
            due = socket.acked_at + CATCH_UP
            if due <= self._clock.now:
                ready.append(socket.viewer)
            else:
                insort(self._ends, _HeldEnd(due, socket.viewer, frame))
                self._clock.wake(due)
        self.send(ready, [frame])

    def send_ends(self, until: float = inf) -> None:
        while self._ends and self._ends[0].due <= until:
            end = self._ends.pop(0)
            self.send([end.viewer], [end.frame])
        if self._ends:
            self._clock.wake(self._ends[0].due)

    # The list

    def send_list(self, viewers: Iterable[int], *, connect: bool = False, without: Turn | None = None) -> None:
        """With `without`, that turn's reply is left out, since its chunks are about to follow from the start."""
        state = self._state
        queued = state.queued_messages()
        alike: dict[_ListForm, list[int]] = {}
        for viewer in viewers:
            socket = self.sockets[viewer]
            socket.copy.note_list(has_queued=bool(queued))
            # The run of an unfinished turn brings a snapshot of its own.
            has_snapshot = state.active is None and self.reads_snapshots(socket)
            is_denied = state.active is not None and socket.tab.is_denied(state.active.run)
            if state.active and not self.reads_snapshots(socket):
                socket.tab.note_told(state.active.run)
            alike.setdefault((socket.copy.limit, has_snapshot, is_denied), []).append(viewer)
        for (limit, has_snapshot, is_denied), group in alike.items():
            bodies = self._listed(without, limit)
            if is_denied and state.active:
                bodies = without_loans(state.active, bodies)
            snapshot = state.codec.snapshot([*map(loads, bodies), *queued]) if has_snapshot else None
            self.send(group, [f.message_list(bodies, queued, connect=connect, snapshot=snapshot)])

    def _listed(self, without: Turn | None, limit: int | None) -> list[bytes]:
        state = self._state
        transcript = state.transcript
        start = max(len(transcript) - limit, transcript.held_from) if limit else 0
        run = state.streaming
        would_be_replayed_twice = run is not None and bool(run.turn.reply.unsettled)
        bodies = state.messages(reply=not would_be_replayed_twice and without is not state.active, start=start)
        position = transcript.position(without.id) if without else None
        if position is not None and position >= start:
            del bodies[position - start]
        return bodies

    def send_message(self, socket: Socket, turn: Turn) -> None:
        """Replace the socket's copy of a reply."""
        socket.copy.note_reply()
        message = self._state.reply_of(turn)
        if message:
            self.send([socket.viewer], [f.message_updated(socket.tab.message(turn, message))])

    def note_send(self, turn: str, seq: int) -> None:
        """A turn has been submitted in the row `seq`, perhaps by one of these sockets."""
        for socket in self.sockets.values():
            submit = socket.requests.unanswered.get(turn)
            if isinstance(submit, Submit):
                socket.copy.note_send(submit, seq, self._clock.now)

    def list_now(self, new_turn: str | None = None) -> None:
        """If a `new_turn` is all that has changed, the tab that asked for it may need no list."""
        for socket in self.sockets.values():
            if new_turn is None or not socket.copy.has_question(new_turn):
                socket.copy.fall_behind()
        self._list_at = self._clock.now

    def list_after_ends(self, sockets: Iterable[Socket]) -> None:
        for socket in sockets:
            socket.copy.fall_behind()
        self._list_when_settled()

    def correct_after_ends(self, sockets: Iterable[Socket], run: Run) -> None:
        """Bring tabs to what is stored now that a run has ended, by its reply alone where that will do."""
        reply_will_do = self._is_shown_last(run)
        for socket in sockets:
            if not (reply_will_do and socket.copy.has_reply(run.turn)):
                socket.copy.fall_behind()
            elif not _is_about_to_decide(socket, run):
                socket.copy.owe_reply(run.turn)
        self._list_when_settled()

    def confirm_later(self, socket: Socket, turn: Turn) -> None:
        """A tab shows its own answer already. One message confirms all that it gives in a row, however many."""
        socket.copy.owe_reply(turn)
        copies = [other.copy for other in self.sockets.values()]
        others_wait = any(copy.is_stale or (copy.to_correct and copy is not socket.copy) for copy in copies)
        if self._list_at is None or not others_wait:
            self._list_when_settled(turn.reply.size / CONFIRMED_BYTES_A_SECOND)

    def _is_shown_last(self, run: Run) -> bool:
        """Whether a tab that got a run's chunks is sure to hold its reply, and in the right place.

        A tab drops an empty reply, and may drop the chunks of one that it stopped or that failed.
        """
        turn = run.turn
        transcript = self._state.transcript
        if run.ending is None or run.ending.outcome not in ("completed", "waiting"):
            return False
        return turn is self._state.active or transcript.position(turn.id) == len(transcript) - 1

    def _list_when_settled(self, further: float = 0.0) -> None:
        last_end = self._ends[-1].due if self._ends else self._clock.now
        self._list_at = last_end + SETTLE + further
        self._clock.wake(self._list_at)

    def cancel_list(self) -> None:
        self._list_at = None

    def send_list_if_due(self, without: Turn | None = None) -> None:
        """This waits for the end of an event, so that one list covers all its changes."""
        if self._list_at is None or self._clock.now < self._list_at:
            return
        self._list_at = None
        self.send_ends()
        stale = [viewer for viewer, socket in self.sockets.items() if socket.copy.is_stale]
        if stale:
            self.send_list(stale, without=without)
        for socket in self.sockets.values():
            if socket.copy.to_correct:
                self.send_message(socket, socket.copy.to_correct)


def _is_about_to_decide(socket: Socket, run: Run) -> bool:
    """Whether it has read the whole reply as its own stream, and is asked for an approval.

    Its copy is right. Ours could cross its decision and undo it, and no continuation would then apply.
    """
    asks_for_approval = any(entry.awaits_decision for entry in run.turn.ledger.open.values())
    return asks_for_approval and not run.resumed and run.request in socket.requests.made
