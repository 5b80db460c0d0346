"""The input items of a request to the Responses API.

The API refuses an item that has lost its partner:

- Reasoning needs its content, and the item that followed it, named by its id.
- An item that followed reasoning needs that reasoning. A message or a function call can do without, if it has no id.
- A call needs its output, and an output its call. Only a program of the turn under way may still lack its output.

Taking one item out can orphan another, so the rules are applied until nothing changes.
"""

from collections.abc import Iterator
from typing import NamedTuple

from perdure.adapters.models.attachments import Attachment, check_question, content_of
from perdure.adapters.models.body import Author, result_of, said_in
from perdure.adapters.models.openai_responses.items import is_approval_request, is_output, wants_output
from perdure.core.codecs.draft import tool_name
from perdure.core.prompt import is_our_call, is_provider_item, steps, text_of
from perdure.core.request import ModelRequest, ToolSchema
from perdure.core.text import Json, as_text
from perdure.core.turn.from_model import own_call_id

MAX_ID_CHARS = 64

_NEED_NO_REASONING = ("message", "function_call", "compaction", "mcp_list_tools")


class _Entry(NamedTuple):
    item: Json
    reasoning: str | None = None
    """The id of the reasoning that came before it in its response."""


def tool_of(tool: ToolSchema) -> Json:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": False,  # strict mode is the default here, and it refuses a schema with an optional argument
    }


def items_of(request: ModelRequest, author: Author) -> list[Json]:
    check_question(request, _attach)
    entries = list(_entries(request, author))
    kept = _without_orphans(entries)
    while len(kept) < len(entries):
        entries = kept
        kept = _without_orphans(entries)
    reasoning = _reasoning_in(kept)
    programs = {entry.item.get("call_id") for entry in kept if entry.item.get("type") == "program"}
    return [_as_sent(entry, reasoning, programs) for entry in kept]


def _entries(request: ModelRequest, author: Author) -> Iterator[_Entry]:
    for message in request.messages:
        if message["role"] == "assistant":
            for step in steps(message):
                yield from _step(step, author)
        elif message["role"] == "system":
            yield _Entry({"role": "system", "content": text_of(message)})
        else:
            yield _Entry({"role": "user", "content": _content(message["parts"])})


def _content(parts: list[Json]) -> list[Json]:
    return [_text(item) if isinstance(item, str) else item for item in content_of(parts, _attach)]


def _text(text: str) -> Json:
    return {"type": "input_text", "text": text}


def _attach(file: Attachment) -> Json | None:
    if file.is_image:
        return {"type": "input_image", "image_url": file.url, "detail": "auto"}
    if file.is_pdf and file.encoded is None:
        return {"type": "input_file", "file_url": file.url}
    if file.is_pdf:
        return {"type": "input_file", "filename": file.name, "file_data": file.url}
    return None


def _step(parts: list[Json], author: Author) -> list[_Entry]:
    """The items of one step, then the outputs of its calls."""
    entries: list[_Entry] = []
    outputs = []
    latest_reasoning = None
    for part in parts:
        data = author.data_in(part)
        reasoning = data.get("reasoningId")
        if part["type"] == "file" and "image" in data:
            entries.append(_Entry({**data["image"], "result": part["url"].partition(",")[2]}, reasoning))
        elif part["type"] in ("text", "file"):
            entries.append(_Entry(_message(said_in(part), data.get("message")), reasoning))
        elif is_our_call(part):
            call, output = _call(part, data)
            entries.append(_Entry(call, reasoning))
            outputs.append(_Entry(output))
        elif part["type"] == "reasoning" and isinstance(data.get("item"), dict):
            entries.append(_Entry(data["item"]))
            latest_reasoning = data["item"].get("id")
        elif is_provider_item(part) and isinstance(data.get("item"), dict):
            entries.append(_Entry(data["item"], reasoning))
        elif data.get("outputIsItem") and isinstance(part.get("output"), dict):
            entries.append(_Entry(part["output"], reasoning or latest_reasoning))  # format 1 did not record it
    return entries + outputs


def _message(text: str, identity: object) -> Json:
    if not isinstance(identity, dict):
        return {"role": "assistant", "content": text}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {**identity, "type": "message", "role": "assistant", "status": "completed", "content": content}


def _call(part: Json, data: Json) -> tuple[Json, Json]:
    id = part["toolCallId"]
    if len(id) > MAX_ID_CHARS:
        id = own_call_id(id)
    call = {"type": "function_call", "call_id": id, "name": tool_name(part), "arguments": as_text(part["input"])}
    call |= data.get("fields", {})
    if data.get("itemId"):
        call["id"] = data["itemId"]
    text, files = result_of(part)
    output = {
        "type": "function_call_output",
        "call_id": id,
        "output": [_text(text), *_content(files)] if files else text,
    }
    if "caller" in call:
        output["caller"] = call["caller"]
    return call, output


def _reasoning_in(entries: list[_Entry]) -> set[str | None]:
    """What an entry's `reasoning` may be."""
    return {None, *(entry.item.get("id") for entry in entries if entry.item.get("type") == "reasoning")}


def _without_orphans(entries: list[_Entry]) -> list[_Entry]:
    items = [entry.item for entry in entries]
    reasoning = _reasoning_in(entries)
    calls = {item["call_id"] for item in items if wants_output(item)}
    outputs = {item.get("call_id") for item in items if is_output(item)}
    turn_begins = max((at for at, item in enumerate(items) if item.get("role") == "user"), default=0)

    def stands(at: int, entry: _Entry) -> bool:
        item = entry.item
        kind = item.get("type", "message")
        if kind == "reasoning":
            # A bare id is no use: the provider does not keep the items of a response that was cut.
            has_content = item.get("encrypted_content") or item.get("content")
            return bool(has_content) and any(_follows(item, following) for following in entries[at + 1 : at + 2])
        if is_approval_request(item) or not (entry.reasoning in reasoning or kind in _NEED_NO_REASONING):
            return False
        if wants_output(item):
            return item["call_id"] in outputs or (kind == "program" and at > turn_begins)
        return not (is_output(item) and item.get("call_id")) or item["call_id"] in calls

    return [entry for at, entry in enumerate(entries) if stands(at, entry)]


def _follows(reasoning: Json, following: _Entry) -> bool:
    return following.item.get("type") == "reasoning" or following.reasoning == (reasoning.get("id") or None)


def _as_sent(entry: _Entry, reasoning: set[str | None], programs: set[str | None]) -> Json:
    item = {name: value for name, value in entry.item.items() if name != "created_by"}  # it is only ever output
    match item:
        case {"caller": {"caller_id": str(caller)}} if caller not in programs:
            del item["caller"]
    kind = item.get("type")
    if kind in ("message", "function_call") and entry.reasoning not in reasoning:
        item.pop("id", None)
    if kind == "message" and "id" not in item:
        phase = {"phase": item["phase"]} if "phase" in item else {}
        return {"role": "assistant", "content": item["content"][0]["text"], **phase}
    return item
