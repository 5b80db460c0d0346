"""The seam between the agent loop and a provider."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from attrs import frozen

from perdure.core.model import ModelEvent, Strategy
from perdure.core.prompt import text_of
from perdure.core.text import Json


@frozen
class ToolSchema:
    name: str
    description: str
    parameters: Json


@frozen
class ModelRequest:
    messages: Sequence[Json]
    """AI SDK UI messages, ready to send: every call has one result, and no cut reasoning or empty message is left.

    The reply so far is the last assistant message. Under `prefill` it comes last and ends in `prefix`. Under `anchor`
    a user message with the note follows it.
    """
    instructions: str | None = None
    tools: Sequence[ToolSchema] = ()
    continuation: Strategy | None = None
    """How this request continues a cut step. None for a step that starts from its beginning."""
    prefix: str = ""
    """The cut step's text, without trailing whitespace."""
    anchor: str = ""
    """The end of `prefix` that the note asks the model to repeat."""
    cursor: Json | None = None
    """Under `reattach`, the last stored checkpoint."""

    @property
    def user_text(self) -> str:
        """The text of the last message that the user wrote, which an anchor note is not."""
        asked, _ = self._exchange()
        return text_of(asked) if asked else ""

    @property
    def reply(self) -> Sequence[Json]:
        """The messages that answer it so far."""
        return self._exchange()[1]

    def _exchange(self) -> tuple[Json | None, Sequence[Json]]:
        end = len(self.messages) - (self.continuation == "anchor")
        for at in reversed(range(end)):
            if self.messages[at]["role"] == "user":
                return self.messages[at], self.messages[at + 1 : end]
        return None, self.messages[:end]


class Model(Protocol):
    @property
    def continuation(self) -> Strategy: ...

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        """Stream one response, on trio or asyncio, with no retries: the core owns those."""


class ModelError(Exception):
    """A failed model call or producer. Clients are shown `cause`, so it holds no key, prompt or provider text."""

    def __init__(self, cause: str, *, transient: bool = False, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.transient = transient
        self.retry_after = retry_after


class ContinuationRefused(ModelError):
    """The provider will not continue this way. The step is generated again, at no cost to the budget."""


def checked_strategy(continuation: Strategy, *offered: Strategy) -> Strategy:
    """`continuation`, if it is one that the model offers."""
    if continuation not in offered:
        raise ValueError(f"continuation must be one of {', '.join(map(repr, offered))}, not {continuation!r}")
    return continuation
