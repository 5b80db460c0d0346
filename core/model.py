"""What a model streams, in no provider's terms. A plain `str` is a piece of the answer's text."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from attrs import Factory, frozen

from perdure.core.text import Json

Strategy: TypeAlias = Literal["prefill", "anchor", "reattach", "restart"]
"""How a cut reply goes on."""

FinishReason: TypeAlias = Literal["stop", "length", "content-filter", "tool-calls", "other"]


@frozen
class Reasoning:
    text: str


@frozen
class ReasoningEnd:
    """Ends a reasoning block, even one with no text. `data` comes back as the part's `providerMetadata`."""

    data: Json | None = None


@frozen
class ToolInput:
    """A piece of a call's arguments, for show. `index` tells the calls of one response apart."""

    index: int
    id: str
    name: str
    delta: str


@frozen
class ToolCall:
    """A whole call. `arguments` is the text as the provider sent it, never repaired.

    An empty or reused `id` is replaced. `data` comes back as the part's `callProviderMetadata`.
    """

    index: int
    id: str
    name: str
    arguments: str
    data: Json | None = None


@frozen
class ProviderToolCall:
    """A call that the provider ran itself. It is shown and stored, and never scheduled."""

    id: str
    name: str
    input: Any
    output: Any
    data: Json | None = None


@frozen
class Finish:
    """The provider said that the response is whole. A stream that ends without this was cut."""

    reason: FinishReason = "stop"
    usage: dict[str, int] = Factory(dict)
    """Any of `input_tokens`, `output_tokens`, `reasoning_tokens` and `cached_tokens`."""
    raw_reason: str | None = None


@frozen
class Checkpoint:
    """`events`, and the cursor from which the provider can replay all that follows them. One commit stores both.

    Calls are held in memory until `Finish`, so a cursor must not pass a `ToolInput` or `ToolCall` before then.
    """

    cursor: Json
    events: Sequence["ModelEvent"] = ()


ModelEvent: TypeAlias = str | Reasoning | ReasoningEnd | ToolInput | ToolCall | ProviderToolCall | Finish | Checkpoint
