"""The stored history, in the state in which a framework can take it."""

from collections.abc import Container, Sequence

from perdure.adapters.hooks import Turn
from perdure.adapters.models.body import denial_reason
from perdure.adapters.models.model import ContinuationRefused
from perdure.core.prompt import split_files
from perdure.core.request import framework_messages
from perdure.core.text import Json

UNREADABLE_FILE = "[A file that could not be read.]"
"""Such as s3://, which a provider would read with the server's rights."""


def history(turn: Turn, unanswered: Container[str] = (), messages: Sequence[Json] | None = None) -> list[Json]:
    """See `framework_messages`. `messages` stands in for those before the reply."""
    refuse_prefill(turn)
    before = turn.model_messages if messages is None else messages
    return framework_messages(before, turn.model_reply, turn.anchor, unanswered)


def refuse_prefill(turn: Turn) -> None:
    if turn.prefix and not turn.anchor:
        raise ContinuationRefused("a framework cannot be given a prefill")


def has_files(turn: Turn) -> bool:
    """Whether the model is sent any, as attachments or in results."""
    parts = [part for message in (*turn.model_messages, turn.model_reply) for part in message["parts"]]
    return any(part["type"] == "file" or split_files(part.get("output"))[1] for part in parts)


def denial(part: Json) -> str:
    reason = denial_reason(part)
    return f"The user denied this call: {reason}" if reason else "The user denied this call."
