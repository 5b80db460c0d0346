"""What the open WebSockets are told as the log grows.

This hears of an event after the whole of it has been applied. The event's records say which runs began or ended, and
whose inputs were answered. Chunks need no telling: the broadcast remembers the place that the live sockets have
reached, and sends them whatever lies between there and where the run is now.
"""

from collections.abc import Sequence

from perdure.core import inputs as i
from perdure.core.codecs.codec import Ending
from perdure.core.state import records as r
from perdure.core.state.fold import State
from perdure.core.state.turn import Run
from perdure.core.viewers import replay
from perdure.core.viewers.audience import Audience
from perdure.core.viewers.handshake import Handshake
from perdure.core.viewers.replay import Reached, Retraction, named
from perdure.core.viewers.sockets import Greeted, Idle, Live, Probing, Socket
from perdure.core.wire import cloudflare as f
from perdure.core.writer import Applied

_MAY_ANSWER_A_PROBE = (r.Receipt, r.Ended, r.Resumed, r.Paused, r.Passed)


class Broadcast:
    def __init__(self, conversation: str, state: State, audience: Audience, handshake: Handshake) -> None:
        self._conversation = conversation
        self._state = state
        self._codec = state.codec
        self._audience = audience
        self._handshake = handshake
        self._live: tuple[Run, Reached] | None = None
        """The run that live sockets are getting, and how far they have got."""
        self._told_recovering = False

    def start(self) -> None:
        """The first socket is about to open. Nothing was heard while there was none."""
        run = replay.showing(self._state)
        self._live = (run, Reached(run.turn.reply, run.extent)) if run else None
        self._told_recovering = self._is_recovering

    def hear(self, applied: Sequence[Applied]) -> None:
        if not (applied or self._state.active):
            return
        only_the_reply_grew = not applied and not self._told_recovering
        if self._live and only_the_reply_grew:
            self._advance(self._live[0])
            return
        for change in applied:
            self._hear(change)
        was_live = self._live is not None
        if self._told_recovering:
            self._announce(self._is_recovering)
        run = self._state.streaming
        if run:
            self._advance(run)
        if applied:
            self._announce(self._is_recovering)
            self._show_answers(applied)
        began_to_show = self._live is not None and not was_live
        if began_to_show or any(isinstance(change.record, _MAY_ANSWER_A_PROBE) for change in applied):
            self._handshake.review()

    def _hear(self, change: Applied) -> None:
        seq, record, run, offset = change
        sockets = self._audience.sockets.values()
        match record:
            case r.Submitted():
                self._audience.note_send(record.turn, seq)
                self._audience.list_now(record.turn)
            case r.Began():
                self._audience.list_now(record.turn)
            case r.Rewritten():
                self._audience.list_now()
            case r.Resumed() if run:
                self._resume(run, offset)
            case r.Paused() | r.Ended() if run:
                if run.ended_by == seq:
                    self._end(run)
                    self._audience.correct_after_ends(sockets, run)
                else:  # it had paused already
                    self._audience.list_after_ends(sockets)
            case r.Passed() if run:
                self._end_unrun(run.request, Ending(record.outcome), run.turn.message_id)
                self._audience.list_now()
            case r.Lent():
                self._hand_out()
            case r.Receipt():
                for socket in sockets:
                    self._answer_input(socket, seq, record)
            case r.Cleared():
                self._clear()

    # Chunks

    def _advance(self, run: Run) -> None:
        """Bring the live sockets to where the run is."""
        if self._live is None or self._live[0] is not run:
            if replay.has_chunks_for_sockets(self._state, run):
                self._show(run)
            return
        place = self._live[1]
        reply = run.turn.reply
        start = place.offset
        if reply is not place.reply:
            retraction = replay.retraction(self._state, run.turn, place)
            if retraction:
                self._retract(run, retraction)
                start = retraction.offset
        stop = run.extent
        if start < stop:
            self._audience.send_reply(run.turn, start, stop)
        place.reply = reply
        place.offset = stop

    def _show(self, run: Run) -> None:
        """The run has something to show for the first time. Sockets that are listening get it all live."""
        audience = self._audience
        # A watcher lacks the question, and so does an asker whose copy a list has just overwritten.
        audience.send_list_if_due(without=run.turn)
        audience.send_ends()
        head = f.chunk_head(run.request, continues=run.turn.id if run.resumed else None)
        listeners = []
        for socket in audience.sockets.values():
            attached = socket.requests.reads(run.request)
            if attached and isinstance(socket.state, Probing):
                audience.tell([socket.viewer], "stream_resume_none", probeId=socket.state.probe.id)
            if attached or not isinstance(socket.state, Greeted | Probing):
                audience.move(socket, Live(head, attached))
                listeners.append(socket)
        if listeners:
            self._send_from_start(listeners, head, run)
        self._live = (run, Reached(run.turn.reply, run.extent))

    def _send_from_start(self, listeners: list[Socket], head: bytes, run: Run) -> None:
        turn = run.turn
        may_skip_snapshot = turn.whole and not run.resumed
        informed = {socket.viewer for socket in listeners if may_skip_snapshot and socket.copy.has_question(turn.id)}
        others = [socket.viewer for socket in listeners if socket.viewer not in informed]
        needed = replay.replay(self._state, run, "message" if others else "request")
        if needed is None:
            return
        begin = self._codec.begin(named(self._conversation, run))
        self._audience.send_chunks(others, head, [*begin, *needed.snapshot])
        self._audience.send_chunks(informed, head, begin)
        self._audience.send_reply(turn, needed.start, needed.stop)
        if not run.resumed:
            for socket in listeners:
                socket.copy.follow(turn)

    def _retract(self, run: Run, retraction: Retraction) -> None:
        for socket in self._audience.sockets.values():
            state = socket.state
            if not isinstance(state, Live):
                continue
            if retraction.chunks is not None and (state.attached or self._codec.watchers_retract):
                self._audience.send_chunks([socket.viewer], state.head, socket.tab.chunks(run.turn, retraction.chunks))
            else:
                self._audience.send([socket.viewer], [f.detach(run.request)])
                self._handshake.offer(socket, run)

    @property
    def _is_recovering(self) -> bool:
        return self._state.active is not None and self._state.active.recovering

    def _announce(self, recovering: bool) -> None:
        if recovering != self._told_recovering:
            self._told_recovering = recovering
            self._audience.tell_recovering(self._audience.sockets, recovering)

    # Answers

    def _show_answers(self, applied: Sequence[Applied]) -> None:
        """An answer that resumed the turn comes with the run. Any other changes the message."""
        turn = self._state.active
        if turn is None or turn.phase != "paused":
            return
        answers = [change.record for change in applied if change.seq > turn.run.ended_by]
        changes = [record for record in answers if _changes_a_call(record, turn.id)]
        if not changes:
            return
        # A tab keeps an output that it gave, whatever it is sent. A confirmation could only undo its next decision.
        are_outputs = all(isinstance(record, r.CallSettled) and record.result.kind == "ok" for record in changes)
        receipts = [record.input for record in answers if isinstance(record, r.Receipt)]
        for socket in self._audience.sockets.values():
            gave_them_all = receipts == [socket.requests.last_answered]
            if not (gave_them_all and socket.copy.is_kept_by_client):
                self._audience.send_message(socket, turn)
            elif not are_outputs:
                self._audience.confirm_later(socket, turn)

    def _resume(self, run: Run, offset: int) -> None:
        self._audience.cancel_list()
        for socket in self._audience.sockets.values():
            answers = socket.requests.answers
            if not answers:
                self._restore_calls(socket, run, offset)
                continue
            if isinstance(socket.state, Idle):
                self._handshake.greet(socket)  # the tab that answered is about to probe
            decides = any(answer.approved is not None for answer in answers)
            message = replay.resumed_from(run, offset, decides=decides)
            if message:
                socket.hold(run)
                self._audience.send([socket.viewer], [f.message_updated(message)])
        self._advance(run)

    def _restore_calls(self, socket: Socket, run: Run, offset: int) -> None:
        """A tab extends its copy of the reply, which lacks the calls that another tab had on loan."""
        before = run.turn.runs[-2]
        if before.loan and not socket.tab.borrows(before) and self._codec.clients_run_whole_calls:
            message = run.turn.message(offset)
            if message:
                self._audience.send([socket.viewer], [f.message_updated(message)])

    def _hand_out(self) -> None:
        """Give a tab the calls that it has just been lent. A renewal tells it nothing."""
        turn = self._state.active
        if turn is None:
            return
        audience = self._audience
        for socket in audience.sockets.values():
            if not socket.tab.borrows(turn.run):
                continue
            lacks_its_calls = socket.tab.lacks_calls and turn.run.ending is not None
            if isinstance(socket.state, Live):
                audience.send_chunks([socket.viewer], socket.state.head, socket.tab.release(turn))
            elif lacks_its_calls and not audience.reads_snapshots(socket):
                audience.list_after_ends([socket])
            elif lacks_its_calls and isinstance(socket.state, Idle) and socket.offer is None:
                audience.send_ends()  # a tab ignores an offer of a run whose end it has not had
                self._handshake.offer(socket, turn.run)

    def _answer_input(self, socket: Socket, seq: int, receipt: r.Receipt) -> None:
        input = socket.requests.answer(receipt.input)
        if isinstance(input, i.SetMessages):
            self._audience.list_now()  # it may have listed what the server refuses
        elif isinstance(input, i.Clear):
            self._audience.send_list([socket.viewer])  # an older list may have crossed its frame
        elif isinstance(input, i.Stop) and not self._state.active:
            self._audience.list_after_ends([socket])  # the reply may have ended first, and the tab has not read it
        if not isinstance(input, i.Submit | i.Respond) or input.request is None:
            return
        if input.request not in socket.requests.own:
            return
        run = self._state.runs.get(input.request)
        if run is None:
            failed = receipt.refusal in ("full", "invalid")
            asked = input.message["id"] if isinstance(input, i.Submit) and input.message else None
            self._end_unrun(input.request, Ending("failed" if failed else "skipped", receipt.reason), asked)
            self._audience.send_list([socket.viewer])
        elif self._has_missed(socket, run, seq):
            socket.requests.end(input.request)  # a request sent twice attaches to the first
            if not isinstance(socket.state, Probing):
                self._handshake.offer(socket, run)

    def _has_missed(self, socket: Socket, run: Run, seq: int) -> bool:
        """Whether, by the row `seq`, the run had shown something that this socket did not get."""
        if run.ending and run.ended_by < seq:
            return True
        return self._live is not None and self._live[0] is run and not isinstance(socket.state, Live)

    # Ends

    def _end(self, run: Run) -> None:
        audience = self._audience
        self._announce(False)
        self._advance(run)
        if self._live is None and self._codec.has_snapshots and run.turn.codec is self._codec:
            self._show(run)  # such a vocabulary needs a run's start even for an empty run
        how = replay.ending(run)
        name = named(self._conversation, run)
        for head, viewers in audience.live.items():
            if how.outcome != "waiting":
                audience.send_chunks(viewers, head, self._codec.end(name, how))
                continue
            for viewer in viewers:
                tab = audience.sockets[viewer].tab
                audience.send_chunks([viewer], head, [*tab.release(run.turn), *self._codec.end(name, tab.ending(run))])
        told = [socket for socket in audience.sockets.values() if not _hears_by_offer(socket, run)]
        audience.end(told, f.done(run.request, how, asked=run.turn.message_id))
        for socket in audience.sockets.values():
            socket.requests.end(run.request)
            if isinstance(socket.state, Live):
                audience.move(socket, Idle())
        self._live = None

    def _end_unrun(self, request: str, how: Ending, asked: str | None) -> None:
        """End a request that never ran, for the sockets that sent it."""
        senders = [socket for socket in self._audience.sockets.values() if request in socket.requests.own]
        for socket in senders:
            socket.requests.end(request)
        self._audience.send([socket.viewer for socket in senders], [f.done(request, how, asked=asked)])

    def _clear(self) -> None:
        self._audience.send_ends()
        self._audience.cancel_list()
        for socket in self._audience.sockets.values():
            socket.copy.fall_behind()
        others = [viewer for viewer, socket in self._audience.sockets.items() if not socket.requests.clears]
        self._audience.tell(others, "chat_clear")


def _changes_a_call(record: r.Record | r.Foreign, turn: str) -> bool:
    return isinstance(record, r.Relayed) or (isinstance(record, r.Decided | r.CallSettled) and record.key.turn == turn)


def _hears_by_offer(socket: Socket, run: Run) -> bool:
    """Whether a socket will learn of a run's end through the handshake, and so must not be told now."""
    if isinstance(socket.state, Live):
        return False
    if socket.offer and socket.offer.request == run.request:
        return True
    return isinstance(socket.state, Greeted | Probing) and not socket.requests.reads(run.request)
