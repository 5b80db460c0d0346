"""What a viewer needs, to get from what it holds to where a run is now. Sockets and streams share this."""

from typing import Literal, TypeAlias

from attrs import frozen

from perdure.core.codecs import codec
from perdure.core.codecs.codec import Chunk, Ending, Role
from perdure.core.state.fold import Run, State, Turn, reply_message
from perdure.core.text import Json, loads

Holds: TypeAlias = Literal["request", "message", "unknown"]


@frozen
class Replay:
    """Chunks that set the client's history, then the reply between two offsets."""

    snapshot: list[Chunk]
    start: int
    stop: int


def named(conversation: str, run: Run, alias: str | None = None) -> codec.RunIds:
    return codec.RunIds(conversation, alias or run.request, run.turn.id)


def has_snapshots(vocabulary: codec.Codec) -> bool:
    return vocabulary.snapshot([]) is not None


def extent(run: Run) -> int:
    """The offset that the run has reached. The last run also carries what happened after it paused."""
    return run.turn.reply.offset if run is run.turn.run else run.stop


def replay(state: State, run: Run, holds: Holds) -> Replay | None:
    """None if the chunks have expired and the vocabulary has no snapshot to stand in for them."""
    turn, writer = run.turn, state.codec
    if turn.whole and (holds == "request" or not has_snapshots(writer)):
        return Replay([], 0 if holds == "unknown" else run.start, extent(run))
    if not has_snapshots(writer):
        return None
    if not turn.whole or turn is not state.latest or run is not turn.run:
        return Replay(writer.snapshot(state.history()) or [], 0, 0)
    before = [loads(body) for body in state.transcript.bodies[: state.transcript.position(turn.id)]]
    if message := reply_message(turn, run.start):
        before.append(message)
    shown = [*turn.reply.withdrawn, *turn.reply.chunks(run.start)]
    return Replay(writer.snapshot(before, shown) or [], run.start, extent(run))


def resumed_from(turn: Turn, decides: bool) -> Json | None:
    """The copy of the reply that a tab extends after its answer, or None if it starts from nothing and needs a replay.

    The AI SDK keeps a copy only if a call is decided and has no result. That holds for a tab that has just denied one.
    """
    reply, stop = turn.reply, None
    if decides:
        marks = [end for end, chunk in reply.pieces(turn.run.start) if reply.codec.sense(chunk)[0] is Role.TOOL]
        stop = max(marks, default=None)
    message = reply_message(turn, stop)
    return message if message and any(part.get("state") == "approval-responded" for part in message["parts"]) else None


def retraction(state: State) -> list[Chunk] | None:
    """Chunks that undo the withdrawal that was just made, for a client that had applied what it removed."""
    assert state.active
    reply = state.active.reply
    return state.codec.retract(reply.chunks(), reply.withdrawn, state.history)


def ending(run: Run) -> Ending:
    """How an ended run ended. One that waits lists what it still waits for."""
    assert run.ending
    turn = run.turn
    if run.ending.outcome != "waiting" or run is not turn.run:
        return run.ending
    draft = turn.reply.draft()
    parts = [(entry, part) for entry in turn.ledger.open.values() if (part := draft.call(entry.call.id))]
    return Ending(
        "waiting",
        approvals=[part for entry, part in parts if entry.awaits_decision and "approval" in part],
        client_calls=[part for entry, part in parts if entry.awaits_output],
    )
