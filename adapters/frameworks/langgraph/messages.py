"""Between the history and LangChain's messages."""

from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.outputs import LLMResult

from perdure.adapters.chat import new_id
from perdure.adapters.frameworks.history import UNREADABLE_FILE, denial
from perdure.adapters.frameworks.recorder import source, usage_of
from perdure.adapters.models.body import provider_data
from perdure.adapters.models.calls import PendingCalls, count
from perdure.adapters.runtime.invocation import as_json
from perdure.core.codecs.draft import is_call, parsed, tool_name
from perdure.core.model import File, Finish, ModelEvent, Reasoning, ToolCall
from perdure.core.prompt import split_files, text_of
from perdure.core.text import Json, as_text, dumps

CHECKPOINT_LOST = "This call was approved but not run, because the graph's checkpoint was lost. Call it again."

FAILED = "The tool failed."
"""In place of an error message's own text, which `handle_tool_errors` may have made from an exception's."""

_KEY = "langchain"
_CALL_BLOCKS = ("tool_use", "tool_call", "tool_call_chunk", "function_call")
_END_MARKS = ("finish_reason", "stop_reason", "status")
_CUT_SHORT = ("length", "incomplete", "max_tokens", "content_filter", "model_context_window_exceeded", "refusal")


def langchain_messages(history: Iterable[Json]) -> list[BaseMessage]:
    messages: list[BaseMessage] = []
    for message in history:
        id = message["id"]
        parts = message["parts"]
        if message["role"] == "system":
            messages.append(SystemMessage(text_of(message), id=id))
        elif message["role"] == "user":
            blocks: list[str | Json] = [_block(part) for part in parts if part["type"] in ("text", "file")]
            has_files = any(part["type"] == "file" for part in parts)
            messages.append(HumanMessage(blocks if has_files else text_of(message), id=id))
        else:
            calls = [part for part in parts if is_call(part)]
            native = provider_data(calls[0], _KEY) if calls else {}
            wanted = [{"id": part["toolCallId"], "name": tool_name(part), "args": part["input"]} for part in calls]
            messages.append(AIMessage(**{"content": text_of(message), **native}, id=id, tool_calls=wanted))
            for part in calls:
                result = recorded_result(part, part["toolCallId"])
                result.id = f"{id}-{part['toolCallId']}"
                messages.append(result)
    return messages


def recorded_result(part: Json, call_id: str) -> ToolMessage:
    name = tool_name(part)
    if part["state"] == "output-available":
        return tool_message(call_id, name, part.get("output"))
    error = denial(part) if part["state"] == "output-denied" else part.get("errorText", CHECKPOINT_LOST)
    return tool_message(call_id, name, error, failed=True)


def tool_message(call_id: str, name: str, output: Any, *, failed: bool = False) -> ToolMessage:
    told, files = split_files(output)
    text = as_text(told)
    content: Any = [{"type": "text", "text": text}, *map(_block, files)] if files else text
    status = "error" if failed else "success"
    return ToolMessage(content, id=new_id(), tool_call_id=call_id, name=name, status=status)


def output_of(message: ToolMessage) -> Any:
    """LangChain has made JSON text of a tool's dict or list, and clients are to get the value."""
    content = message.content
    if isinstance(content, str):
        return parsed(content) if content.startswith(("{", "[")) else as_json(content)
    return as_json([_file_in(block) or block for block in content])


def events_of(message: AIMessage) -> Iterator[ModelEvent]:
    """All of a message, or of a piece of one, but its calls."""
    if isinstance(message.content, str) and not message.additional_kwargs:
        yield message.content
        return
    blocks: list[Any] = message.content_blocks
    for block in blocks:
        if block["type"] == "text":
            yield block.get("text", "")
            citations = [note for note in block.get("annotations") or () if note.get("type") == "citation"]
            yield from (source(citation.get("url"), citation.get("title")) for citation in citations)
        elif block["type"] == "reasoning":
            yield Reasoning(block.get("reasoning", ""))
        else:
            file = _file_in(block)
            yield from [file] if file else []


