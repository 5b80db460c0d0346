"""The history as Pydantic AI's messages."""

from collections.abc import Iterable
from typing import Any

from pydantic_ai import messages as m

from perdure.adapters.frameworks.history import denial
from perdure.adapters.runtime.invocation import as_json
from perdure.core.codecs.draft import is_settled, tool_name
from perdure.core.prompt import text_of
from perdure.core.text import Json

_KEY = "pydantic_ai"
_TEXT_KEY = "pydantic_ai_text"
_TEXT_FIELDS = ("id", "provider_name", "provider_details")
_CALL_FIELDS = (*_TEXT_FIELDS, "tool_kind")
_THINKING_FIELDS = (*_TEXT_FIELDS, "signature")
_URLS: dict[str, type[m.ImageUrl | m.AudioUrl | m.VideoUrl]] = {
    "image": m.ImageUrl,
    "audio": m.AudioUrl,
    "video": m.VideoUrl,
}


def provider_data(part: m.ToolCallPart | m.ThinkingPart, text: m.TextPart | None = None) -> Json | None:
    """What a provider needs back with the part.

    A call also keeps that of the `text` before it: OpenAI refuses reasoning unless the item after it has its id.
    """
    own = _fields(part, _CALL_FIELDS if isinstance(part, m.ToolCallPart) else _THINKING_FIELDS)
    data = {_KEY: own, _TEXT_KEY: _fields(text, _TEXT_FIELDS) if text else {}}
    return as_json({key: fields for key, fields in data.items() if fields}) or None


def _fields(part: object, names: tuple[str, ...]) -> Json:
    return {name: value for name in names if (value := getattr(part, name)) is not None}


def model_messages(history: Iterable[Json]) -> list[m.ModelMessage]:
    messages: list[m.ModelMessage] = []
    for message in history:
        parts = message["parts"]
        if message["role"] == "system":
            messages.append(m.ModelRequest([m.SystemPromptPart(text_of(message))]))
        elif message["role"] == "user":
            content = [p["text"] if p["type"] == "text" else _file(p) for p in parts if p["type"] in ("text", "file")]
            plain = len(content) == 1 and isinstance(content[0], str)
            messages.append(m.ModelRequest([m.UserPromptPart(text_of(message) if plain else content)]))
        else:
            text_data = _stored(parts[-1].get("callProviderMetadata"), _TEXT_FIELDS, _TEXT_KEY)
            messages.append(m.ModelResponse([_response_part(part, text_data) for part in parts]))
            if results := [_result(part) for part in parts if is_settled(part)]:
                messages.append(m.ModelRequest(results))
    return messages


def _response_part(part: Json, text_data: Json) -> m.ModelResponsePart:
    if part["type"] == "text":
        return m.TextPart(part["text"], **text_data)
    if part["type"] == "reasoning":
        return m.ThinkingPart(part["text"], **_stored(part.get("providerMetadata"), _THINKING_FIELDS))
    data = _stored(part.get("callProviderMetadata"), _CALL_FIELDS)
    return m.ToolCallPart(tool_name(part), part["input"], part["toolCallId"], **data)


def _stored(metadata: Json | None, fields: tuple[str, ...], key: str = _KEY) -> dict[str, Any]:
    return {name: value for name, value in (metadata or {}).get(key, {}).items() if name in fields}


def _result(part: Json) -> m.ToolReturnPart:
    name, id = tool_name(part), part["toolCallId"]
    if part["state"] == "output-denied":
        return m.ToolReturnPart(name, denial(part), id, outcome="denied")
    if part["state"] == "output-error":
        return m.ToolReturnPart(name, part.get("errorText", ""), id, outcome="failed")
    return m.ToolReturnPart(name, part.get("output"), id)


def _file(part: Json) -> m.UserContent:
    url, media_type = part["url"], part["mediaType"]
    if url.startswith(("http://", "https://")):
        return _URLS.get(media_type.partition("/")[0], m.DocumentUrl)(url, media_type=media_type)
    try:
        return m.BinaryContent.from_data_uri(url)
    except ValueError:  # such as s3://, which a provider would read with the server's rights
        return "[A file that could not be read.]"
