"""The messages of a request to the Messages API.

The history is first laid out as one row of blocks. Blocks that the API would refuse are then taken out:

1. Half of a call that Anthropic runs itself. Its use may wait for its result only until the user speaks again.
2. Thinking that leads nowhere.
3. Stale thinking. Newer models refuse a block if the instructions, the tools or any block before its response have
   changed. So each block keeps a digest of the request that it answered, and goes back only while that still holds.

What is left is grouped into messages of alternating roles.
"""

import hashlib
import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from attrs import frozen

from perdure.adapters.models.attachments import Attachment, check_question, content_of
from perdure.adapters.models.body import GO_ON, Author, paragraphs, result_of, said_in
from perdure.core.codecs.draft import is_call, tool_name
from perdure.core.prompt import is_our_call, is_provider_item, steps
from perdure.core.request import ModelRequest, ToolSchema
from perdure.core.text import Json, dumps

_VALID_ID = re.compile(r"[A-Za-z0-9_-]+")
_THINKING = ("thinking", "redacted_thinking")


@frozen
class Prompt:
    messages: list[Json]
    digest: str | None
    """Of all that is sent, if the model binds its thinking to that."""
    pending: dict[str, Json]
    """The calls that the provider has begun and not finished, by id."""
    container: str | None
    """Where those calls run."""


class _Block(NamedTuple):
    role: str
    content: Json
    digest: str | None = None
    """For thinking: that of the request which it answered."""

    @property
    def kind(self) -> str:
        return str(self.content.get("type"))


def tool_of(tool: ToolSchema) -> Json:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}


def prompt_of(request: ModelRequest, author: Author, preamble: object) -> Prompt:
    """`preamble` is what comes before the messages, or None for a model that does not bind its thinking."""
    check_question(request, _attach)
    blocks, pending = _paired(list(_blocks(request, author)))
    blocks = _with_both_ends(_without_idle_thinking(blocks), request)
    digest = None
    if preamble is not None:
        blocks, digest = _without_stale_thinking(blocks, preamble)
    messages = [
        {"role": role, "content": [block.content for block in group]}
        for role, group in groupby(blocks, lambda block: block.role)
    ]
    return Prompt(messages, digest, pending, _container(request, author) if pending else None)


def _blocks(request: ModelRequest, author: Author) -> Iterator[_Block]:
    for message in request.messages:
        if message["role"] == "user":
            yield from (_Block("user", block) for block in _content(message["parts"]))
        elif message["role"] == "assistant":
            for step in steps(message):
                yield from _step(step, author)


def _content(parts: list[Json]) -> list[Json]:
    return [_text(item) if isinstance(item, str) else item for item in content_of(parts, _attach)]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _attach(file: Attachment) -> Json | None:
    if not (file.is_image or file.is_pdf):
        return None
    source = {"type": "url", "url": file.url}
    if file.encoded is not None:
        source = {"type": "base64", "media_type": file.media_type, "data": file.encoded}
    return {"type": "image" if file.is_image else "document", "source": source}


def _step(parts: list[Json], author: Author) -> list[_Block]:
    """What the assistant said in one step, and then the results of its calls."""
    said: list[_Block] = []
    results: list[_Block] = []
    for part in parts:
        data = author.data_in(part)
        if part["type"] in ("text", "file"):
            text = said_in(part)
            if said and said[-1].kind == "text":
                text = paragraphs([said.pop().content["text"], text])
            if text.strip():
                said.append(_Block("assistant", _text(text)))
        elif is_our_call(part):
            id = _valid_id(part["toolCallId"])
            use = {**data.get("fields", {}), "type": "tool_use", "id": id, "name": tool_name(part)}
            said.append(_Block("assistant", {**use, "input": part["input"]}))
            results.append(_Block("user", _result(id, part)))
        else:
            own = _own_blocks(part, data)
            if own and own[0].get("type") == "fallback":  # the thinking and the calls of a model that declined are void
                said = [block for block in said if block.kind not in (*_THINKING, "tool_use")]
                results = []
            said += [_Block("assistant", block, data.get("digest")) for block in own]
    return said + results