def finish_of(result: LLMResult) -> Finish:
    generations = [generation for choices in result.generations for generation in choices]
    message = getattr(generations[0], "message", None) if generations else None
    usage = getattr(message, "usage_metadata", None)
    counts = usage_of(
        input_tokens=count(usage, "input_tokens"),
        output_tokens=count(usage, "output_tokens"),
        reasoning_tokens=count(usage, "output_token_details", "reasoning"),
        cached_tokens=count(usage, "input_token_details", "cache_read"),
        cache_write_tokens=count(usage, "input_token_details", "cache_creation"),
    )
    return Finish(usage=counts, model=getattr(message, "response_metadata", {}).get("model_name"))


def _file_in(block: object) -> File | None:
    """A block that holds its bytes, in LangChain's form, OpenAI's or Anthropic's."""
    match block:
        case (
            {"base64": str(encoded), "mime_type": str(media_type)}
            | {"source_type": "base64", "data": str(encoded), "mime_type": str(media_type)}
            | {"source": {"type": "base64", "data": str(encoded), "media_type": str(media_type)}}
        ):
            pass
        case {"image_url": {"url": str(url)}} if url.startswith("data:") and ";base64," in url:
            media_type, _, encoded = url.removeprefix("data:").partition(";base64,")
        case _:
            return None
    try:
        return File(b64decode(encoded), media_type)
    except ValueError:
        return None


def whole_calls(message: AIMessage, streamed: PendingCalls) -> Sequence[ToolCall]:
    """A response's calls with the arguments as they came, since LangChain mends those that were cut off."""
    if not streamed.all:
        for call in message.tool_calls:
            streamed.open(call["id"] or "", call["name"]).add(dumps(as_json(call["args"])).decode())
        for invalid in message.invalid_tool_calls:
            streamed.open(invalid["id"] or "", invalid["name"] or "").add(invalid["args"] or "")
    native = _native(message) if streamed.all else None
    if native:
        streamed.all[0].data = {_KEY: native}
    reason = str(next(filter(None, map(message.response_metadata.get, _END_MARKS)), ""))
    events = streamed.finish("length" if reason.lower() in _CUT_SHORT else "stop", reason)
    return [event for event in events if isinstance(event, ToolCall)]


def was_cut(pieces: Sequence[AIMessage]) -> bool:
    """Whether a stream lacks the end that its provider always marks. LangChain takes it for a whole answer."""
    if pieces[0].response_metadata.get("model_provider") not in ("openai", "anthropic"):
        return False
    return not any(piece.response_metadata.get(key) for piece in reversed(pieces) for key in _END_MARKS)


def _native(message: AIMessage) -> Json:
    """What a provider needs back with its calls, such as signed thinking."""
    native: Json = {}
    extra = {k: v for k, v in message.additional_kwargs.items() if k not in ("tool_calls", "function_call") and v}
    if extra:
        native["additional_kwargs"] = extra
    blocks = [block for block in message.content if isinstance(block, dict)] if message.content != "" else []
    if any(block.get("type") not in ("text", *_CALL_BLOCKS) for block in blocks):
        native["content"] = [block for block in blocks if block.get("type") not in _CALL_BLOCKS]
        metadata = message.response_metadata
        native["response_metadata"] = {k: metadata[k] for k in ("model_provider", "output_version") if k in metadata}
    return as_json(native)  # type: ignore[no-any-return]


def _block(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    url = part["url"]
    media_type = part["mediaType"]
    kind = media_type.partition("/")[0]
    block = {"type": kind if kind in ("image", "audio", "video") else "file", "mime_type": media_type}
    if url.startswith(("http://", "https://")):
        return block | {"url": url}
    if url.startswith("data:") and ";base64," in url:
        return block | {"base64": url.partition(";base64,")[2]}
    return {"type": "text", "text": UNREADABLE_FILE}
