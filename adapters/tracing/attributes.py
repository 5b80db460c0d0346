"""What the GenAI conventions call the things that we know."""

from collections.abc import Iterable, Mapping
from typing import Any

from perdure.core.codecs.draft import is_call, tool_name
from perdure.core.model import Finish
from perdure.core.request import ModelRequest
from perdure.core.text import Json, dumps

_USAGE = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
}


def of_usage(usage: Mapping[str, int]) -> dict[str, Any]:
    return {_USAGE[name]: count for name, count in usage.items() if name in _USAGE}


def of_finish(finish: Finish) -> dict[str, Any]:
    attributes = of_usage(finish.usage) | {"gen_ai.response.finish_reasons": [finish.raw_reason or finish.reason]}
    return attributes | {"gen_ai.response.model": finish.model} if finish.model else attributes


def of_prompt(request: ModelRequest) -> dict[str, Any]:
    attributes = {"gen_ai.input.messages": encoded(_messages(request.messages))}
    if request.instructions:
        attributes["gen_ai.system_instructions"] = encoded([{"type": "text", "content": request.instructions}])
    return attributes


def of_reply(reply: Json, finish_reason: str) -> dict[str, Any]:
    messages = _messages([reply])
    return {"gen_ai.output.messages": encoded([message | {"finish_reason": finish_reason} for message in messages])}


def encoded(value: object) -> str:
    return dumps(value).decode()


def _messages(messages: Iterable[Json]) -> list[Json]:
    return [{"role": message["role"], "parts": _parts(message["parts"])} for message in messages]


def _parts(parts: Iterable[Json]) -> list[Json]:
    """Files are left out, since they would swamp a trace."""
    found: list[Json] = []
    for part in parts:
        if part["type"] in ("text", "reasoning"):
            found.append({"type": part["type"], "content": part["text"]})
        elif is_call(part):
            id = part.get("toolCallId")
            found.append({"type": "tool_call", "id": id, "name": tool_name(part), "arguments": part.get("input")})
            found.append(
                {"type": "tool_call_response", "id": id, "response": part.get("output", part.get("errorText"))}
            )
    return found
