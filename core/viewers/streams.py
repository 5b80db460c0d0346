"""Viewers that follow one run to its end and send nothing: server-sent events, and Python code.

A stream is opened with what its client holds, or with the cursor of the last event that it got. It is first caught up,
once its turn has begun. From then on it has a place in the reply, and after each event it is sent what lies beyond.

A stream does not end while another tab has its run's client calls on loan. It is given them if that tab goes, and
otherwise goes on into the run that the answer begins.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from perdure.core import needs
from perdure.core.codecs.codec import Chunk, Ending
from perdure.core.codecs.translate import Translator
from perdure.core.commands import Close, Send
from perdure.core.events import Dialect, Holds, StreamOpened
from perdure.core.gate import Gate
from perdure.core.log import Recall
from perdure.core.state.fold import State
from perdure.core.state.turn import Run
from perdure.core.text import dumps
from perdure.core.viewers.loans import Loans
from perdure.core.viewers.replay import Reached, chunks_will_do, ending, named, replay, retraction
from perdure.core.viewers.tabs import Tab, may_withhold
from perdure.core.wire import sse

EXPIRED = "This reply can no longer be replayed. Load the conversation's messages instead."


class _Stream(Struct):
    viewer: int
    dialect: Dialect
    run: Run
    alias: str | None
    holds: Holds
    tab: Tab | None
    """None for Python code, which is shown everything and runs nothing."""
    waits: bool = False
    place: Reached | None = None
    """None until it has been caught up."""
    translator: Translator | None = None
    """For a turn in a vocabulary that the agent no longer speaks."""
    recall: Recall | None = None
    """What was last asked for, to make its snapshot."""

    def shown(self, chunks: list[Chunk]) -> list[Chunk]:
        return self.tab.chunks(self.run.turn, chunks) if self.tab else chunks


class Streams:
    def __init__(self, conversation: str, state: State, gate: Gate, loans: Loans) -> None:
        self._conversation = conversation
        self._state = state
        self._codec = state.codec
        self._gate = gate
        self._loans = loans
        self.viewers: dict[int, _Stream] = {}

    def open(self, event: StreamOpened) -> None:
        cursor = sse.parse_cursor(event.cursor)
        run = self._run_for(event, cursor)
        if run is None:
            self._say_nothing(event)
            return
        tab = None
        if event.dialect != "chunks":
            tab = self._loans.enter(event.viewer, event.tab, [event.tab], run, may_answer=event.may_answer)
        stream = _Stream(event.viewer, event.dialect, run, event.alias, event.holds, tab)
        self.viewers[event.viewer] = stream
        if cursor is None:
            self._send(stream, self._codec.begin(named(self._conversation, run, event.alias)), "begin")
        elif _still_holds(cursor, run):
            stream.place = Reached(run.turn.reply, cursor.offset)
        else:
            stream.holds = "unknown"
        self._advance([stream])

    def leave(self, viewer: int) -> None:
        self.viewers.pop(viewer, None)

    def hear(self) -> None:
        self._advance(list(self.viewers.values()))

    def _run_for(self, event: StreamOpened, cursor: sse.Cursor | None) -> Run | None:
        run = self._state.runs.get(event.request or "")
        if cursor:
            run = next((other for other in reversed(self._state.runs.values()) if other.seq == cursor.run), run)
        if run is None:
            return None
        # An answer that changed nothing starts no run, and a client that extends its message must not get an old one.
        extends_its_message = event.holds == "message" and event.dialect == "ai-sdk"
        is_old = run.request != event.alias and (run.ending or not run.resumed)
        return None if extends_its_message and is_old else run

    def _say_nothing(self, event: StreamOpened) -> None:
        request = event.alias or event.request or ""
        history = self._state.history() if event.dialect == "ag-ui" else []
        frames = sse.empty_run(self._codec, self._conversation, request, event.dialect, history)
        self._gate.emit(Send((event.viewer,), frames))
        self._gate.emit(Close(event.viewer, "done"))

    def _advance(self, streams: list[_Stream]) -> None:
        """Bring streams to where their runs are. Those at the same place share their frames."""
        alike: dict[tuple[Run, Dialect, int], list[_Stream]] = {}
        for stream in streams:
            start = self._prepare(stream)
            if start is not None:
                alike.setdefault((stream.run, stream.dialect, start), []).append(stream)
        for (run, _, start), group in alike.items():
            place = Reached(run.turn.reply, run.extent)
            if start < place.offset:
                self._send_reply(group, start, place.offset)
            for stream in group:
                stream.place = place
                self._send_or_wait(stream)

    def _send_or_wait(self, stream: _Stream) -> None:
        """Send what follows the reply's chunks: calls that are now its own to run, and the run's end."""
        run = stream.run
        tab = stream.tab
        if tab and tab.withheld:
            self._send(stream, tab.release(run.turn), run.extent)
        stream.waits = tab is not None and run.ending is not None and tab.is_denied(run)
        if run.ending and not stream.waits:
            self._end(stream, ending(run))

    def _prepare(self, stream: _Stream) -> int | None:
        """Send what must come before the reply's chunks. Returns the offset to go on from, unless it cannot go on."""
        turn = stream.run.turn
        if turn.phase == "queued":
            return None
        if stream.waits and stream.run is not turn.run:
            self._follow_on(stream)
        if self._waits_for_history(stream):
            return None
        if stream.place is None:
            return self._catch_up(stream)
        if stream.run.ending and not turn.whole:
            self._end(stream, Ending("failed", EXPIRED))
            return None
        retracted = None if turn.reply is stream.place.reply else retraction(self._state, turn, stream.place)
        if retracted is None:
            return stream.place.offset
        if retracted.chunks is None:
            self._close(stream, "restart")
            return None
        self._send(stream, stream.shown(retracted.chunks), retracted.offset)
        return retracted.offset

    def _waits_for_history(self, stream: _Stream) -> bool:
        """A stream that was opened with no need of a snapshot comes to need one, as when text is withdrawn."""
        if stream.place:
            needs_snapshot = stream.run.turn.reply is not stream.place.reply
        else:
            needs_snapshot = not chunks_will_do(self._state, stream.run, stream.holds)
        recall = needs.snapshot(self._state) if needs_snapshot else None
        if recall and recall != stream.recall:
            self._gate.emit(recall)
        stream.recall = recall
        return recall is not None

    def _follow_on(self, stream: _Stream) -> None:
        stream.alias = stream.alias or stream.run.request
        stream.run = stream.run.turn.run
        if stream.tab:
            stream.tab.follow(stream.run)

    def _catch_up(self, stream: _Stream) -> int | None:
        needed = replay(self._state, stream.run, stream.holds)
        if needed is None:
            self._end(stream, Ending("failed", EXPIRED))
            return None
        self._send(stream, needed.snapshot, needed.start)
        return needed.start if needed.start < needed.stop else stream.run.extent

    def _send_reply(self, group: list[_Stream], start: int, stop: int) -> None:
        like = group[0]
        reply = like.run.turn.reply
        if reply.codec is not self._codec:
            for stream in group:
                translated = self._translator(stream, start).translate(reply.chunks(start, stop))
                self._send(stream, stream.shown(translated), stop)
            return
        pieces, lines = reply.encoded(start, stop)
        if may_withhold(like.run.turn, pieces):
            for stream in group:
                self._send(stream, stream.shown([chunk for _, chunk in pieces]), stop)
            return
        ends = [end for end, _ in pieces]
        frames = [sse.frame(like.dialect, line, _cursor(like, end)) for end, line in zip(ends, lines, strict=True)]
        self._gate.emit(Send([stream.viewer for stream in group], frames))

    def _translator(self, stream: _Stream, start: int) -> Translator:
        if stream.translator is None:
            turn = stream.run.turn
            stream.translator = Translator(turn.codec, self._codec, turn.id)
            stream.translator.translate(turn.reply.chunks(0, start))
        return stream.translator

    def _send(self, stream: _Stream, chunks: Sequence[Chunk], reached: int | Literal["begin", "end"]) -> None:
        """Send chunks that are in no log. Only the last has a cursor, since none of them stands alone."""
        if chunks:
            *lines, last = map(dumps, chunks)
            frames = [sse.frame(stream.dialect, line) for line in lines]
            frames.append(sse.frame(stream.dialect, last, _cursor(stream, reached)))
            self._gate.emit(Send((stream.viewer,), frames))

    def _end(self, stream: _Stream, how: Ending) -> None:
        self._send(stream, self._codec.end(named(self._conversation, stream.run, stream.alias), how), "end")
        if stream.dialect == "ai-sdk":
            self._gate.emit(Send((stream.viewer,), [sse.DONE]))
        self._close(stream, "done")

    def _close(self, stream: _Stream, how: Literal["done", "restart"]) -> None:
        self._gate.emit(Close(stream.viewer, how))
        del self.viewers[stream.viewer]
        self._loans.leave(stream.viewer)


def _still_holds(cursor: sse.Cursor, run: Run) -> bool:
    is_this_revision = cursor.run == run.seq and cursor.revision == run.turn.reply.revision
    return is_this_revision and run.turn.whole and cursor.offset <= run.extent


def _cursor(stream: _Stream, reached: int | str) -> str | None:
    if stream.dialect != "ag-ui":
        return None
    run = stream.run
    place = f"{run.extent}.end" if reached == "end" else reached
    return f"{run.seq}.{run.turn.reply.revision}.{place}"
