"""From a stored history to one that any provider accepts.

Histories can be imported, so nothing here assumes that we wrote them. A part that needs no repair is shared with the
input, which is never changed.
"""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from perdure.core.codecs.draft import is_call, is_settled, tool_name
from perdure.core.model import PROVIDER_ITEM
from perdure.core.text import Json, loads

_NEVER_RAN = {
    "input-streaming": "This call was cut off before its arguments were complete. It did not run.",
    "approval-requested": "This call needed an approval that was never given. It did not run.",
}
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_UNKNOWN = "This call was interrupted and no result was recorded. It may or may not have taken effect."


def repair(messages: Iterable[Json]) -> list[Json]:
    """AI SDK UI messages in which every call has a unique id, a valid name, an object for input and one result.

    Cut reasoning and empty text are dropped, and so is a message that is left with nothing to say to a model.
    """
    ids = _CallIds()
    repaired = []
    for message in messages:
        role = message.get("role")
        stored = message.get("parts")
        if role not in ("system", "user", "assistant") or not isinstance(stored, list):
            continue
        parts = []
        for part in stored:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind == "text":
                if part.get("text") and isinstance(part["text"], str):
                    parts.append(part)
            elif kind == "reasoning":
                if part.get("state") != "streaming" and isinstance(part.get("text"), str):
                    parts.append(part)
            elif kind == "file":
                if isinstance(part.get("url"), str) and isinstance(part.get("mediaType"), str):
                    parts.append(part)
            elif isinstance(kind, str):
                if not is_call(part):
                    parts.append(part)
                elif role == "assistant":
                    parts.append(_answered(_named(part), ids.claim(part.get("toolCallId"))))
        if any(map(_has_content, parts)):
            repaired.append(message if parts == stored else {**message, "parts": parts})
    return repaired


def steps(message: Json) -> list[list[Json]]:
    """The parts of an assistant message, grouped by the model response that they came from.

    Results are sent between responses, so text or reasoning after a call of ours begins a step even with no
    `step-start`. A step with nothing but reasoning is left out: providers refuse reasoning that leads nowhere.
    """
    found: list[list[Json]] = [[]]
    awaits_results = False
    for part in message["parts"]:
        kind = part["type"]
        if kind == "step-start" or (awaits_results and kind in ("text", "reasoning")):
            found.append([])
            awaits_results = False
        if kind != "step-start":
            found[-1].append(part)
            awaits_results = awaits_results or (kind != "text" and is_our_call(part))
    return [step for step in found if any(map(_has_content, step))]


def text_of(message: Json) -> str:
    return "".join([part["text"] for part in message["parts"] if part["type"] == "text"])


def outputs_by_call(message: Json | None) -> dict[str, Any]:
    """What a reply shows as each call's output, by the call's id."""
    parts = message["parts"] if message else []
    return {part["toolCallId"]: part.get("output") for part in parts if "toolCallId" in part}


def is_our_call(part: Json) -> bool:
    """Whether a part is a call that the server or a client answers, and not one that the provider ran."""
    return is_call(part) and not part.get("providerExecuted")


def is_provider_item(part: Json) -> bool:
    return bool(part["type"] == f"data-{PROVIDER_ITEM}")


def split_files(output: Any) -> tuple[Any, list[Json]]:
    """A tool's output with a few words in place of each `File` in it, and those files, which are file parts.

    Only a data URL counts. A tool may pass on JSON from anywhere, and that must not make a provider fetch a link.
    """
    files: list[Json] = []

    def without_files(value: Any) -> Any:
        match value:
            case {"type": "file", "mediaType": str(media_type), "url": str(url)} if url.startswith("data:"):
                files.append(value)
                return f"[File {len(files)}: {value.get('filename') or media_type}]"
            case dict():
                return {key: without_files(item) for key, item in value.items()}
            case list():
                return [without_files(item) for item in value]
        return value

    try:
        return without_files(output), files
    except RecursionError:
        return output, []


class _CallIds:
    """The first call with an id keeps it, so a growing history keeps its ids and the provider's prompt cache."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._made = 0

    def claim(self, id: object) -> str:
        while not id or not isinstance(id, str) or id in self._taken:
            self._made += 1
            id = f"call{self._made:05}"  # nine alphanumerics, the only form that Mistral accepts
        self._taken.add(id)
        return id


def _has_content(part: Json) -> bool:
    kind = part["type"]
    if kind == "text":
        return bool(part["text"]) and not part["text"].isspace()
    return kind == "file" or is_call(part) or is_provider_item(part)


def _named(part: Json) -> Json:
    """A model can make up a name that its own provider refuses to be sent back."""
    name = tool_name(part)
    valid = _NOT_IN_A_NAME.sub("_", name)[:64] or "unnamed"
    return part if valid == name else {**part, "type": "dynamic-tool", "toolName": valid}


def _answered(part: Json, id: str) -> Json:
    if is_settled(part) and id == part.get("toolCallId") and isinstance(part.get("input"), dict):
        return part
    call = {**part, "toolCallId": id, "input": _as_object(part.get("input"))}
    if is_settled(call):
        return call
    call.pop("output", None)
    call.pop("preliminary", None)
    approval = call.get("approval")
    if isinstance(approval, dict) and approval.get("approved") is False:
        return {**call, "state": "output-denied"}
    return {**call, "state": "output-error", "errorText": _NEVER_RAN.get(str(call.get("state")), _UNKNOWN)}


def _as_object(value: object) -> Json:
    if isinstance(value, str):
        try:
            value = loads(value)
        except msgspec.DecodeError:
            return {}
    return value if isinstance(value, dict) else {}
