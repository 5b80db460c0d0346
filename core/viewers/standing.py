"""Where a conversation stands, for the `perdure-react` package: its history and its run, read at one moment."""

from msgspec import Raw

from perdure.core.codecs.codec import given
from perdure.core.state.fold import State
from perdure.core.state.pages import Page
from perdure.core.state.turn import Turn
from perdure.core.text import Json, dumps
from perdure.core.viewers.replay import ending


def standing(state: State, page: Page) -> bytes:
    """It needs `needs.page`."""
    turn = state.to_follow
    messages = [Raw(body) for body in page.read(state)]
    return dumps({"messages": messages, "run": _run(state, turn) if turn else None})


def _run(state: State, turn: Turn) -> Json:
    run = turn.run
    if run.ending is None:
        return {"id": run.request, "messageId": turn.id, "before": _next_question(state, turn), "ended": False}
    how = ending(run)
    return given(
        id=run.request,
        messageId=turn.id,
        ended=True,
        error=how.reason if how.outcome == "failed" else None,
        clientCalls=[part["toolCallId"] for part in how.client_calls],
    )


def _next_question(state: State, turn: Turn) -> str | None:
    """The id of the queued message that the turn's reply goes before. With None, the reply is the last message."""
    behind = state.queue[state.queue.index(turn) + 1 :] if turn in state.queue else state.queue
    return next((later.message_id for later in behind if later.message_id), None)
