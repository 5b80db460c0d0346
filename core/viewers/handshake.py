"""What each WebSocket viewer is told: offer, pending or none, then a replay and the live tail.

A socket gets a run's chunks in one of two ways. If it was listening when the run first showed anything, it gets them
all live. Otherwise it is offered the run and hears nothing of it until it acks; the replay and its place among the
live sockets are then settled in one step, so there is no gap and no overlap.
"""

from perdure.core import inputs as i
from perdure.core.codecs.codec import Ending
from perdure.core.commands import Send
from perdure.core.events import FrameReceived, SocketOpened
from perdure.core.journal import Journal
from perdure.core.state import records as r
from perdure.core.state.chunks import Piece
from perdure.core.state.fold import Run, Turn, reply_message
from perdure.core.viewers.replay import ending, has_snapshots, named, replay, resumed_from, retraction
from perdure.core.viewers.sockets import Audience, Greeting, Offer, Pending, Socket
from perdure.core.wire import cloudflare as f

GRACE = 0.25
"""How long a socket has to probe before it is offered a run unasked. Two offers would make some clients ack twice."""
REMIND = 20.0
"""A tab gives up on a pending probe after 60 s of silence."""
RECENT = 120.0
"""A tab that lost a resumed run does not name it, so one that ended this lately is offered to any new socket."""


