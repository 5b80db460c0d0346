"""The seam between the agent loop and a provider."""

from collections.abc import AsyncGenerator
from typing import Protocol, TypeGuard

from perdure.core.model import ModelEvent, ProviderDetail, Refusal, Strategy
from perdure.core.request import ModelRequest


class Model(Protocol):
    @property
    def continuation(self) -> Strategy: ...

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        """Stream one response, on trio or asyncio, with no retries: the core owns those."""


class ModelError(Exception):
    """A failed model call or producer. Clients are shown `cause`, so it holds no key, prompt or provider text.

    `refusal` is set if leaner messages may be accepted, and `window` if the error names the context's size in tokens.
    `detail` is what the provider said, for the operator.
    """

    def __init__(
        self,
        cause: str,
        *,
        transient: bool = False,
        retry_after: float | None = None,
        refusal: Refusal | None = None,
        window: int | None = None,
        detail: ProviderDetail | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.transient = transient
        self.retry_after = retry_after
        self.refusal = refusal
        self.window = window
        self.detail = detail


class ContinuationRefused(ModelError):
    """The provider will not continue this way. The step is generated again, at no cost to the budget."""


def no_finish_reason() -> ModelError:
    """For a stream that just ended. It was cut, however whole its text may look."""
    return ModelError("the model's stream ended with no finish reason.", transient=True)


def status_of(error: ModelError) -> int | None:
    return error.detail.status if error.detail else None


def is_model(value: object) -> TypeGuard[Model]:
    return hasattr(value, "stream") and hasattr(value, "continuation")


def name_of(model: Model) -> str:
    """A model's `name`, which is optional, or else that of its class."""
    return str(getattr(model, "name", None) or type(model).__name__)


def provider_of(model: Model) -> str:
    """A model's `provider`, which is optional. It is the name that traces give."""
    return str(getattr(model, "provider", ""))


def checked_strategy(continuation: Strategy, *offered: Strategy) -> Strategy:
    """`continuation`, if it is one that the model offers."""
    if continuation not in offered:
        raise ValueError(f"continuation must be one of {', '.join(map(repr, offered))}, not {continuation!r}")
    return continuation
