"""The stored history, in the state in which a framework can take it."""

from collections.abc import Container

from perdure.adapters.hooks import Turn
from perdure.adapters.models.model import ContinuationRefused
from perdure.core.request import framework_messages
from perdure.core.text import Json


def history(turn: Turn, unanswered: Container[str] = ()) -> list[Json]:
    """See `framework_messages`."""
    if turn.prefix and not turn.anchor:
        raise ContinuationRefused("a framework cannot be given a prefill")
    return framework_messages(turn.model_messages, turn.model_reply, turn.anchor, unanswered)


def denial(part: Json) -> str:
    reason = part.get("approval", {}).get("reason")
    return f"The user denied this call: {reason}" if reason else "The user denied this call."
