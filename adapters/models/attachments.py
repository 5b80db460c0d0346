"""Files in a request. Each API attaches the types that it has a form for, and the rest become words."""

import base64
import urllib.parse
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Struct

from perdure.adapters.models.model import ModelError
from perdure.core.request import ModelRequest
from perdure.core.text import Json

Form = TypeVar("Form")
"""An API's form for a file."""

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/*")
_FIRST_BYTES = {"iVBORw0KGg": "image/png", "/9j/": "image/jpeg", "R0lGOD": "image/gif", "UklGR": "image/webp"}
"""How each type of image begins, in base64."""


def image_type(encoded: str, declared: str) -> str:
    """Browsers go by a file's name, and Anthropic refuses an image that is not of its declared type."""
    return next((kind for start, kind in _FIRST_BYTES.items() if encoded.startswith(start)), declared)


class Attachment(Struct, frozen=True):
    media_type: str
    name: str
    url: str
    encoded: str | None
    """The content in base64, if the URL holds it."""

    @classmethod
    def of(cls, part: Json) -> "Attachment":
        media_type = part["mediaType"].partition(";")[0].lower()
        name = str(part.get("filename") or "attachment")
        if not part["url"].startswith("data:"):
            return cls(media_type, name, part["url"], None)
        header, _, encoded = part["url"].partition(",")
        if not header.endswith(";base64"):
            encoded = base64.b64encode(urllib.parse.unquote_to_bytes(encoded)).decode()
        if media_type.startswith("image/"):
            media_type = image_type(encoded, "image/jpeg" if media_type in ("image/*", "image/jpg") else media_type)
        return cls(media_type, name, f"data:{media_type};base64,{encoded}", encoded)

    @property
    def _reachable(self) -> bool:
        return bool(self.encoded) or self.url.startswith(("http://", "https://"))

    @property
    def is_image(self) -> bool:
        return self._reachable and self.media_type in _IMAGE_TYPES

    @property
    def is_pdf(self) -> bool:
        return self._reachable and self.media_type == "application/pdf"

    def as_text(self) -> str | None:
        textual = self.media_type.startswith("text/") or self.media_type.endswith(("json", "xml", "yaml"))
        if not textual or self.encoded is None:
            return None
        try:
            return f"[File {self.name}]\n{base64.b64decode(self.encoded).decode(errors='replace')}"
        except ValueError:
            return None

    def as_note(self) -> str:
        where = "" if self.encoded is not None else f" at {self.url}"
        return f"[The file {self.name} ({self.media_type}){where} was attached, but you cannot read it.]"


def content_of(parts: Iterable[Json], attach: Callable[[Attachment], Form | None]) -> list[str | Form]:
    """The texts and files among `parts`. A file that cannot be sent leaves a note, so that the chat can go on."""
    content: list[str | Form] = []
    for part in parts:
        if part["type"] == "file":
            file = Attachment.of(part)
            content.append(attach(file) or file.as_text() or file.as_note())
        elif part["type"] == "text" and part["text"].strip():
            content.append(part["text"])
    return content


def check_question(request: ModelRequest, attach: Callable[[Attachment], object]) -> None:
    """The message that is being answered is sent whole or not at all."""
    messages = request.messages[:-1] if request.continuation == "anchor" else request.messages
    parts = next((message["parts"] for message in reversed(messages) if message["role"] == "user"), ())
    for file in [Attachment.of(part) for part in parts if part["type"] == "file"]:
        if not (attach(file) or file.as_text()):
            held = "a file" if file.encoded else "an empty file"
            form = "a link to a file" if file.encoded is None else held
            raise ModelError(f"the message has {form} of type {file.media_type[:100]}, which this model cannot take")
