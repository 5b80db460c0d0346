"""The checks that every protocol makes on what a client sends."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct

from perdure.core.codecs.draft import is_call
from perdure.core.policy import MAX_ID_LENGTH, MAX_NESTING
from perdure.core.text import Json, loads

T = TypeVar("T")

_STRING_FIELDS = {"text": ("text",), "reasoning": ("text",), "file": ("url", "mediaType")}
"""The fields that each type of part must have as strings."""
_EMITTED_FIELDS = {
    "file": ("url", "mediaType"),
    "source-url": ("sourceId", "url"),
    "source-document": ("sourceId", "mediaType", "title"),
}
_CALL_FIELDS = ("toolCallId", "state")


class BadRequest(ValueError):
    """What a client sent cannot be used. The message is for the client."""


class _Message(Struct):
    id: str
    role: Literal["user", "assistant", "system"]
    parts: list[Json]
    metadata: Any = None


class DeclaredTool(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


def parse(data: bytes | str | Raw, shape: type[T], what: str, hook: Callable[[type, Any], Any] | None = None) -> T:
    try:
        value: T = loads(data, shape, hook)
    except msgspec.DecodeError as error:
        raise BadRequest(f"Invalid {what}: {error}") from None
    return value


def convert(value: object, shape: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise BadRequest(f"Invalid {what}: {error}") from None


def check_id(id: str, what: str) -> str:
    if not 0 < len(id) <= MAX_ID_LENGTH or not id.isprintable():
        raise BadRequest(f"The {what} must be 1 to {MAX_ID_LENGTH} printable characters, not {id[:40]!r}.")
    return id


def shallow(value: T, what: str) -> T:
    """`value`, if it nests no deeper than the limit."""
    level: list[Any] = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise BadRequest(f"The {what} nests more than {MAX_NESTING} levels deep.")


def json_object(arguments: str) -> Json:
    """A call's arguments. The error is for the model that wrote them."""
    try:
        value: Json = shallow(loads(arguments, Json), "arguments")
    except (msgspec.DecodeError, BadRequest) as error:
        raise BadRequest(f"The arguments are not one complete JSON object ({error}). Call again.") from None
    return value


def checked_message(value: object) -> Json:
    """A UI message of any role, with only the fields that are stored."""
    message = convert(shallow(value, "message"), _Message, "message")
    for part in message.parts:
        _check_part(part)
    checked = {"id": check_id(message.id, "message id"), "role": message.role, "parts": message.parts}
    if message.metadata is not None:
        checked["metadata"] = message.metadata
    return checked


def _check_part(part: Json) -> None:
    kind = part.get("type")
    if not isinstance(kind, str):
        raise BadRequest("Each part of a message needs a `type`.")
    needed = _CALL_FIELDS if _could_pass_for_a_call(part) else _STRING_FIELDS.get(kind, ())
    _check_strings(part, needed)


def _check_strings(part: Json, names: Sequence[str]) -> None:
    for name in names:
        if not isinstance(part.get(name), str):
            raise BadRequest(f"A {part['type'][:40]!r} part needs the string field `{name}`.")


def _could_pass_for_a_call(part: Json) -> bool:
    """Clients and apps often tell a call by its id alone, so a stray id is held to the same rules."""
    return is_call(part) or "toolCallId" in part


def checked_emitted_part(value: object) -> Json:
    """A part that a tool adds to the reply."""
    part = convert(shallow(value, "part"), Json, "part")
    kind = str(part.get("type"))
    if kind.startswith("data-") and "data" in part and isinstance(part.get("id", ""), str):
        return part
    if kind not in _EMITTED_FIELDS:
        raise BadRequest(f"A tool emits a source, a file, or a `data-*` part with `data`, not this {kind[:40]!r} part.")
    _check_strings(part, _EMITTED_FIELDS[kind])
    return part


def checked_user_message(value: object) -> Json:
    message = checked_message(value)
    if message["role"] != "user":
        raise BadRequest(f"Only a user message can be sent, not a {message['role']} message.")
    for part in message["parts"]:
        kind = part["type"]
        is_content = kind in ("text", "file") or kind.startswith("data-")
        if not is_content or _could_pass_for_a_call(part):
            raise BadRequest(f"A user message holds text, file and data parts, not {kind[:40]!r}.")
    return message


def sent_message(value: object) -> Json:
    """A user message that is to be answered. A model would be asked nothing by a blank one, and some refuse it."""
    message = checked_user_message(value)
    if all(part["type"] == "text" and not part["text"].strip() for part in message["parts"]):
        raise BadRequest("The message is blank: it has no text, file or data part with anything in it.")
    return message


def text_message(id: str, text: str) -> Json:
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}


def client_tools(tools: Sequence[DeclaredTool]) -> list[Json]:
    no_arguments = {"type": "object", "properties": {}}
    listed = [
        {
            "name": check_id(tool.name, "tool name"),
            "description": tool.description or "",
            "parameters": tool.parameters or no_arguments,
        }
        for tool in tools
    ]
    return shallow(listed, "list of tools")


def is_shallow_output(output: object) -> bool:
    """A server tool's output comes back with the history, and may be deeper than a client's is allowed to be."""
    try:
        shallow(output, "tool output")
    except BadRequest:
        return False
    return True
