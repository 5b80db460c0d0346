"""What the request bodies of all providers share: the user's settings, tool results and attachments."""

import base64
import binascii
import urllib.parse
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from perdure.core.text import Json, dumps

_OURS = ("model", "messages", "input", "system", "instructions", "stream", "background")
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/*")


def checked_settings(settings: Mapping[str, Any] | None, name: str = "settings") -> Json:
    settings = dict(settings or {})
    for key in _OURS:
        if key in settings:
            raise ValueError(f"{name} cannot hold {key!r}: it comes from the agent or the model's own arguments")
    if settings.get("n") not in (None, 1):
        raise ValueError(f"a turn has one reply, so {name} cannot ask for n={settings['n']!r}")
    try:
        dumps(settings)
    except TypeError as error:
        raise TypeError(f"{name} must hold only JSON values: {error}") from None
    return settings


def with_settings(body: Json, tools: list[Json], settings: Json) -> Json:
    """Settings override defaults, None removes a field, and the provider's own tools join the agent's."""
    tools = [*tools, *(settings.get("tools") or ())]
    merged = {**body, **settings, "tools": tools or None}
    if not tools:  # providers refuse these with no tools to apply them to
        merged |= {"parallel_tool_calls": None, "tool_choice": None}
    return {key: value for key, value in merged.items() if value is not None}


def provider_data(part: Json, provider: str) -> Json:
    """What `provider` attached to a part. Other providers' data means nothing to it."""
    # AI SDK files a rejected call's data under its result.
    metadata = part.get("callProviderMetadata") or part.get("providerMetadata") or part.get("resultProviderMetadata")
    data = metadata.get(provider) if isinstance(metadata, dict) else None
    return data if isinstance(data, dict) else {}


def as_text(value: object) -> str:
    return value if isinstance(value, str) else dumps(value).decode()


def result_text(call: Json) -> str:
    """What the model is told of a settled call."""
    if call["state"] == "output-available":
        return as_text(call.get("output"))
    if call["state"] == "output-error":
        return f"Error: {call.get('errorText') or 'the call failed.'}"
    approval = call.get("approval")
    reason = approval.get("reason") if isinstance(approval, dict) else None
    denial = "The user denied this call, so it did not run."
    return f"{denial} Their reason: {reason}" if reason else denial


@frozen
class Attachment:
    media_type: str
    name: str
    url: str
    encoded: str | None
    """The content in base64, if the URL holds it."""

    @classmethod
    def of(cls, part: Json) -> "Attachment":
        media_type = part["mediaType"].partition(";")[0].lower()
        url = part["url"]
        encoded = None
        if url.startswith("data:"):
            header, _, encoded = url.partition(",")
            if not header.endswith(";base64"):
                encoded = base64.b64encode(urllib.parse.unquote_to_bytes(encoded)).decode()
                url = f"data:{media_type};base64,{encoded}"
        return cls(media_type, str(part.get("filename") or "attachment"), url, encoded)

    @property
    def _reachable(self) -> bool:
        return self.encoded is not None or self.url.startswith(("http://", "https://"))

    @property
    def is_image(self) -> bool:
        return self._reachable and self.media_type in _IMAGE_TYPES

    @property
    def is_pdf(self) -> bool:
        return self._reachable and self.media_type == "application/pdf"

    def in_words(self) -> str:
        """The file's text, or a note of it. A file that a provider refuses would fail every later turn as well."""
        textual = self.media_type.startswith("text/") or self.media_type.endswith(("json", "xml", "yaml"))
        if textual and self.encoded is not None:
            try:
                return f"[File {self.name}]\n{base64.b64decode(self.encoded).decode(errors='replace')}"
            except (binascii.Error, ValueError):
                pass
        where = "" if self.encoded is not None else f" at {self.url}"
        return f"[The file {self.name} ({self.media_type}){where} was attached, but you cannot read it.]"
