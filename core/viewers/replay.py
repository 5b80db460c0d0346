"""What a viewer needs, to get from what it holds to where a run is now. Sockets and streams share this."""

from msgspec import Struct

from perdure.core.codecs.codec import Chunk, Ending, Role, RunIds
from perdure.core.events import Holds
from perdure.core.inputs import Respond, Submit
from perdure.core.state.chunks import Reply
from perdure.core.state.fold import State
from perdure.core.state.records import Receipt
from perdure.core.state.turn import Run, Turn
from perdure.core.text import Json


class Replay(Struct, frozen=True):
    """Chunks that set the client's history, then the reply between two offsets."""

    snapshot: list[Chunk]
    start: int
    stop: int


class Reached(Struct):
    """How far a viewer has been sent a reply, and in which revision."""

    reply: Reply
    offset: int


class Retraction(Struct, frozen=True):
    offset: int
    """What the viewer holds stands up to here."""
    chunks: list[Chunk] | None
    """These undo the rest. None if the vocabulary cannot say that."""


def named(conversation: str, run: Run, alias: str | None = None) -> RunIds:
    return RunIds(conversation, alias or run.request, run.turn.id)


def held_by_asker(state: State, input: Submit | Respond, receipt: Receipt) -> Holds:
    """What a client has of the run that answers its input."""
    if isinstance(input, Respond):
        return "message"
    run = state.runs.get(receipt.request or "")
    began_it = run is not None and run.turn.id == input.id
    return "request" if began_it else "unknown"


def chunks_will_do(state: State, run: Run, holds: Holds) -> bool:
    """Whether a viewer can be caught up with no snapshot."""
    return run.turn.whole and (holds == "request" or not state.codec.has_snapshots)


def replay(state: State, run: Run, holds: Holds) -> Replay | None:
    """None if the chunks have expired and the vocabulary has no snapshot to stand in for them."""
    turn = run.turn
    codec = state.codec
    if chunks_will_do(state, run, holds):
        return Replay([], 0 if holds == "unknown" else run.start, run.extent)
    if not codec.has_snapshots:
        return None
    is_the_last_run = turn is state.latest and run is turn.run
    if not (turn.whole and is_the_last_run):
        return Replay(codec.snapshot(state.history()) or [], 0, 0)
    may_have_seen = [*turn.reply.withdrawn, *turn.reply.chunks(run.start)] if turn.codec is codec else []
    return Replay(codec.snapshot(state.history_at(turn, run.start), may_have_seen) or [], run.start, run.extent)


def retraction(state: State, turn: Turn, place: Reached) -> Retraction | None:
    """What a viewer must take back, if any of what it was sent has been withdrawn since."""
    cuts = turn.reply.cuts[place.reply.revision :]
    if not cuts or place.offset <= min(cuts):
        return None
    offset = min(cuts)
    if turn.codec is not state.codec:
        return Retraction(offset, None)
    kept = turn.reply.chunks(0, offset)
    withdrawn = place.reply.chunks(offset, place.offset)
    return Retraction(offset, state.codec.retract(kept, withdrawn, lambda: state.history_at(turn, offset)))


def resumed_from(run: Run, offset: int, *, decides: bool) -> Json | None:
    """The copy of the reply that a tab extends after its answer, or None if it starts from nothing and needs a replay.

    The AI SDK keeps a copy only if a call is decided and has no result. That holds for a tab that has just denied one.
    """
    reply = run.turn.reply
    if decides:
        decisions = [end for end, chunk in reply.pieces(run.start, offset) if reply.codec.sense(chunk)[0] is Role.TOOL]
        offset = max(decisions, default=offset)
    message = run.turn.message(offset)
    if message and any(part.get("state") == "approval-responded" for part in message["parts"]):
        return message
    return None


def ending(run: Run) -> Ending:
    """How an ended run ended. One that waits lists what it still waits for."""
    assert run.ending
    turn = run.turn
    if run.ending.outcome != "waiting" or run is not turn.run:
        return run.ending
    draft = turn.reply.draft()
    approvals = []
    client_calls = []
    for entry in turn.ledger.open.values():
        part = draft.call(entry.call.id)
        if part and entry.awaits_decision and "approval" in part:
            approvals.append(part)
        elif part and entry.awaits_output:
            client_calls.append(part)
    return Ending("waiting", approvals=approvals, client_calls=client_calls)


def showing(state: State) -> Run | None:
    """The run in progress, once it has something to show to a socket."""
    run = state.streaming
    return run if run and has_chunks_for_sockets(state, run) else None


def has_chunks_for_sockets(state: State, run: Run) -> bool:
    """A turn whose chunks cannot be sent reaches a socket through the list, when it has ended.

    They may be in a vocabulary that the agent no longer speaks, or have expired before this node read them.
    """
    reply = run.turn.reply
    can_be_sent = reply.codec is state.codec and (run.turn.whole or state.codec.has_snapshots)
    return can_be_sent and bool(run.resumed or reply.offset or reply.revision)
