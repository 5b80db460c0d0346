"""The history as Pydantic AI's messages, in alternating requests and responses."""

import base64
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import messages as m

from perdure.adapters.models.attachments import Attachment, check_question, content_of
from perdure.adapters.models.body import (
    AFTER_RESULTS,
    GO_ON,
    Author,
    id_to_send,
    result_of,
    said_in,
    system_text,
)
from perdure.core.codecs.draft import tool_name
from perdure.core.prompt import is_our_call, steps
from perdure.core.request import ModelRequest
from perdure.core.text import Json

PART: TypeAdapter[m.ModelResponsePart] = TypeAdapter(m.ModelResponsePart)

_LINKS: dict[str, type[m.ImageUrl | m.AudioUrl | m.VideoUrl]] = {
    "image": m.ImageUrl,
    "audio": m.AudioUrl,
    "video": m.VideoUrl,
}


def messages_of(request: ModelRequest, author: Author, provider: str) -> list[m.ModelMessage]:
    check_question(request, _attach)
    dialogue = _Dialogue(provider)
    for message in request.messages:
        if message["role"] == "user":
            dialogue.ask(content_of(message["parts"], _attach))
        elif message["role"] == "assistant":
            for step in steps(message):
                _add_step(dialogue, step, author)
    last = dialogue.messages[-1] if dialogue.messages else None
    is_paused = isinstance(last, m.ModelResponse) and isinstance(last.parts[-1], m.NativeToolCallPart)
    if not (isinstance(last, m.ModelRequest) or is_paused or request.continuation == "prefill"):
        dialogue.ask([GO_ON])
    requests = [message for message in dialogue.messages if isinstance(message, m.ModelRequest)]
    requests[-1].instructions = system_text(request) or None
    return dialogue.messages


class _Dialogue:
    def __init__(self, provider: str) -> None:
        self.messages: list[m.ModelMessage] = []
        self._provider = provider

    def ask(self, content: list[m.UserContent]) -> None:
        self._drop_unfinished_native_calls()
        last = self.messages[-1].parts[-1] if self.messages else None
        if isinstance(last, m.ToolReturnPart):
            self.say([m.TextPart(AFTER_RESULTS)], [])
        elif isinstance(last, m.UserPromptPart):
            content = [last.content, *content] if isinstance(last.content, str) else [*last.content, *content]
            self.messages.pop()
        texts = [item for item in content if isinstance(item, str)]
        prompt = m.UserPromptPart("\n\n".join(texts) if len(texts) == len(content) else content)
        self.messages.append(m.ModelRequest([prompt]))

    def say(self, parts: list[m.ModelResponsePart], results: list[m.ModelRequestPart]) -> None:
        if not self.messages:
            self.ask([GO_ON])
        last = self.messages[-1]
        if isinstance(last, m.ModelResponse):
            last.parts = [*last.parts, *parts]
        else:
            self.messages.append(m.ModelResponse(parts, provider_name=self._provider))
        if results:
            self.messages.append(m.ModelRequest(results))

    def _drop_unfinished_native_calls(self) -> None:
        """A provider's call that a turn ended in will never get its result."""
        last = self.messages[-1] if self.messages else None
        if not isinstance(last, m.ModelResponse):
            return
        answered = {part.tool_call_id for part in last.parts if isinstance(part, m.NativeToolReturnPart)}
        last.parts = [p for p in last.parts if not isinstance(p, m.NativeToolCallPart) or p.tool_call_id in answered]
        if not last.parts:
            self.messages.pop()


def _add_step(dialogue: _Dialogue, parts: list[Json], author: Author) -> None:
    said: list[m.ModelResponsePart] = []
    results: list[m.ModelRequestPart] = []
    for part in parts:
        data = author.data_in(part)
        fields = data.get("fields", {})
        if part["type"] == "text" and not part["text"].strip() and "provider_details" not in fields:
            continue  # Bedrock refuses blank text. Gemini's may carry a signature, and then stays.
        if part["type"] in ("text", "file"):
            said.append(m.TextPart(said_in(part), **fields))
        elif part["type"] == "reasoning" and data:
            said.append(m.ThinkingPart(part["text"], **fields))
        elif is_our_call(part):
            id = id_to_send(part, data)
            said.append(m.ToolCallPart(tool_name(part), part["input"], id, **fields))
            text, files = result_of(part)
            content: Any = [text, *content_of(files, _attach)] if files else text
            results.append(m.ToolReturnPart(tool_name(part), content, id))
        elif "part" in data:
            output = {"content": part["output"]} if "output" in part else {}
            said.append(PART.validate_python({**data["part"], **output}))
    if not all(isinstance(part, m.ThinkingPart) for part in said):
        dialogue.say(said, results)


def link_to(url: str, media_type: str) -> m.UserContent:
    return _LINKS.get(media_type.partition("/")[0], m.DocumentUrl)(url, media_type=media_type)


def _attach(file: Attachment) -> m.UserContent | None:
    if file.encoded is None and file.url.startswith(("http://", "https://")):
        return link_to(file.url, file.media_type)
    if not file.encoded or file.as_text():
        return None
    try:
        binary = m.BinaryContent(base64.b64decode(file.encoded), media_type=file.media_type)
    except ValueError:
        return None
    return binary if binary.is_image or binary.is_audio or binary.is_video or binary.is_document else None