class Handshake:
    def __init__(self, agent: str, conversation: str, journal: Journal) -> None:
        self._agent = agent
        self._conversation = conversation
        self._journal = journal
        self._state = journal.state
        self._codec = journal.state.codec
        self._audience = Audience(journal)
        self.viewers = self._audience.sockets
        self._run: Run | None = None
        """The run that live sockets are getting."""
        self._recovering = False
        self._answered = False

    # Sockets

    def open(self, event: SocketOpened) -> None:
        if not self.viewers:
            self._run, self._audience.live = self._showing(), {}
            self._recovering = bool(self._state.active and self._state.active.recovering)
        reads_snapshots = event.vocabulary == self._codec.name and has_snapshots(self._codec)
        socket = self.viewers[event.viewer] = Socket(event.caller, event.vocabulary, reads_snapshots, event.now)
        self._audience.tell([event.viewer], "identity", name=self._conversation, agent=self._agent)
        # A tab fetches the history only when it mounts, so a reconnect is its chance to learn what it missed.
        self._audience.send_list([event.viewer], connect=True)
        self._audience.send([event.viewer], [self._recovering_notice()] * self._recovering)
        if self._showing() or self._news(socket):
            self._greet(socket)

    def leave(self, viewer: int) -> None:
        if self.viewers.pop(viewer, None):
            self._audience.go_quiet(viewer)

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
                self._audience.send([viewer], [f.rpc_refusal(frame.id)])
            case f.Malformed(request=str(request)):
                self._audience.send([viewer], [f.done(request, Ending("failed", frame.reason))])
            case f.Malformed():
                self._audience.tell([viewer], "error", error=frame.reason)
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
        self._audience.tick()
        for viewer, socket in self.viewers.items():
            match socket.wait:
                case Greeting(until) | Pending(remind_at=until) if now < until:
                    self._journal.wake(max(until, now + GRACE / 10))  # a crowd's timers share their ticks
                case Greeting():
                    socket.wait = None
                    if run := self._showing() or self._news(socket):
                        self._offer(viewer, socket, run, None)
                case Pending(probe):
                    socket.wait = None
                    self._answer(viewer, socket, probe)

    def flush(self) -> None:
        """End an event. An answer that resumed the turn comes with the run; any other changes the message."""
        answered, self._answered, turn = self._answered, False, self._state.active
        if answered and turn and turn.phase == "paused" and (message := reply_message(turn)):
            self._audience.send(self.viewers, [f.message_updated(message)])
        self._audience.flush()

    # Offers

    def _probe(self, viewer: int, socket: Socket, probe: f.Probe) -> None:
        now, turn = self._journal.now, self._state.active
        first, socket.probed = not socket.probed, True
        last = self._state.latest.run if self._state.latest else None
        if first and not probe.requests and last and last.resumed and now < last.ended_at + RECENT:
            probe = f.Probe(probe.id, [last.request])
        if probe.id is not None:
            socket.lost = probe.requests
            socket.attached &= not (self._run and self._run.request in socket.own.intersection(socket.lost))
        if self._audience.is_live(viewer) and (socket.attached or socket.acked or probe.id is None):
            self._audience.tell([viewer], "stream_resume_none", probeId=probe.id)  # it has the stream already
        elif probe.id is not None and turn and turn.phase == "paused" and now < socket.opened_at + GRACE:
            # A decision made while connecting is right behind, and our list has just undone it in the tab. Hearing
            # "idle" now, the tab would resume from that copy, to which no continuation applies.
            socket.wait = Pending(probe, socket.opened_at + GRACE)
            self._journal.wake(socket.wait.remind_at)
        elif socket.offer is None or probe.id is not None:  # otherwise the probe crossed our offer, which answers it
            self._audience.go_quiet(viewer)
            socket.wait = None
            self._answer(viewer, socket, probe)

    def _answer(self, viewer: int, socket: Socket, probe: f.Probe) -> None:
        state = self._state
        coming = state.streaming or next((turn.run for turn in state.queue if turn.phase == "queued"), None)
        ended = next((run for id in probe.requests if (run := state.runs.get(id)) and run.ending), None)
        applying = any(_bears_on(probe, input) for input in socket.sent.values())
        if not applying and (run := self._showing()):
            self._offer(viewer, socket, run, probe)
        elif applying or coming:
            request = coming.request if coming else None
            if request and request not in probe.requests:
                probe = f.Probe(probe.id, [request, *probe.requests])  # so that it hears how that ends
            if not isinstance(socket.wait, Pending) or socket.wait.probe != probe:
                socket.wait = Pending(probe, self._journal.now + REMIND)
                self._journal.wake(socket.wait.remind_at)
                self._audience.tell([viewer], "stream_pending", id=request, probeId=probe.id)
        elif run := ended or (None if probe.requests else self._news(socket)):
            self._offer(viewer, socket, run, probe)
        else:
            socket.wait = None
            self._audience.tell([viewer], "stream_resume_none", reason="idle", probeId=probe.id)

    def _offer(self, viewer: int, socket: Socket, run: Run, probe: f.Probe | None) -> None:
        socket.wait, socket.offer = None, Offer(run.request, probe is not None)
        self._audience.go_quiet(viewer)
        # A replay doubles the parts of a message that the tab holds with a decided call, so take that away first.
        decided = any(entry.call.approval for entry in run.turn.ledger.entries.values())
        if run.resumed and decided and not run.ending and socket.holds is not run:
            self._audience.send_list([viewer], reply=False)
        self._audience.tell([viewer], "stream_resuming", id=run.request, probeId=probe.id if probe else None)

    def _ack(self, viewer: int, socket: Socket, request: str) -> None:
        if socket.offer is None or socket.offer.request != request:
            return
        probed, socket.offer, socket.acked_at = socket.offer.probed, None, self._journal.now
        if (run := self._state.runs.get(request)) is None:  # cleared since
            self._audience.send([viewer], [f.done(request, Ending("stopped"), replay=True)])
            return
        turn, continues = run.turn, run.turn.id if socket.holds is run else None
        head = f.chunk_head(request, replay=True, continues=continues)
        needed = replay(self._state, run, "message" if continues else "unknown")
        name = named(self._conversation, run)
        # A tab would put an older reply after newer messages. The list has told it of a paused one.
        listed = run.ending and not continues and (turn is not self._state.latest or turn.phase != "ended")
        if needed is None or (not needed.snapshot and (listed or (run.ending and needed.start == needed.stop))):
            self._audience.send_list([viewer])
        else:
            chunks = [*self._codec.begin(name), *needed.snapshot, *turn.reply.chunks(needed.start, needed.stop)]
            chunks += self._codec.end(name, ending(run)) if run.ending else []
            self._audience.send_chunks([viewer], head, chunks)
        socket.holds = None
        if run.ending:
            self._audience.end([viewer], f.done(request, run.ending, asked=turn.message_id, replay=True))
            self._audience.list_after_ends()
        else:
            socket.attached, socket.acked = probed, True
            self._audience.send([viewer], [f.replay_complete(head)])
            self._audience.go_quiet(viewer)  # an ack that crossed a probe may find it listening already
            self._audience.go_live(f.chunk_head(request, continues=continues), [viewer])

    # The log

    def on_output(self, turn: Turn, start: int, pieces: list[Piece], lines: list[bytes]) -> None:
        if not self.viewers:
            return
        if turn.phase == "paused":
            self._answered = True
            return
        if self._recovering:
            self._announce(False)
        if self._run is None:
            if not lines:
                return
            self._show(turn.run, start)
        for head, viewers in self._audience.live.items():
            self._journal.emit(Send(tuple(viewers), f.chunks(head, lines)))

    def on_record(self, record: r.Record) -> None:
        if not self.viewers:
            return
        state = self._state
        match record:
            case r.Submitted() | r.Began() | r.Rewritten():
                self._audience.list_now()
            case r.Interrupted():
                self._announce(True)
            case r.Withdrawn():
                self._retract()
            case r.Resumed() if state.active:
                self._resume(state.active)
            case r.Paused() | r.Ended() if state.latest:
                if isinstance(record, r.Paused) or not state.latest.run.paused:
                    self._end(state.latest.run)
                self._audience.list_after_ends()
            case r.Passed():
                turn = state.turns[record.turn]
                self._end_own(turn.run.request, Ending(record.outcome), turn.message_id)
                self._audience.list_now()
            case r.Receipt():
                self._receipt(record)
            case r.Cleared():
                self._audience.send_ends()
                self._audience.cancel_list()
                others = [
                    v for v, s in self.viewers.items() if not any(isinstance(x, i.Clear) for x in s.sent.values())
                ]
                self._audience.tell(others, "chat_clear")
        if isinstance(record, r.Paused | r.Ended | r.Passed | r.Receipt):
            self._review()

    def _review(self) -> None:
        for viewer, socket in self.viewers.items():
            if isinstance(socket.wait, Pending):
                self._answer(viewer, socket, socket.wait.probe)

    def _show(self, run: Run, offset: int) -> None:
        """The run has something to show, beyond `offset`. Sockets that are listening get it all live."""
        self._audience.flush()
        self._audience.send_ends()
        self._run = run
        listeners = []
        for viewer, socket in self.viewers.items():
            socket.attached, socket.acked = socket.reads(run.request), False
            if socket.attached and isinstance(socket.wait, Pending):
                self._audience.tell([viewer], "stream_resume_none", probeId=socket.wait.probe.id)
            if socket.attached or socket.wait is None:
                socket.wait, socket.holds = None, None
                listeners.append(viewer)
        head = f.chunk_head(run.request, continues=run.turn.id if run.resumed else None)
        # A watcher lacks the question, and so does an asker whose copy a list has just overwritten.
        if listeners and (needed := replay(self._state, run, "message")):
            begin = self._codec.begin(named(self._conversation, run)) + needed.snapshot
            self._audience.send_chunks(listeners, head, begin + run.turn.reply.chunks(run.start, offset))
        self._audience.go_live(head, listeners)
        self._review()

    def _resume(self, turn: Turn) -> None:
        self._audience.cancel_list()
        for viewer, socket in self.viewers.items():
            answers = [a for input in socket.sent.values() if isinstance(input, i.Respond) for a in input.answers]
            if answers and socket.wait is None:
                self._greet(socket)  # the tab that answered is about to probe
            decides = any(answer.approved is not None for answer in answers)
            if answers and (message := resumed_from(turn, decides)):
                socket.holds = turn.run
                self._audience.send([viewer], [f.message_updated(message)])
        self._show(turn.run, turn.reply.offset)

    def _retract(self) -> None:
        if (run := self._run) is None:
            return
        chunks = retraction(self._state)
        for head, viewers in [(head, tuple(live)) for head, live in self._audience.live.items()]:
            for viewer in viewers:
                socket = self.viewers[viewer]
                if chunks is not None and (socket.attached or self._codec.watchers_retract):
                    self._audience.send_chunks([viewer], head, chunks)
                else:
                    self._audience.send([viewer], [f.detach(run.request)])
                    self._offer(viewer, socket, run, None)

    def _end(self, run: Run) -> None:
        self._announce(False)
        how = ending(run)
        if self._run is None and has_snapshots(self._codec):
            self._show(run, run.start)  # such a vocabulary needs a run's start even for an empty run
        chunks = self._codec.end(named(self._conversation, run), how)
        for head, viewers in self._audience.live.items():
            self._audience.send_chunks(viewers, head, chunks)
        told = []
        for viewer, socket in self.viewers.items():
            own = socket.reads(run.request)
            socket.own.discard(run.request)
            waits = (socket.wait and not own) or (socket.offer and socket.offer.request == run.request)
            if waits and not self._audience.is_live(viewer):
                continue  # it hears of the end through an offer
            told.append(viewer)
        self._audience.end(told, f.done(run.request, how, asked=run.turn.message_id))
        self._run, self._audience.live = None, {}

    def _receipt(self, receipt: r.Receipt) -> None:
        for viewer, socket in self.viewers.items():
            input = socket.sent.pop(receipt.input, None)
            if isinstance(input, i.SetMessages):
                self._audience.list_now()  # it may have listed what the server refuses
            elif isinstance(input, i.Clear):
                self._audience.send_list([viewer])  # an older list may have crossed its frame
            if not isinstance(input, i.Submit | i.Respond) or input.request not in socket.own:
                continue
            assert input.request
            run = self._state.runs.get(input.request)
            if run is None:
                failed = receipt.refusal in ("full", "invalid")
                asked = input.message["id"] if isinstance(input, i.Submit) and input.message else None
                self._end_own(input.request, Ending("failed" if failed else "skipped", receipt.reason), asked)
                self._audience.send_list([viewer])
            elif run.ending or (run is self._run and not self._audience.is_live(viewer)):
                socket.own.discard(input.request)  # a request sent twice attaches to the first
                if not isinstance(socket.wait, Pending):
                    self._offer(viewer, socket, run, None)

    def _end_own(self, request: str, how: Ending, asked: str | None) -> None:
        """End a request that never ran, for the sockets that sent it."""
        senders = [viewer for viewer, socket in self.viewers.items() if request in socket.own]
        for viewer in senders:
            self.viewers[viewer].own.discard(request)
        self._audience.send(senders, [f.done(request, how, asked=asked)])

    # Small steps

    def _showing(self) -> Run | None:
        """The run in progress, once it has something to show."""
        run = self._state.streaming
        return run if run and (run.resumed or run.turn.reply.offset or run.turn.reply.revision) else None

    def _news(self, socket: Socket) -> Run | None:
        """The last run, if how it ended is something that the list does not tell this socket."""
        run = self._state.latest.run if self._state.latest else None
        untold = ("failed", "waiting") if socket.reads_snapshots else ("failed",)
        return run if run and run.ending and run.ending.outcome in untold else None

    def _greet(self, socket: Socket) -> None:
        socket.wait = Greeting(self._journal.now + GRACE)
        self._journal.wake(socket.wait.until)

    def _announce(self, recovering: bool) -> None:
        if recovering != self._recovering:
            self._recovering = recovering
            self._audience.send(self.viewers, [self._recovering_notice()])

    def _recovering_notice(self) -> bytes:
        request = self._state.latest.run.request if self._state.latest else None
        return f.notice("chat_recovering", recovering=self._recovering, id=request)


def _bears_on(probe: f.Probe, input: i.Input) -> bool:
    """Whether a probe's answer must wait for the receipt of an input from the same socket."""
    if isinstance(input, i.Respond) and not input.request:
        return True
    return isinstance(input, i.Submit | i.Respond) and input.request in probe.requests
