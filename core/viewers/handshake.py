"""How a WebSocket joins a run that it did not see begin.

A socket gets a run's chunks in one of two ways. If it was listening when the run first showed anything, it gets them
all live; that is `broadcast.py`. Otherwise it is offered the run, and hears nothing of it until it acks. The replay and
its place among the live sockets are then settled in one step, so there is no gap and no overlap.

    in state   when                                           it is told     and is then
    ---------  ---------------------------------------------  -------------  -----------
    (new)      there is a run to show, or an ending to tell   the list       Greeted
    (new)      there is not                                   the list       Idle
    Greeted    it has not probed in time                      an offer       Idle
    Live       it probes for a stream that it has             none           Live
    any        it probes, and a run shows or has ended        an offer       Idle
    any        it probes, and a run is coming                 pending        Probing
    any        it probes, and there is nothing                none           Idle
    Probing    what it waits for has happened                 as for a probe
    any        it acks the offer of a run that goes on        the replay     Live
    any        it acks the offer of a run that has ended      the replay     as before
"""

from msgspec.structs import replace

from perdure.core import inputs as i
from perdure.core import needs
from perdure.core.clock import Clock
from perdure.core.codecs.codec import Ending
from perdure.core.events import FrameReceived, SocketOpened
from perdure.core.state.fold import State
from perdure.core.state.turn import Run
from perdure.core.viewers.audience import Audience
from perdure.core.viewers.loans import Loans
from perdure.core.viewers.replay import Replay, named, replay, showing
from perdure.core.viewers.sockets import Greeted, Idle, Live, Offer, Probing, Requests, Socket
from perdure.core.wire import cloudflare as f

GRACE = 0.25
"""How long a socket has to probe before it is offered a run unasked. Two offers would make some clients ack twice."""
REMIND = 20.0
"""A tab gives up on a pending probe after 60 s of silence."""
RECENT = 120.0
"""A tab that lost a resumed run does not name it, so one that ended this lately is offered to any new socket."""


