"""The ways in which one message is made leaner. Each says so to the model, where it takes away what could be missed.

    shorten   A long result, input or text keeps its beginning and its end.
    bare      No reasoning, and nothing that only one provider understands.
    no-files  A note stands for each attachment, and for each file in a tool's result.
    plain     Calls and their results are told as text.
    omit      The message is left out. A reply under way keeps its calls, or they would be made again.

One more kind, `no-summary`, is about the summary that ends at a message, and leaves the message alone.
"""

from collections.abc import Callable, Iterable
from typing import Any

from perdure.core.codecs.draft import is_call, tool_name
from perdure.core.model import PROVIDER_ITEM
from perdure.core.state.records import Trim
from perdure.core.text import Json, dumps

RELAY_MARK = "perdure"
"""The key, in a call's provider metadata, that marks it as a sub-agent's. It is for people, and no model sees it."""
FILE_SIZE = 6000
"""What a file counts for at most, in characters. An image costs a model far less than its base64 suggests."""

_PROVIDER_FIELDS = ("providerMetadata", "callProviderMetadata", "resultProviderMetadata")
_RESULT_LEFT_OUT = "[The call has a result, but it is left out here because the provider refused it.]"


def trimmed(message: Json, trims: Iterable[Trim], number: int, *, under_way: bool = False) -> Json | None:
    """The message with this number, under the trims that cover it. None if it is left out."""
    parts = message["parts"]
    covering = [trim for trim in trims if trim.first <= number <= trim.last]
    if not covering and not any(map(_is_relayed, parts)):
        return message
    if not under_way and any(trim.kind == "omit" and _reach(trim, number, parts) == len(parts) for trim in covering):
        return None
    lean: list[Json] = []
    for index, part in enumerate(parts):
        on_part = [trim for trim in covering if index < _reach(trim, number, parts)]
        lean += _trimmed_part(part, on_part, under_way=under_way)
    return message | {"parts": lean}


def _reach(trim: Trim, number: int, parts: list[Json]) -> int:
    """How many of a message's parts a trim covers. What a reply gained after it was trimmed is sent as it is."""
    return len(parts) if trim.parts is None or number != trim.last else min(trim.parts, len(parts))


def _trimmed_part(part: Json, trims: list[Trim], *, under_way: bool) -> list[Json]:
    if _is_relayed(part):
        return []
    kinds = {trim.kind for trim in trims}
    if "bare" in kinds:
        if _is_the_providers(part):
            return []
        part = {name: value for name, value in part.items() if name not in _PROVIDER_FIELDS}
    if "no-files" in kinds:
        part = _text(_file_note(part)) if part["type"] == "file" else _with_files_as(_file_note, part)
    if "omit" in kinds and is_call(part) and "output" in part:
        part = part | {"output": _RESULT_LEFT_OUT}
    if "shorten" in kinds:
        limit = min(trim.limit for trim in trims if trim.kind == "shorten")
        part = _shortened_part(part, limit, under_way=under_way)
    if "plain" in kinds and is_call(part) and not under_way:
        part = _text(call_as_text(part))
    return [part]


def _is_relayed(part: Json) -> bool:
    data = part.get("callProviderMetadata")
    return isinstance(data, dict) and RELAY_MARK in data


def _is_the_providers(part: Json) -> bool:
    return part["type"] in ("reasoning", f"data-{PROVIDER_ITEM}") or bool(part.get("providerExecuted"))


def _shortened_part(part: Json, limit: int, *, under_way: bool) -> Json:
    if part["type"] == "text":
        return part if under_way else part | {"text": shortened(part["text"], 2 * limit)}
    if not is_call(part) or part.get("providerExecuted"):
        return part
    part = dict(part)
    for field in ("output", "errorText"):
        if field in part and size_of(part[field]) > limit:
            part[field] = shortened(_value_as_text(part[field]), limit)
    if size_of(part.get("input")) > limit:
        part["input"] = {"shortened": shortened(_value_as_text(part["input"]), limit)}
    return part


def shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    note = f"\n[... shortened to fit: the whole is {len(text):,} characters ...]\n"
    kept = max(0, limit - len(note))
    tail = kept // 3
    return text[: kept - tail] + note + text[len(text) - tail :]


def size_of(value: Any) -> int:
    """About how many characters a model reads for a JSON value."""
    if isinstance(value, str):
        return len(value)
    return len(dumps(_with_files_as(lambda file: "x" * min(FILE_SIZE, len(file["url"])), value)))


def call_as_text(part: Json) -> str:
    result = part["output"] if "output" in part else part.get("errorText", "none")
    return f"[Called {tool_name(part)} with {_value_as_text(part.get('input'))}. Result: {_value_as_text(result)}]"


def message_as_text(message: Json) -> str:
    """A message for someone who reads only text."""
    pieces = []
    for part in message["parts"]:
        if part["type"] == "text":
            pieces.append(part["text"])
        elif part["type"] == "file":
            pieces.append(f"[Attached: {_name_of(part)}]")
        elif is_call(part):
            pieces.append(call_as_text(part))
    return "\n".join(pieces)


def _value_as_text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(_with_files_as(_file_note, value)).decode()


def _with_files_as(replacement: Callable[[Json], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_with_files_as(replacement, item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "file" and isinstance(value.get("url"), str):
        return replacement(value)
    return {name: _with_files_as(replacement, item) for name, item in value.items()}


def _file_note(file: Json) -> str:
    return f"[A file is left out here: {_name_of(file)}]"


def _name_of(file: Json) -> str:
    return " ".join(str(file[field])[:100] for field in ("filename", "mediaType") if file.get(field))


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
