"""The messages of a Chat Completions request, in the one order that every server and chat template takes:

    system?  (user  (assistant with calls, tool results)*  assistant)*

So neighbours of one role are joined, and a short stand-in goes where the history lacks a message.
"""

from perdure.adapters.models.attachments import Attachment, check_question, content_of
from perdure.adapters.models.body import (
    AFTER_RESULTS,
    GO_ON,
    Author,
    id_to_send,
    paragraphs,
    result_of,
    said_in,
    system_text,
)
from perdure.core.codecs.draft import tool_name
from perdure.core.prompt import is_our_call, steps
from perdure.core.request import ModelRequest, ToolSchema
from perdure.core.text import Json, as_text

_AUDIO = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
_FILES_FOLLOW = "These files came with the tool results above."
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
"""What Gemini takes in place of a signature, for a call that it did not make."""


def tool_of(tool: ToolSchema) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def messages_of(request: ModelRequest, author: Author) -> list[Json]:
    check_question(request, _attach)
    dialogue = _Dialogue()
    for message in request.messages:
        if message["role"] == "user":
            dialogue.ask(content_of(message["parts"], _attach))
        elif message["role"] == "assistant":
            for step in steps(message):
                _add_step(dialogue, step, author)
    if dialogue.role == "assistant" and request.continuation != "prefill":
        dialogue.ask([GO_ON])
    messages = [_as_sent(message) for message in dialogue.messages]
    system = system_text(request)
    if system:
        messages.insert(0, {"role": "system", "content": system})
    return messages


def fill_in_reasoning(messages: list[Json], model: str) -> None:
    """Some models refuse a step that lacks their own reasoning, as any step by another model does."""
    for message in [message for message in messages[:-1] if message["role"] == "assistant"]:
        if model.startswith(("deepseek-v", "kimi-")):
            message.setdefault("reasoning_content", " ")
        elif model.startswith(("gemini-", "models/gemini-")) and "tool_calls" in message:
            message["tool_calls"][0].setdefault("extra_content", _UNSIGNED)


class _Dialogue:
    """Keeps the order of roles as messages are added."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    @property
    def role(self) -> str | None:
        return self.messages[-1]["role"] if self.messages else None

    def ask(self, content: list[str | Json]) -> None:
        if not content:
            return
        if self.role == "tool":
            self.say({"role": "assistant", "content": AFTER_RESULTS})
        if self.role != "user":
            self.messages.append({"role": "user", "content": []})
        self.messages[-1]["content"] += content

    def say(self, said: Json) -> None:
        if self.role is None:
            self.ask([GO_ON])
        if self.role == "assistant":  # it made no call, or its results would have followed
            earlier = self.messages.pop()
            said = earlier | said | {"content": paragraphs([earlier["content"], said["content"]])}
        self.messages.append(said)


def _add_step(dialogue: _Dialogue, parts: list[Json], author: Author) -> None:
    """The assistant's message, a tool message for each call, and then the tools' files, which only a user can send."""
    texts = [said_in(part) for part in parts if part["type"] in ("text", "file")]
    said: Json = {"role": "assistant", "content": paragraphs(texts)}  # Workers AI refuses null
    results = []
    attached: list[Json] = []
    for part in parts:
        data = author.data_in(part)
        if isinstance(data.get("details"), list):
            said.setdefault("reasoning_details", []).extend(data["details"])
        field = data.get("field")  # reasoning goes back in the field that it came in
        if part["type"] == "reasoning" and field in ("reasoning", "reasoning_content"):
            said[field] = said.get(field, "") + part["text"]
        elif is_our_call(part):
            call = _call(part, data)
            said.setdefault("tool_calls", []).append(call)
            text, files = result_of(part)
            content = [text, *content_of(files, _attach)]
            attached += [item for item in content if isinstance(item, dict)]
            words = "\n\n".join([item for item in content if isinstance(item, str)])
            results.append({"role": "tool", "tool_call_id": call["id"], "content": words})
    if said["content"].strip() or results:
        dialogue.say(said)
        dialogue.messages += results
    if attached:
        dialogue.ask([_FILES_FOLLOW, *attached])


def _call(part: Json, data: Json) -> Json:
    function = {"name": tool_name(part), "arguments": as_text(part["input"])}
    call = {"id": id_to_send(part, data), "type": "function", "function": function}
    if "extra" in data:
        call["extra_content"] = data["extra"]
    return call


def _attach(file: Attachment) -> Json | None:
    if file.is_image:
        return {"type": "image_url", "image_url": {"url": file.url}}
    if file.encoded and file.is_pdf:
        return {"type": "file", "file": {"filename": file.name, "file_data": file.url}}
    if file.encoded and file.media_type in _AUDIO:
        return {"type": "input_audio", "input_audio": {"data": file.encoded, "format": _AUDIO[file.media_type]}}
    return None


def _as_sent(message: Json) -> Json:
    if message["role"] != "user":
        return message
    content = message["content"]
    if all(isinstance(item, str) for item in content):  # text-only servers refuse a list
        return {"role": "user", "content": "\n\n".join(content)}
    items = [{"type": "text", "text": item} if isinstance(item, str) else item for item in content]
    return {"role": "user", "content": items}