def _own_blocks(part: Json, data: Json) -> list[Json]:
    """The blocks that the reader made a part from."""
    if part["type"] == "reasoning" and data.get("signature"):
        return [{"type": "thinking", "thinking": part["text"], "signature": data["signature"]}]
    if part["type"] == "reasoning" and data.get("redactedData"):
        return [{"type": "redacted_thinking", "data": data["redactedData"]}]
    if is_provider_item(part) and isinstance(data.get("block"), dict):
        return [data["block"]]
    if is_call(part) and "output" in part and isinstance(data.get("result"), dict):
        use = [{**data["use"], "input": part["input"]}] if isinstance(data.get("use"), dict) else []
        return [*use, {**data["result"], "content": part["output"]}]
    return []


def _result(id: str, part: Json) -> Json:
    text, files = result_of(part)
    content = [_text(text), *_content(files)] if files else text
    return {
        "type": "tool_result",
        "tool_use_id": id,
        "content": content,
        "is_error": part["state"] != "output-available",
    }


def _valid_id(id: str) -> str:
    """Another provider's id, such as `functions.search:0`, would be refused."""
    return id if _VALID_ID.fullmatch(id) else f"toolu_{hashlib.sha256(dumps(id)).hexdigest()[:24]}"


def _paired(blocks: list[_Block]) -> tuple[list[_Block], dict[str, Json]]:
    """The blocks without halves of the provider's calls, and the calls that may still get their result."""
    answered = {block.content.get("tool_use_id") for block in blocks if block.kind.endswith("_tool_result")}
    spoken = [at for at, block in enumerate(blocks) if block.role == "user" and block.kind != "tool_result"]
    turn_begins = max(spoken, default=0)
    begun = set()
    pending = {}
    kept = []
    for at, block in enumerate(blocks):
        content = block.content
        if block.kind.endswith("_tool_use"):
            id = str(content.get("id"))
            if id not in answered and at < turn_begins:
                continue
            if id not in answered:
                pending[id] = content
            begun.add(id)
        elif block.kind.endswith("_tool_result") and content.get("tool_use_id") not in begun:
            continue
        match content:
            case {"caller": {"tool_id": str(caller)}} if caller not in begun:
                content = {name: value for name, value in content.items() if name != "caller"}
        kept.append(block._replace(content=content))
    return kept, pending


def _without_idle_thinking(blocks: list[_Block]) -> list[_Block]:
    """A message may not end in thinking."""
    kept: list[_Block] = []
    for block in reversed(blocks):
        leads_somewhere = kept and kept[-1].role == "assistant"
        if leads_somewhere or block.kind not in _THINKING:
            kept.append(block)
    return kept[::-1]


def _with_both_ends(blocks: list[_Block], request: ModelRequest) -> list[_Block]:
    """The user speaks first, and last too unless this is a prefill or the provider paused in its own work."""
    go_on = _Block("user", _text(GO_ON))
    if not blocks or blocks[0].role != "user":
        blocks = [go_on, *blocks]
    last = blocks[-1]
    if last.role == "user" or last.kind != "text":
        return blocks
    if request.continuation != "prefill":
        return [*blocks, go_on]
    return [*blocks[:-1], _Block("assistant", _text(last.content["text"].rstrip()))]  # it may not end in whitespace


def _without_stale_thinking(blocks: list[_Block], preamble: object) -> tuple[list[_Block], str]:
    running = hashlib.sha256(dumps(preamble))
    digest = ""
    beginnings: set[str] = set()
    """The digest at each place where a response in this message may have begun."""
    kept = []
    for block in blocks:
        if block.digest is not None and block.digest not in beginnings:
            continue
        kept.append(block)
        running.update(dumps([block.role, block.content]))
        digest = running.hexdigest()[:16]
        if block.role == "user":
            beginnings.clear()
        beginnings.add(digest)
    return kept, digest


def _container(request: ModelRequest, author: Author) -> str | None:
    parts = [part for message in request.messages for part in message["parts"] if is_provider_item(part)]
    containers = [author.data_in(part).get("container") for part in reversed(parts)]
    return next((container for container in containers if isinstance(container, str)), None)