class Handshake:
    def __init__(
        self, agent: str, conversation: str, state: State, clock: Clock, audience: Audience, loans: Loans
    ) -> None:
        self._agent = agent
        self._conversation = conversation
        self._state = state
        self._clock = clock
        self._audience = audience
        self._loans = loans

    def open(self, event: SocketOpened) -> None:
        requests = Requests()
        tab = self._loans.enter(event.viewer, event.tab, requests.made)
        socket = Socket(event, requests, tab, needs.list_limit(self._state, event))
        self._audience.add(socket)
        self._audience.tell([socket.viewer], "identity", name=self._conversation, agent=self._agent)
        # A tab fetches the history only when it mounts, so a reconnect is its chance to learn what it missed.
        self._audience.send_list([socket.viewer], connect=True)
        if self._state.active and self._state.active.recovering:
            self._audience.tell_recovering([socket.viewer], True)
        if self._to_offer(socket):
            self.greet(socket)

    def receive(self, event: FrameReceived) -> i.Input | None:
        """Answer a frame, or return the input that it holds."""
        socket = self._audience.sockets.get(event.viewer)
        if socket is None:
            return None
        frame = f.parse_frame(event.data, event.id, socket.caller, self._state.codec.name, socket.vocabulary)
        match frame:
            case f.Probe():
                self._probe(socket, frame)
            case f.Ack():
                self._ack(socket, frame.request)
            case f.Rpc():
                self._audience.send([socket.viewer], [f.rpc_refusal(frame.id)])
            case f.Malformed():
                self._audience.send([socket.viewer], [f.refusal(frame.request, frame.reason)])
            case None:
                pass
            case _:
                if isinstance(frame, i.SetMessages) and socket.copy.limit:
                    socket.copy.widen(len(frame.messages))
                    frame = replace(frame, is_partial=True)
                socket.requests.send(frame)
                return frame
        return None

    def tick(self) -> None:
        now = self._clock.now
        for socket in self._audience.sockets.values():
            match socket.state:
                case Greeted(until) | Probing(remind_at=until) if now < until:
                    self._clock.wake(max(until, now + GRACE / 10))  # a crowd's timers share their ticks
                case Greeted():
                    self._audience.move(socket, Idle())
                    run = self._to_offer(socket)
                    if run:
                        self.offer(socket, run)
                case Probing(probe):
                    self._audience.move(socket, Idle())
                    self._answer(socket, probe)

    def review(self) -> None:
        """Something has happened that an unanswered probe may be waiting for."""
        for socket in self._audience.sockets.values():
            if isinstance(socket.state, Probing):
                self._answer(socket, socket.state.probe)

    def greet(self, socket: Socket) -> None:
        until = self._clock.now + GRACE
        self._audience.move(socket, Greeted(until))
        self._clock.wake(until)

    def offer(self, socket: Socket, run: Run, probe: f.Probe | None = None) -> None:
        self._audience.move(socket, Idle())
        socket.make_offer(Offer(run.request, probed=probe is not None))
        # A replay doubles the parts of a message that the tab holds with a decided call, so take that away first.
        has_decisions = any(entry.call.approval for entry in run.turn.ledger.entries.values())
        if run.resumed and has_decisions and not run.ending and socket.holds is not run:
            self._audience.send_list([socket.viewer], without=run.turn)
        self._audience.tell([socket.viewer], "stream_resuming", id=run.request, probeId=probe.id if probe else None)

    # Probes

    def _probe(self, socket: Socket, probe: f.Probe) -> None:
        is_first = socket.requests.lost is None
        if is_first and not probe.requests:
            probe = f.Probe(probe.id, self._lately_resumed())
        socket.requests.probe(probe)
        self._detach_if_lost(socket, probe)
        state = socket.state
        if isinstance(state, Live) and (state.attached or state.acked or probe.id is None):
            self._audience.tell([socket.viewer], "stream_resume_none", probeId=probe.id)  # it has the stream already
        elif is_first and probe.id is not None and self._a_decision_may_follow():
            self._put_off(socket, probe, self._clock.now + GRACE)
        elif socket.offer is None or probe.id is not None:  # otherwise the probe crossed our offer, which answers it
            self._audience.move(socket, Idle())
            self._answer(socket, probe)

    def _lately_resumed(self) -> list[str]:
        latest = self._state.latest
        if latest and latest.run.resumed and self._clock.now < latest.run.ended_at + RECENT:
            return [latest.run.request]
        return []

    def _detach_if_lost(self, socket: Socket, probe: f.Probe) -> None:
        """A tab that probes for its own request has given up the stream that it had of it."""
        run = self._state.streaming
        state = socket.state
        asks_for_its_own = run is not None and run.request in socket.requests.own and run.request in probe.requests
        if isinstance(state, Live) and probe.id is not None and asks_for_its_own:
            self._audience.move(socket, Live(state.head, attached=False, acked=state.acked))

    def _a_decision_may_follow(self) -> bool:
        """A decision made while connecting comes right behind the probe, and our list has just undone it in the tab.

        Hearing "idle" now, the tab would resume from that copy, to which no continuation applies. A later probe is
        not put off: the tab has taken its copy for that one already, without the decision.
        """
        return self._state.status == "waiting"

    def _put_off(self, socket: Socket, probe: f.Probe, until: float) -> None:
        self._audience.move(socket, Probing(probe, until))
        self._clock.wake(until)

    def _answer(self, socket: Socket, probe: f.Probe) -> None:
        state = self._state
        awaits_receipt = socket.requests.bear_on(probe)
        shown = showing(state)
        if shown and not awaits_receipt:
            self.offer(socket, shown, probe)
            return
        coming = state.streaming or next((turn.run for turn in state.to_run), None)
        if coming or awaits_receipt:
            self._say_pending(socket, probe, coming.request if coming else None)
            return
        ended = self._first_ended(probe) if probe.requests else self._untold_ending(socket)
        if ended:
            self.offer(socket, ended, probe)
        else:
            self._audience.move(socket, Idle())
            self._audience.tell([socket.viewer], "stream_resume_none", reason="idle", probeId=probe.id)

    def _say_pending(self, socket: Socket, probe: f.Probe, request: str | None) -> None:
        if request and request not in probe.requests:
            probe = f.Probe(probe.id, [request, *probe.requests])  # so that it hears how that ends
        has_been_told = isinstance(socket.state, Probing) and socket.state.probe == probe
        if not has_been_told:
            self._put_off(socket, probe, self._clock.now + REMIND)
            self._audience.tell([socket.viewer], "stream_pending", id=request, probeId=probe.id)

    def _first_ended(self, probe: f.Probe) -> Run | None:
        runs = [self._state.runs.get(request) for request in probe.requests]
        return next((run for run in runs if run and run.ending), None)

    def _to_offer(self, socket: Socket) -> Run | None:
        return showing(self._state) or self._untold_ending(socket)

    def _untold_ending(self, socket: Socket) -> Run | None:
        """The last run, if how it ended is something that the list does not tell this socket."""
        run = self._state.latest.run if self._state.latest else None
        untold = ("failed", "waiting") if self._audience.reads_snapshots(socket) else ("failed",)
        return run if run and run.ending and run.ending.outcome in untold else None

    # Acks

    def _ack(self, socket: Socket, request: str) -> None:
        offer = socket.ack(request, self._clock.now)
        if offer is None:
            return
        run = self._state.runs.get(request)
        if run is None:  # cleared since
            self._audience.send([socket.viewer], [f.done(request, Ending("stopped"), replay=True)])
            return
        continues = run.turn.id if socket.holds is run else None
        socket.hold(None)
        head = f.chunk_head(request, replay=True, continues=continues)
        self._replay(socket, run, head, continued=continues is not None)
        if run.ending:
            self._audience.end([socket], f.done(request, run.ending, asked=run.turn.message_id, replay=True))
            self._audience.correct_after_ends([socket], run)
            return
        self._audience.send([socket.viewer], [f.replay_complete(head)])
        if isinstance(socket.state, Probing):  # the ack crossed a probe, which this stream answers
            self._audience.tell([socket.viewer], "stream_resume_none", probeId=socket.state.probe.id)
        live = Live(f.chunk_head(request, continues=continues), attached=offer.probed, acked=True)
        self._audience.move(socket, live)

    def _replay(self, socket: Socket, run: Run, head: bytes, *, continued: bool) -> None:
        codec = self._state.codec
        needed = replay(self._state, run, "message" if continued else "unknown") if run.turn.codec is codec else None
        if needed is None or not self._has_news(needed, run, continued=continued):
            self._audience.send_list([socket.viewer])
            return
        name = named(self._conversation, run)
        reply = socket.tab.chunks(run.turn, run.turn.reply.chunks(needed.start, needed.stop))
        chunks = [*codec.begin(name), *needed.snapshot, *reply]
        if run.ending:
            chunks += codec.end(name, socket.tab.ending(run))
        self._audience.send_chunks([socket.viewer], head, chunks)

    def _has_news(self, needed: Replay, run: Run, *, continued: bool) -> bool:
        """Whether a replay tells the tab something that the list would not tell it better."""
        if needed.snapshot or not run.ending:
            return True
        if needed.start == needed.stop:
            return False
        # A tab would put an older reply after newer messages, and the list has told it of a paused one.
        is_the_last_word = run.turn is self._state.latest and run.turn.phase == "ended"
        return continued or is_the_last_word
