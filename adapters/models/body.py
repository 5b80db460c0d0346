"""What the request bodies of all providers share: the user's settings, tool results, and whose data is whose."""

import re
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Any

from perdure.core.prompt import split_files, text_of
from perdure.core.request import ModelRequest
from perdure.core.text import Json, as_text, dumps
from perdure.core.turn.from_model import own_call_id

GO_ON = "Continue."
"""Stands for the user where a provider needs a user's message and the history has none."""

AFTER_RESULTS = "I have the results."
"""Stands for the assistant between a tool's result and a user's message, which Mistral refuses side by side."""

PORTABLE_ID = re.compile(r"[A-Za-z0-9]{9}")
"""Mistral takes no other form of a call's id."""

_OURS = ("model", "messages", "input", "system", "instructions", "stream", "background")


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


def provider_data(part: Json, api: str) -> Json:
    """What any model of `api` attached to a part."""
    # AI SDK files a rejected call's data under its result, and a provider's item is a data part.
    fields = ("callProviderMetadata", "providerMetadata", "resultProviderMetadata", "data")
    metadata = next((part[field] for field in fields if part.get(field)), None)
    data = metadata.get(api) if isinstance(metadata, dict) else None
    return data if isinstance(data, dict) else {}


class Author:
    """Marks what a model attaches to a part, so that it goes back to that model only.

    Many providers speak each API, and each refuses the signatures and the extra fields of the others.
    """

    def __init__(self, api: str, model: str) -> None:
        self._api = api
        self._mark = blake2b(dumps(model), digest_size=4).hexdigest()  # clients see it, and need not learn the name

    def sign(self, data: Json) -> Json:
        return {self._api: {**data, "by": self._mark}}

    def data_in(self, part: Json) -> Json:
        """What this model attached to a part. Data with no mark is older than marks, and counts as its own."""
        data = provider_data(part, self._api)
        return data if data.get("by", self._mark) == self._mark else {}


def system_text(request: ModelRequest) -> str:
    """The instructions and the history's system messages, for an API that takes them in one place."""
    texts = [request.instructions, *(text_of(one) for one in request.messages if one["role"] == "system")]
    return "\n\n".join(filter(None, texts))


def id_to_send(call: Json, data: Json) -> str:
    """A call keeps its id for the model that made it, which has `data` in it. Any other gets one that it will take."""
    id: str = call["toolCallId"]
    return id if data or PORTABLE_ID.fullmatch(id) else own_call_id(id)


def said_in(part: Json) -> str:
    """What an assistant's text or file part says. Few APIs take a file from the assistant."""
    if part["type"] == "file":
        return f"[A file of type {part['mediaType']} was generated here.]"
    return str(part["text"])


def paragraphs(texts: Iterable[str]) -> str:
    """Texts that were apart, as one. A blank line goes where they would otherwise run together."""
    joined = ""
    for text in texts:
        runs_together = joined[-1:].strip() and text[:1].strip(" \t\n.,;:!?)")
        joined += f"\n\n{text}" if runs_together else text
    return joined


def result_of(call: Json) -> tuple[str, list[Json]]:
    """What the model is told of a settled call, and the file parts that go with it."""
    if call["state"] == "output-available":
        text = as_text(call.get("output"))
        if '"data:' not in text:  # quicker than looking through every output for files
            return text, []
        output, files = split_files(call.get("output"))
        return as_text(output), files
    if call["state"] == "output-error":
        return f"Error: {call.get('errorText') or 'the call failed.'}", []
    reason = denial_reason(call)
    denial = "The user denied this call, so it did not run."
    return (f"{denial} Their reason: {reason}" if reason else denial), []


def denial_reason(call: Json) -> object:
    """What the user gave as their reason, if anything. An imported call's `approval` may be of any type."""
    approval = call.get("approval")
    return approval.get("reason") if isinstance(approval, dict) else None
