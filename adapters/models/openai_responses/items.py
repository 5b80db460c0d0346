"""The kinds of item in a response, other than messages, reasoning and function calls."""

from perdure.core.text import Json

HOSTED = {
    "web_search_call": "action",
    "file_search_call": "queries",
    "code_interpreter_call": "code",
    "image_generation_call": "revised_prompt",
    "mcp_call": "arguments",
    "mcp_list_tools": "server_label",
}
"""Calls that the provider answers within the item itself, each with the field that holds its input."""


def is_output(item: Json) -> bool:
    return str(item.get("type")).endswith("_output")


def wants_output(item: Json) -> bool:
    """Whether the item is half of a pair. Its output, from the provider or from us, has the same `call_id`."""
    return bool(item.get("call_id")) and item.get("type") not in HOSTED and not is_output(item)


def is_approval_request(item: Json) -> bool:
    return str(item.get("type")).endswith("_approval_request")
