"""A reply in each of the three APIs, with the fields and so the sizes of real events. Token i is `"w<i> "`."""

import json
from functools import cache
from typing import ClassVar

ID = "0a1b2c3d4e5f60718293a4b5c6d7e8f90a1b2c3d4e5f6071829"
MODEL = "benchmark-2026-08-06"


def event(data: dict) -> bytes:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


class Chat:
    """About 315 bytes a token."""

    @staticmethod
    def _chunk(delta: dict | None, reason: str | None = None, usage: dict | None = None) -> bytes:
        choices = [] if delta is None else [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}]
        head = {"id": f"chatcmpl-{ID[:29]}", "object": "chat.completion.chunk", "created": 1798761600, "model": MODEL}
        server = {"service_tier": "default", "system_fingerprint": f"fp_{ID[:10]}"}
        return event({**head, **server, "choices": choices, "usage": usage, "obfuscation": ID[:6]})

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": "", "refusal": None})

    def delta(self, text: str, index: int) -> bytes:
        return self._chunk({"content": text})

    def closing(self, text: str, tokens: int) -> bytes:
        usage = {"prompt_tokens": 20, "completion_tokens": tokens, "total_tokens": 20 + tokens}
        return self._chunk({}, "stop") + self._chunk(None, usage=usage) + b"data: [DONE]\n\n"


class Responses:
    """About 260 bytes a token, and the whole text four more times at the end."""

    PLACE: ClassVar = {"item_id": f"msg_{ID}", "output_index": 0, "content_index": 0}

    @staticmethod
    def _part(text: str) -> dict:
        return {"type": "output_text", "annotations": [], "logprobs": [], "text": text}

    @staticmethod
    def _item(status: str, content: list) -> dict:
        return {"id": f"msg_{ID}", "type": "message", "status": status, "content": content, "role": "assistant"}

    @staticmethod
    def _response(status: str, output: list, usage: dict | None) -> dict:
        head = {"id": f"resp_{ID}", "object": "response", "created_at": 1798761600, "status": status, "model": MODEL}
        unset = dict.fromkeys(["error", "incomplete_details", "instructions", "max_output_tokens", "max_tool_calls"])
        unset |= dict.fromkeys(["previous_response_id", "prompt_cache_key", "safety_identifier", "user"])
        settings = {"parallel_tool_calls": True, "reasoning": {"effort": None, "summary": None}, "store": True}
        settings |= {"service_tier": "default", "temperature": 1.0, "tool_choice": "auto", "tools": [], "top_p": 1.0}
        settings |= {"text": {"format": {"type": "text"}, "verbosity": "medium"}, "truncation": "disabled"}
        return {**head, **unset, **settings, "output": output, "usage": usage}

    @staticmethod
    def _numbered(first: int, events: dict[str, dict]) -> bytes:
        return b"".join(
            event({"type": f"response.{kind}", "sequence_number": number, **fields})
            for number, (kind, fields) in enumerate(events.items(), first)
        )

    def opening(self) -> bytes:
        response = self._response("in_progress", [], None)
        events = {
            "created": {"response": response},
            "in_progress": {"response": response},
            "output_item.added": {"output_index": 0, "item": self._item("in_progress", [])},
            "content_part.added": {**self.PLACE, "part": self._part("")},
        }
        return self._numbered(0, events)

    def delta(self, text: str, index: int) -> bytes:
        fields = {**self.PLACE, "delta": text, "logprobs": [], "obfuscation": ID[:12]}
        return self._numbered(4 + index, {"output_text.delta": fields})

    def closing(self, text: str, tokens: int) -> bytes:
        item = self._item("completed", [self._part(text)])
        usage = {"input_tokens": 20, "output_tokens": tokens, "total_tokens": 20 + tokens}
        events = {
            "output_text.done": {**self.PLACE, "text": text, "logprobs": []},
            "content_part.done": {**self.PLACE, "part": self._part(text)},
            "output_item.done": {"output_index": 0, "item": item},
            "completed": {"response": self._response("completed", [item], usage)},
        }
        return self._numbered(4 + tokens, events)


class Messages:
    """About 120 bytes a token."""

    def opening(self) -> bytes:
        usage = {"input_tokens": 20, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 1}
        message = {"id": f"msg_{ID[:24]}", "type": "message", "role": "assistant", "model": MODEL, "content": []}
        message |= {"stop_reason": None, "stop_sequence": None, "usage": usage}
        block = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        return event({"type": "message_start", "message": message}) + event(block) + event({"type": "ping"})

    def delta(self, text: str, index: int) -> bytes:
        return event({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}})

    def closing(self, text: str, tokens: int) -> bytes:
        ending = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": tokens}}
        return event({"type": "content_block_stop", "index": 0}) + event(ending) + event({"type": "message_stop"})


Api = Chat | Responses | Messages
APIS: dict[bytes, Api] = {b"/v1/chat/completions": Chat(), b"/v1/responses": Responses(), b"/v1/messages": Messages()}


def chunked(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


@cache
def reply(api: Api, tokens: int) -> tuple[bytes, list[bytes], bytes]:
    """The opening, each token and the closing, as HTTP chunks. They are made once, so that streaming only writes."""
    words = [f"w{index} " for index in range(tokens)]
    deltas = [chunked(api.delta(word, index)) for index, word in enumerate(words)]
    return chunked(api.opening()), deltas, chunked(api.closing("".join(words), tokens)) + chunked(b"")
