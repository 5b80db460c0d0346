"""What each WebSocket viewer is told: offer, pending or none, then a replay and the live tail.

A socket gets a run's chunks in one of two ways. If it was listening when the run first showed anything, it gets them
all live. Otherwise it is offered the run and hears nothing of it until it acks; the replay and its place among the
live sockets are then settled in one step, so there is no gap and no overlap.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from attrs import Factory, define, frozen
from msgspec import Raw

from perdure.core import inputs as i
from perdure.core import records as r
from perdure.core.codecs.codec import Chunk, Ending
from perdure.core.commands import Send
from perdure.core.events import FrameReceived, SocketOpened
from perdure.core.journal import Journal
from perdure.core.replay import ending, named, replay, retraction
from perdure.core.reply import Piece
from perdure.core.state import Run, Turn, reply_message
from perdure.core.text import dumps
from perdure.core.wire import frames as f

GRACE = 0.25
"""How long a socket has to probe before it is offered a run unasked. Two offers would make some clients ack twice."""
SETTLE = 0.1
"""A tab applies chunks asynchronously. An end right behind a replay, or a list right behind an end, overtakes them."""
REMIND = 20.0
"""A tab gives up on a pending probe after 60 s of silence."""


@frozen
class _Greeting:
    until: float


@frozen
class _Pending:
    probe: f.Probe
    remind_at: float


@frozen
class _Offer:
    request: str
    probed: bool


@define
class _Socket:
    caller: Any
    vocabulary: str | None
    wait: _Greeting | _Pending | None = None
    offer: _Offer | None = None
    sent: dict[str, i.Input] = Factory(dict)
    """Its inputs that have no receipt yet."""
    own: set[str] = Factory(set)
    """Its requests that have not ended."""
    holds: Run | None = None
    """The resumed run whose earlier chunks it has, so that it needs only the rest."""
    attached: bool = False
    """Whether it reads the live run as a stream of its own, rather than watching."""
    acked_at: float = -SETTLE


class Handshake:
    def __init__(self, agent: str, conversation: str, journal: Journal) -> None:
        self._agent = agent
        self._conversation = conversation
        self._journal = journal
        self._state = journal.state
        self._codec = journal.state.codec
        self.viewers: dict[int, _Socket] = {}
        self._run: Run | None = None
        self._live: dict[bytes, tuple[int, ...]] = {}
        """The sockets that get `_run` live, by the head of their frames."""
        self._ends: list[tuple[float, int, bytes]] = []
        self._list_at: float | None = None
        self._recovering = False

    # Sockets

    def open(self, event: SocketOpened) -> None:
        if not self.viewers:
            self._run, self._live = self._showing(), {}
            self._recovering = bool(self._state.active and self._state.active.recovering)
        socket = self.viewers[event.viewer] = _Socket(event.caller, event.vocabulary)
        # A tab fetches the history only when it mounts, so a reconnect is its chance to learn what it missed.
        frames = [f.notice("identity", name=self._conversation, agent=self._agent), self._list(connect=True)]
        self._send([event.viewer], frames + [self._recovering_notice()] * self._recovering)
        if self._showing() or self._last_failure():
            self._greet(socket)

    def leave(self, viewer: int) -> None:
        if self.viewers.pop(viewer, None):
            self._go_quiet(viewer)

    def receive(self, event: FrameReceived) -> i.Input | None:
        """Answer a frame, or return the input that it holds."""
        viewer = event.viewer
        if (socket := self.viewers.get(viewer)) is None:
            return None
        match frame := f.parse_frame(event.data, event.id, socket.caller, self._codec.name, socket.vocabulary):
            case f.Probe():
                self._probe(viewer, socket, frame)
            case f.Ack():
                self._ack(viewer, socket, frame.request)
            case f.Rpc():
                self._send([viewer], [f.rpc_refusal(frame.id)])
            case f.Malformed(request=str(request)):
                self._send([viewer], [f.done(request, Ending("failed", frame.reason))])
            case f.Malformed():
                self._send([viewer], [f.notice("error", error=frame.reason)])
            case None:
                pass
            case _:
                socket.sent[frame.id] = frame
                if isinstance(frame, i.Submit | i.Respond) and frame.request:
                    socket.own.add(frame.request)
                return frame
        return None

    def tick(self) -> None:
        now = self._journal.now
        self._send_ends(now)
        for viewer, socket in self.viewers.items():
            match socket.wait:
                case _Greeting(until) | _Pending(remind_at=until) if now < until:
                    self._journal.wake(until)
                case _Greeting():
                    socket.wait = None
                    if run := self._showing() or self._last_failure():
                        self._offer(viewer, socket, run, None)
                case _Pending(probe):
                    socket.wait = None
                    self._answer(viewer, socket, probe)
        if self._list_at is not None:
            self._journal.wake(self._list_at) if now < self._list_at else self.flush()

    def flush(self) -> None:
        """Send the list if it is due. This waits for the end of an event, so that one list covers all its changes."""
        if self._list_at is not None and self._list_at <= self._journal.now:
            self._list_at = None
            self._send_ends(float("inf"))
            self._send(self.viewers, [self._list()])

    # Offers

    def _probe(self, viewer: int, socket: _Socket, probe: f.Probe) -> None:
        live = any(viewer in viewers for viewers in self._live.values())
        if live and (socket.attached or probe.id is None):
            self._send([viewer], [f.notice("stream_resume_none", probeId=probe.id)])  # it has the stream already
        elif socket.offer is None or probe.id is not None:  # otherwise the probe crossed our offer, which answers it
            self._go_quiet(viewer)
            socket.wait = None
            self._answer(viewer, socket, probe)

    def _answer(self, viewer: int, socket: _Socket, probe: f.Probe) -> None:
        state = self._state
        coming = state.streaming or next((turn.run for turn in state.queue if turn.phase == "queued"), None)
        ended = next((run for id in probe.requests if (run := state.runs.get(id)) and run.ending), None)
        applying = any(isinstance(input, i.Respond) and not input.request for input in socket.sent.values())
        if not applying and (run := self._showing()):
            self._offer(viewer, socket, run, probe)
        elif applying or coming:
            request = coming.request if coming else None
            if request and request not in probe.requests:
                probe = f.Probe(probe.id, [request, *probe.requests])  # so that it hears how that ends
            if socket.wait is None or not isinstance(socket.wait, _Pending) or socket.wait.probe != probe:
                socket.wait = _Pending(probe, self._journal.now + REMIND)
                self._journal.wake(socket.wait.remind_at)
                self._send([viewer], [f.notice("stream_pending", id=request, probeId=probe.id)])
        elif run := ended or (None if probe.requests else self._last_failure()):
            self._offer(viewer, socket, run, probe)
        else:
            socket.wait = None
            self._send([viewer], [f.notice("stream_resume_none", reason="idle", probeId=probe.id)])

    def _offer(self, viewer: int, socket: _Socket, run: Run, probe: f.Probe | None) -> None:
        socket.wait, socket.offer = None, _Offer(run.request, probe is not None)
        # A replay doubles the parts of a message that the tab holds with an unsettled call, so take that away first.
        frames = [self._list(reply=False)] if run.resumed and not run.ending and socket.holds is not run else []
        self._send(
            [viewer], [*frames, f.notice("stream_resuming", id=run.request, probeId=probe.id if probe else None)]
        )

    def _ack(self, viewer: int, socket: _Socket, request: str) -> None:
        if socket.offer is None or socket.offer.request != request:
            return
        probed, socket.offer, socket.acked_at = socket.offer.probed, None, self._journal.now
        if (run := self._state.runs.get(request)) is None:  # cleared since
            self._send([viewer], [f.done(request, Ending("stopped"), replay=True)])
            return
        turn, continues = run.turn, run.turn.id if socket.holds is run else None
        head = f.chunk_head(request, replay=True, continues=continues)
        needed = replay(self._state, run, "message" if continues else "unknown")
        name = named(self._conversation, run)
        # A tab would put an older reply after newer messages. The list has told it of a paused one.
        listed = run.ending and not continues and (turn is not self._state.latest or turn.phase != "ended")
        if needed is None or (not needed.snapshot and (listed or (run.ending and needed.start == needed.stop))):
            self._send([viewer], [self._list()])
        else:
            chunks = [*self._codec.begin(name), *needed.snapshot, *turn.reply.chunks(needed.start, needed.stop)]
            self._send_chunks([viewer], head, chunks + (self._codec.end(name, ending(run)) if run.ending else []))
        socket.holds = None
        if run.ending:
            self._end_later(viewer, f.done(request, run.ending, asked=turn.message_id, replay=True))
            self._list_later(2 * SETTLE)
        else:
            socket.attached = probed
            self._send([viewer], [f.replay_complete(head)])
            self._go_live(f.chunk_head(request, continues=continues), [viewer])

    # The log

    def on_output(self, turn: Turn, start: int, pieces: list[Piece], lines: list[bytes]) -> None:
        if not self.viewers:
            return
        if turn.phase == "paused":
            self._send(self.viewers, [f.notice("message_updated", message=Raw(dumps(reply_message(turn))))])
            return
        if self._recovering:
            self._announce(False)
        if self._run is None:
            if not lines:
                return
            self._show(turn.run, start)
        for head, viewers in self._live.items():
            self._journal.emit(Send(viewers, f.chunks(head, lines)))

    def on_record(self, record: r.Record) -> None:
        if not self.viewers:
            return
        state = self._state
        match record:
            case r.Submitted() | r.Began() | r.Rewritten():
                self._list_at = self._journal.now
            case r.Interrupted():
                self._announce(True)
            case r.Withdrawn():
                self._retract()
            case r.Resumed() if state.active:
                self._resume(state.active)
            case r.Paused() | r.Ended() if state.latest:
                if isinstance(record, r.Paused) or not state.latest.run.paused:
                    self._end(state.latest.run)
                self._list_later(2 * SETTLE if self._ends else SETTLE)
            case r.Passed():
                turn = state.turns[record.turn]
                self._end_own(turn.run.request, Ending(record.outcome), turn.message_id)
                self._list_at = self._journal.now
            case r.Receipt():
                self._receipt(record)
            case r.Cleared():
                self._send_ends(float("inf"))
                self._list_at = None
                others = [
                    v for v, s in self.viewers.items() if not any(isinstance(x, i.Clear) for x in s.sent.values())
                ]
                self._send(others, [f.notice("chat_clear")])
        if isinstance(record, r.Paused | r.Ended | r.Passed | r.Receipt):
            self._review()

    def _review(self) -> None:
        for viewer, socket in self.viewers.items():
            if isinstance(socket.wait, _Pending):
                self._answer(viewer, socket, socket.wait.probe)

    def _show(self, run: Run, offset: int) -> None:
        """The run has something to show, beyond `offset`. Sockets that are listening get it all live."""
        self.flush()
        self._send_ends(float("inf"))
        self._run = run
        listeners = []
        for viewer, socket in self.viewers.items():
            socket.attached = run.request in socket.own
            if socket.attached and isinstance(socket.wait, _Pending):
                self._send([viewer], [f.notice("stream_resume_none", probeId=socket.wait.probe.id)])
            if socket.attached or socket.wait is None:
                socket.wait, socket.holds = None, None
                listeners.append(viewer)
        head = f.chunk_head(run.request, continues=run.turn.id if run.resumed else None)
        needed = replay(self._state, run, "message") if run.resumed else None
        begin = self._codec.begin(named(self._conversation, run)) + (needed.snapshot if needed else [])
        self._send_chunks(listeners, head, begin + run.turn.reply.chunks(run.start, offset))
        self._go_live(head, listeners)
        self._review()

    def _resume(self, turn: Turn) -> None:
        self._list_at = None
        for socket in self.viewers.values():
            socket.holds = turn.run
            if socket.wait is None and any(isinstance(input, i.Respond) for input in socket.sent.values()):
                self._greet(socket)  # the tab that answered is about to probe
        self._show(turn.run, turn.reply.offset)

    def _retract(self) -> None:
        if (run := self._run) is None:
            return
        chunks = retraction(self._state)
        for head, viewers in list(self._live.items()):
            for viewer in viewers:
                socket = self.viewers[viewer]
                if chunks is not None and (socket.attached or self._codec.watchers_retract):
                    self._send_chunks([viewer], head, chunks)
                else:
                    self._go_quiet(viewer)
                    self._send([viewer], [f.detach(run.request)])
                    self._offer(viewer, socket, run, None)

    def _end(self, run: Run) -> None:
        self._announce(False)
        how, now = ending(run), self._journal.now
        if self._run is None and self._codec.snapshot([]) is not None:
            self._show(run, run.start)  # such a vocabulary needs a run's start even for an empty run
        chunks = self._codec.end(named(self._conversation, run), how)
        for head, viewers in self._live.items():
            self._send_chunks(viewers, head, chunks)
        done = f.done(run.request, how, asked=run.turn.message_id)
        told = []
        for viewer, socket in self.viewers.items():
            own = run.request in socket.own
            socket.own.discard(run.request)
            if (socket.wait and not own) or (socket.offer and socket.offer.request == run.request):
                continue  # it hears of the end through an offer
            self._end_later(viewer, done) if now < socket.acked_at + SETTLE else told.append(viewer)
        self._send(told, [done])
        self._run, self._live = None, {}

    def _receipt(self, receipt: r.Receipt) -> None:
        for viewer, socket in self.viewers.items():
            input = socket.sent.pop(receipt.input, None)
            if isinstance(input, i.SetMessages):
                self._list_at = self._journal.now  # it may have listed what the server refuses
            if not isinstance(input, i.Submit | i.Respond) or input.request not in socket.own:
                continue
            assert input.request
            run = self._state.runs.get(input.request)
            if run is None:
                failed = receipt.refusal in ("full", "invalid")
                asked = input.message["id"] if isinstance(input, i.Submit) and input.message else None
                self._end_own(input.request, Ending("failed" if failed else "skipped", receipt.reason), asked)
                self._send([viewer], [self._list()])
            elif run.ending or (run is self._run and not any(viewer in live for live in self._live.values())):
                socket.own.discard(input.request)  # a request sent twice attaches to the first
                self._offer(viewer, socket, run, None)

    def _end_own(self, request: str, how: Ending, asked: str | None) -> None:
        """End a request that never ran, for the sockets that sent it."""
        senders = [viewer for viewer, socket in self.viewers.items() if request in socket.own]
        for viewer in senders:
            self.viewers[viewer].own.discard(request)
        self._send(senders, [f.done(request, how, asked=asked)])

    # Small steps

    def _showing(self) -> Run | None:
        """The run in progress, once it has something to show."""
        run = self._state.streaming
        return run if run and (run.resumed or run.turn.reply.offset or run.turn.reply.revision) else None

    def _last_failure(self) -> Run | None:
        turn = self._state.latest
        return turn.run if turn and turn.run.ending and turn.run.ending.outcome == "failed" else None

    def _greet(self, socket: _Socket) -> None:
        socket.wait = _Greeting(self._journal.now + GRACE)
        self._journal.wake(socket.wait.until)

    def _go_live(self, head: bytes, viewers: Sequence[int]) -> None:
        if viewers:
            self._live[head] = (*self._live.get(head, ()), *viewers)

    def _go_quiet(self, viewer: int) -> None:
        live = ((head, tuple(other for other in viewers if other != viewer)) for head, viewers in self._live.items())
        self._live = {head: viewers for head, viewers in live if viewers}

    def _announce(self, recovering: bool) -> None:
        if recovering != self._recovering:
            self._recovering = recovering
            self._send(self.viewers, [self._recovering_notice()])

    def _recovering_notice(self) -> bytes:
        request = self._state.latest.run.request if self._state.latest else None
        return f.notice("chat_recovering", recovering=self._recovering, id=request)

    def _list(self, *, connect: bool = False, reply: bool = True) -> bytes:
        turn = self._state.active
        replayed_twice = turn is not None and turn.phase != "paused" and bool(turn.reply.unsettled)
        messages = self._state.messages(reply=reply and not replayed_twice)
        return f.message_list(messages, self._state.queued_messages(), connect=connect)

    def _list_later(self, delay: float) -> None:
        self._list_at = self._journal.now + delay
        self._journal.wake(self._list_at)

    def _end_later(self, viewer: int, frame: bytes) -> None:
        self._ends.append((self._journal.now + SETTLE, viewer, frame))
        self._journal.wake(self._journal.now + SETTLE)

    def _send_ends(self, until: float) -> None:
        while self._ends and self._ends[0][0] <= until:
            _, viewer, frame = self._ends.pop(0)
            self._send([viewer], [frame])
        if self._ends:
            self._journal.wake(self._ends[0][0])

    def _send_chunks(self, viewers: Sequence[int], head: bytes, chunks: Iterable[Chunk]) -> None:
        self._send(viewers, f.chunks(head, map(dumps, chunks)))

    def _send(self, viewers: Iterable[int], frames: list[bytes]) -> None:
        if frames and (viewers := tuple(viewers)):
            self._journal.emit(Send(viewers, frames))
