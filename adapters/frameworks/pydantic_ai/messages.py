"""The history as Pydantic AI's messages."""

from collections.abc import Iterable
from typing import Any

from pydantic_ai import messages as m

from perdure.adapters.frameworks.history import UNREADABLE_FILE, denial
from perdure.adapters.frameworks.recorder import source
from perdure.adapters.models.pydantic_model.request import link_to
from perdure.adapters.models.pydantic_model.usage import counts_of
from perdure.adapters.runtime.invocation import as_json
from perdure.core.codecs.draft import is_settled, tool_name
from perdure.core.model import File, Finish, Source
from perdure.core.prompt import split_files, text_of
from perdure.core.text import Json

_KEY = "pydantic_ai"
_TEXT_KEY = "pydantic_ai_text"
_TEXT_FIELDS = ("id", "provider_name", "provider_details")
_CALL_FIELDS = (*_TEXT_FIELDS, "tool_kind")
_THINKING_FIELDS = (*_TEXT_FIELDS, "signature")


def provider_data(part: m.ToolCallPart | m.ThinkingPart, text: m.TextPart | None = None) -> Json | None:
    """What a provider needs back with the part.

    A call also keeps that of the `text` before it: OpenAI refuses reasoning unless the item after it has its id.
    """
    own = _fields(part, _CALL_FIELDS if isinstance(part, m.ToolCallPart) else _THINKING_FIELDS)
    data = {_KEY: own, _TEXT_KEY: _fields(text, _TEXT_FIELDS) if text else {}}
    return as_json({key: fields for key, fields in data.items() if fields}) or None


def _fields(part: object, names: tuple[str, ...]) -> Json:
    return {name: getattr(part, name) for name in names if getattr(part, name) is not None}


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
            results = [_result(part) for part in parts if is_settled(part)]
            if results:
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
    name = tool_name(part)
    id = part["toolCallId"]
    if part["state"] == "output-denied":
        return m.ToolReturnPart(name, denial(part), id, outcome="denied")
    if part["state"] == "output-error":
        return m.ToolReturnPart(name, part.get("errorText") or "", id, outcome="failed")
    return m.ToolReturnPart(name, for_model(part.get("output")), id)


def for_model(output: Any) -> Any:
    """A stored output, with each `File` in it as one of Pydantic AI's."""
    told, files = split_files(output)
    return [told, *map(_file, files)] if files else output


def for_storage(output: Any) -> Any:
    """What a tool returned, with each of Pydantic AI's files in it as a `File`."""
    if isinstance(output, m.BinaryContent):
        return File(output.data, output.media_type)
    if type(output) in (list, tuple):
        return [for_storage(item) for item in output]
    if type(output) is dict:
        return {key: for_storage(value) for key, value in output.items()}
    return output


def finish_of(response: m.ModelResponse) -> Finish:
    return Finish(usage=counts_of(response.usage), model=response.model_name)


def sources_of(response: m.ModelResponse) -> list[Source]:
    texts = [part for part in response.parts if isinstance(part, m.TextPart)]
    cited = [each for text in texts for citation in text.citations or () for each in citation.sources]
    return [source(getattr(each, "url", None), each.title) for each in cited]


def _file(part: Json) -> m.UserContent:
    url = part["url"]
    media_type = part["mediaType"]
    if url.startswith(("http://", "https://")):
        return link_to(url, media_type)
    try:
        return m.BinaryContent.from_data_uri(url)
    except ValueError:
        return UNREADABLE_FILE
