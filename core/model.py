"""What a model streams, in no provider's terms. A plain `str` is a piece of the answer's text."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from attrs import Factory, frozen
from msgspec import Struct

from perdure.core.text import Json

Strategy: TypeAlias = Literal["prefill", "anchor", "reattach", "restart"]
"""How a cut reply goes on."""

FinishReason: TypeAlias = Literal["stop", "length", "content-filter", "tool-calls", "paused", "other"]
"""`paused`: the response is whole but the answer is not, and the provider wants it sent back to go on."""

Refusal: TypeAlias = Literal["too-long", "content"]
"""Why leaner messages may be accepted: the request passed a limit on its size, or something in it was refused."""

PROVIDER_ITEM = "provider-item"
"""The name of the data part that holds a `ProviderItem`."""


class ProviderDetail(Struct, frozen=True, omit_defaults=True):
    """A provider's own account of an error. It can quote a prompt, so it is for the operator and never a client."""

    status: int | None = None
    code: str = ""
    message: str = ""
    param: str = ""
    request_id: str = ""


class File(dict[str, str]):
    """An image or another file, which a tool returns or a model makes.

    It is its own stored form, a file part with a data URL, so it passes unchanged through anything that takes JSON.
    """

    def __init__(self, data: bytes, media_type: str, filename: str | None = None) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"A File takes its content as bytes, not {type(data).__name__}.")
        if not isinstance(media_type, str) or "/" not in media_type or "," in media_type:
            raise ValueError(f"A File needs a media type such as 'image/png', not {media_type!r}.")
        super().__init__(type="file", mediaType=media_type, url=f"data:{media_type};base64,{b64encode(data).decode()}")
        if filename:
            self["filename"] = str(filename)


@frozen
class FileMade:
    """A `File` with `data`, which comes back as the part's `providerMetadata`."""

    file: File
    data: Json | None = None


@frozen
class KeepAlive:
    """The provider is still there, and has nothing to show yet."""


@frozen
class TextEnd:
    """Ends a text part, so that more text begins another. `data` comes back as the part's `providerMetadata`."""

    data: Json | None = None


@frozen
class Source:
    """A citation: of a web page if it has a `url`, and otherwise of a document. It does not end the text."""

    url: str | None = None
    title: str | None = None
    filename: str | None = None
    data: Json | None = None


@frozen
class ProviderItem:
    """Something in a response that only its provider understands. It comes back as a `data-provider-item` part."""

    data: Json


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
    """Any of `input_tokens`, `output_tokens`, `reasoning_tokens`, `cached_tokens` and `cache_write_tokens`.

    The input includes what was read from the cache and what was written to it.
    """
    raw_reason: str | None = None
    model: str | None = None
    """The model that answered, as its provider names it."""


@frozen
class Checkpoint:
    """`events`, and the cursor from which the provider can replay all that follows them. One commit stores both.

    Calls are held in memory until `Finish`, so a cursor must not pass a `ToolInput` or `ToolCall` before then.
    """

    cursor: Json
    events: Sequence["ModelEvent"] = ()


ModelEvent: TypeAlias = (
    str
    | TextEnd
    | Reasoning
    | ReasoningEnd
    | ToolInput
    | ToolCall
    | ProviderToolCall
    | ProviderItem
    | Source
    | File
    | FileMade
    | KeepAlive
    | Finish
    | Checkpoint
)
