"""Viewers that follow one run to its end and send nothing: server-sent events, and Python code."""

from collections.abc import Sequence
from typing import Literal

from attrs import define

from perdure.core.codecs.codec import Chunk, Ending
from perdure.core.commands import Close, Send
from perdure.core.events import StreamOpened
from perdure.core.journal import Journal
from perdure.core.state import records as r
from perdure.core.state.chunks import Piece
from perdure.core.state.fold import Run, Turn
from perdure.core.text import dumps
from perdure.core.viewers.replay import Holds, ending, extent, named, replay, retraction
from perdure.core.wire import sse

EXPIRED = "This reply can no longer be replayed. Load the conversation's messages instead."


@define
class _Stream:
    dialect: Literal["ai-sdk", "ag-ui", "chunks"]
    run: Run
    alias: str | None
    holds: Holds
    caught_up: bool = False


class Streams:
    def __init__(self, conversation: str, journal: Journal) -> None:
        self._conversation = conversation
        self._journal = journal
        self._state = journal.state
        self._codec = journal.state.codec
        self.viewers: dict[int, _Stream] = {}

    def open(self, event: StreamOpened) -> None:
        cursor = sse.parse_cursor(event.cursor)
        run = self._state.runs.get(event.request or "")
        if cursor:
            run = next((other for other in reversed(self._state.runs.values()) if other.seq == cursor.run), run)
        # An answer that changed nothing starts no run, and a client that extends its message must not get an old one.
        stale = (
            event.holds == "message" and run is not None and event.dialect == "ai-sdk" and run.request != event.alias
        )
        if run is None or (stale and (run.ending or not run.resumed)):
            request = event.alias or event.request or ""
            history = self._state.history() if event.dialect == "ag-ui" else []
            nothing = sse.empty_run(self._codec, self._conversation, request, event.dialect, history)
            self._journal.emit(Send((event.viewer,), nothing))
            self._journal.emit(Close(event.viewer, "done"))
            return
        stream = self.viewers[event.viewer] = _Stream(event.dialect, run, event.alias, event.holds)
        reply = run.turn.reply
        if cursor and cursor[:2] == (run.seq, reply.revision) and run.turn.whole and cursor.offset <= extent(run):
            stream.caught_up = True
            self._send_pieces([event.viewer], stream, reply.pieces(cursor.offset, extent(run)))
        else:
            if cursor:
                stream.holds = "unknown"
            else:
                self._send(event.viewer, self._codec.begin(named(self._conversation, run, event.alias)), "begin")
            if run.turn.phase != "queued" and not self._catch_up(event.viewer, stream):
                return
        if run.ending:
            self._end(event.viewer, ending(run))

    def leave(self, viewer: int) -> None:
        self.viewers.pop(viewer, None)

    def on_output(self, turn: Turn, start: int, pieces: list[Piece], lines: list[bytes]) -> None:
        if not self.viewers:
            return
        groups: dict[str, list[int]] = {}
        for viewer, stream in self.viewers.items():
            if stream.run.turn is turn:
                groups.setdefault(stream.dialect, []).append(viewer)
        for viewers in groups.values():
            self._send_pieces(viewers, self.viewers[viewers[0]], pieces, lines)

    def on_record(self, record: r.Record) -> None:
        for viewer, stream in list(self.viewers.items()):
            if stream.run.ending:
                self._end(viewer, ending(stream.run) if stream.run.turn.whole else Ending("failed", EXPIRED))
            elif isinstance(record, r.Cleared):
                self._end(viewer, Ending("stopped"))
            elif stream.run.turn is not self._state.active:
                continue
            elif not stream.caught_up:
                self._catch_up(viewer, stream)
            elif isinstance(record, r.Withdrawn):
                self._retract(viewer, stream)

    def _catch_up(self, viewer: int, stream: _Stream) -> bool:
        stream.caught_up = True
        if (needed := replay(self._state, stream.run, stream.holds)) is None:
            self._end(viewer, Ending("failed", EXPIRED))
            return False
        self._send(viewer, needed.snapshot, needed.start)
        self._send_pieces([viewer], stream, stream.run.turn.reply.pieces(needed.start, needed.stop))
        return True

    def _retract(self, viewer: int, stream: _Stream) -> None:
        if (chunks := retraction(self._state)) is None:
            del self.viewers[viewer]
            self._journal.emit(Close(viewer, "restart"))
        else:
            self._send(viewer, chunks, stream.run.turn.reply.offset)

    def _end(self, viewer: int, how: Ending) -> None:
        stream = self.viewers[viewer]
        self._send(viewer, self._codec.end(named(self._conversation, stream.run, stream.alias), how), "end")
        if stream.dialect == "ai-sdk":
            self._journal.emit(Send((viewer,), [sse.DONE]))
        self._journal.emit(Close(viewer, "done"))
        del self.viewers[viewer]

    def _send(self, viewer: int, chunks: Sequence[Chunk], reached: int | Literal["begin", "end"]) -> None:
        """Send chunks that are in no log. Only the last has a cursor, since none of them stands alone."""
        if chunks:
            stream = self.viewers[viewer]
            lines = [dumps(chunk) for chunk in chunks]
            frames = [sse.frame(stream.dialect, line) for line in lines[:-1]]
            frames.append(sse.frame(stream.dialect, lines[-1], _cursor(stream, reached)))
            self._journal.emit(Send((viewer,), frames))

    def _send_pieces(
        self, viewers: list[int], like: _Stream, pieces: list[Piece], lines: list[bytes] | None = None
    ) -> None:
        if pieces:
            lines = lines or [dumps(chunk) for _, chunk in pieces]
            ends = (end for end, _ in pieces)
            frames = [sse.frame(like.dialect, line, _cursor(like, end)) for end, line in zip(ends, lines, strict=True)]
            self._journal.emit(Send(viewers, frames))


def _cursor(stream: _Stream, reached: int | str) -> str | None:
    if stream.dialect != "ag-ui":
        return None
    run = stream.run
    if reached == "end":
        return f"{run.seq}.{run.turn.reply.revision}.{extent(run)}.end"
    return f"{run.seq}.{run.turn.reply.revision}.{reached}"
