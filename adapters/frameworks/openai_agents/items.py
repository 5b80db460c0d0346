"""Between the history and the input items of the OpenAI Agents SDK."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from agents import ToolOutputFileContent, ToolOutputImage, ToolOutputText
from openai.types.responses import Response, ResponseFunctionToolCall

from perdure.adapters.frameworks.history import UNREADABLE_FILE, denial
from perdure.adapters.frameworks.recorder import source, usage_of
from perdure.adapters.models.body import provider_data
from perdure.adapters.models.calls import count
from perdure.adapters.models.findings import file_from
from perdure.core.codecs.draft import is_call, is_settled, tool_name
from perdure.core.model import Finish, ModelEvent, ProviderToolCall, ToolCall
from perdure.core.prompt import split_files, text_of
from perdure.core.text import Json, as_text, dumps

_KEY = "openai_agents"
_CALL_FIELDS = ("id", "namespace", "provider_data")


def input_items(history: Iterable[Json]) -> list[Any]:
    items: list[Json] = []
    for message in history:
        parts = message["parts"]
        if message["role"] == "assistant":
            items += _response_items(message)
        elif message["role"] == "user" and any(part["type"] == "file" for part in parts):
            content = [_content(part) for part in parts if part["type"] in ("text", "file")]
            items.append({"role": "user", "content": content})
        else:
            items.append({"role": message["role"], "content": text_of(message)})
    return items


def failure_text(error: str) -> str:
    """An item has no way to say that its call failed."""
    return f"Error: {error}"


def _response_items(message: Json) -> Iterator[Json]:
    calls = [part for part in message["parts"] if is_call(part)]
    text = text_of(message)
    before = provider_data(calls[0], _KEY).get("before") if calls else None
    if before:
        yield from before
    elif text:
        yield {"role": "assistant", "content": text}
    for part in calls:
        # A provider refuses a call's own id without the reasoning that came with it.
        data = provider_data(part, _KEY)
        kept = {name: value for name, value in data.items() if name in _CALL_FIELDS and (before or name != "id")}
        arguments = dumps(part["input"]).decode()
        yield {
            "type": "function_call",
            "call_id": part["toolCallId"],
            "name": tool_name(part),
            "arguments": arguments,
            **kept,
        }
    for part in filter(is_settled, calls):
        yield {"type": "function_call_output", "call_id": part["toolCallId"], "output": _result(part)}


def _result(part: Json) -> str | list[Json]:
    if part["state"] == "output-denied":
        return failure_text(denial(part))
    if part["state"] == "output-error":
        return failure_text(part.get("errorText") or "")
    told, files = split_files(part.get("output"))
    return [{"type": "input_text", "text": as_text(told)}, *map(_content, files)] if files else as_text(told)


def _content(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    url = part["url"]
    if not url.startswith(("http://", "https://", "data:")):
        return {"type": "input_text", "text": UNREADABLE_FILE}
    if part["mediaType"].startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if url.startswith("data:"):
        return {"type": "input_file", "file_data": url, "filename": part.get("filename") or "file"}
    return {"type": "input_file", "file_url": url}


def for_model(output: Any) -> Any:
    """A tool's output, with each `File` in it as one of the SDK's."""
    told, files = split_files(output)
    return [ToolOutputText(text=as_text(told)), *map(_native_file, files)] if files else output


def _native_file(file: Json) -> ToolOutputImage | ToolOutputFileContent:
    if file["mediaType"].startswith("image/"):
        return ToolOutputImage(image_url=file["url"])
    return ToolOutputFileContent(file_data=file["url"], filename=file.get("filename") or "file")


def for_storage(output: Any) -> Any:
    """What a tool returned, with each of the SDK's files in it as a `File`."""
    match output:
        case ToolOutputText():
            return output.text
        case (
            ToolOutputImage(image_url=str(url))
            | ToolOutputFileContent(file_data=str(url))
            | {"type": "image", "image_url": str(url)}
            | {"type": "file", "file_data": str(url)}
        ) if url.startswith("data:"):
            return {"type": "file", "mediaType": url.removeprefix("data:").partition(";")[0], "url": url}
        case list() | tuple():
            return [for_storage(item) for item in output]
    return output


def calls_in(output: Sequence[Any], indexes: Sequence[int]) -> list[ToolCall]:
    """`indexes` are those under which the calls were streamed."""
    calls = [item for item in output if isinstance(item, ResponseFunctionToolCall)]
    said = [_as_json(item) for item in output if item.type in ("reasoning", "message")]
    whole = []
    for position, call in enumerate(calls):
        kept = {name: value for name, value in _as_json(call).items() if name in _CALL_FIELDS}
        if position == 0 and any(item["type"] == "reasoning" for item in said):
            kept["before"] = said  # a provider needs its reasoning back with the calls that it led to
        index = indexes[position] if position < len(indexes) else -1 - position
        whole.append(ToolCall(index, call.call_id, call.name, call.arguments, {_KEY: kept} if kept else None))
    return whole


def findings_in(item: Any) -> Iterator[ModelEvent]:
    """The citations of a whole message, or the work of a hosted tool."""
    fields = _as_json(item)
    if item.type == "message":
        for note in [note for content in fields["content"] for note in content.get("annotations", ())]:
            yield source(note.get("url"), note.get("title"), note.get("filename"))
    elif item.type == "image_generation_call" and fields.get("result"):
        yield file_from([fields["result"]], f"image/{fields.get('output_format', 'png')}")
    elif item.type.endswith("_call") and item.type != "function_call":
        outputs = {name: fields.pop(name) for name in ("status", "results", "outputs", "output") if name in fields}
        yield ProviderToolCall(fields.pop("id", ""), fields.pop("type").removesuffix("_call"), fields, outputs)


def finish_of(response: Response) -> Finish:
    usage = _as_json(response.usage) if response.usage else None
    counts = usage_of(
        input_tokens=count(usage, "input_tokens"),
        output_tokens=count(usage, "output_tokens"),
        reasoning_tokens=count(usage, "output_tokens_details", "reasoning_tokens"),
        cached_tokens=count(usage, "input_tokens_details", "cached_tokens"),
        cache_write_tokens=count(usage, "input_tokens_details", "cache_write_tokens"),
    )
    return Finish(usage=counts, model=response.model)


def _as_json(item: Any) -> Json:
    fields: Json = item.model_dump(mode="json", exclude_none=True, warnings=False)
    return fields
