"""The seam between the agent loop and a provider."""

from collections.abc import AsyncGenerator
from typing import Protocol

from perdure.core.model import ModelEvent, Strategy
from perdure.core.request import ModelRequest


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
