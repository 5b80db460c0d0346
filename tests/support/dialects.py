"""How each provider spells a response, and what it refuses in a request. `providers.py` serves these."""

import json
import re

from perdure.adapters.models import Call, Finish

SIGNATURE = "c2lnbmVk+/=="
USAGE = {"input_tokens": 11, "output_tokens": 7, "reasoning_tokens": 3, "cached_tokens": 5, "cache_write_tokens": 2}


def tokens(text):
    return re.findall(r"\s*\S+|\s+", text)


def arguments_of(call: Call):
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)


def halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def text_in(content):
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content or ())


class Chat:
    path = "/v1/chat/completions"

    def __init__(self, id):
        self.id, self.calls = id, 0

    def start(self):
        yield self._chunk({"role": "assistant", "content": None})

    def text(self, text):
        yield from (self._chunk({"content": token}) for token in tokens(text))

    def reasoning(self, text):
        yield from (self._chunk({"reasoning_content": token}) for token in tokens(text))

    def call(self, call):
        index, self.calls = self.calls, self.calls + 1
        opening = {"id": call.id or f"{self.id}_{index}", "type": "function", "function": {"name": call.name}}
        for piece in [opening, *({"function": {"arguments": half}} for half in halves(arguments_of(call)))]:
            yield self._chunk({"tool_calls": [{"index": index, **piece}]})

    def finish(self, finish: Finish):
        yield self._chunk({}, finish.raw_reason or finish.reason.replace("-", "_"))
        details = {
            "prompt_tokens_details": {"cached_tokens": 5, "cache_write_tokens": 2},
            "completion_tokens_details": {"reasoning_tokens": 3},
        }
        yield {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7, **details}}
        yield b"data: [DONE]\n\n"

    def error(self, code, message):
        return {"error": {"type": "error", "code": code, "message": message}}

    failure = error

    def _chunk(self, delta, reason=None):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        return {"id": self.id, "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}

    @staticmethod
    def turns(body):
        return [(message["role"], text_in(message["content"])) for message in body["messages"]]

    @staticmethod
    def flaw(body):
        waiting = []
        for message in body["messages"]:
            if message["role"] == "tool":
                if not waiting or waiting.pop(0) != message["tool_call_id"]:
                    return "result_without_call"
            elif waiting:
                return "unanswered_call"
            elif message["content"] is None or not (message["content"] or message.get("tool_calls")):
                return "empty_message"
            else:
                waiting = [call["id"] for call in message.get("tool_calls", ())]
        ids = [message["tool_call_id"] for message in body["messages"] if message["role"] == "tool"]
        return "unanswered_call" if waiting else "repeated_id" if len(set(ids)) < len(ids) else None


class Messages:
    path = "/v1/messages"

    def __init__(self, id):
        self.id, self.index, self.in_text = id, -1, False

    def start(self):
        usage = {"input_tokens": 4, "cache_read_input_tokens": 5, "cache_creation_input_tokens": 2, "output_tokens": 1}
        message = {"id": self.id, "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
        yield {"type": "message_start", "message": message}
        yield {"type": "ping"}

    def text(self, text):
        if not self.in_text:
            yield from self._open({"type": "text", "text": ""})
            self.in_text = True
        yield from (self._delta("text_delta", text=token) for token in tokens(text))

    def reasoning(self, text):
        yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
        yield from (self._delta("thinking_delta", thinking=token) for token in tokens(text))
        yield from (self._delta("signature_delta", signature=half) for half in halves(SIGNATURE))
        yield self._stop()

    def call(self, call):
        id = call.id or f"{self.id}_{self.index + 1}"
        yield from self._open({"type": "tool_use", "id": id, "name": call.name, "input": {}})
        yield from (self._delta("input_json_delta", partial_json=half) for half in ["", *halves(arguments_of(call))])
        yield self._stop()

    def finish(self, finish):
        if self.in_text:
            yield self._stop()
        names = {"stop": "end_turn", "tool-calls": "tool_use", "length": "max_tokens", "content-filter": "refusal"}
        usage = {"input_tokens": None, "output_tokens": 7, "output_tokens_details": {"thinking_tokens": 3}}
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": finish.raw_reason or names[finish.reason]},
            "usage": usage,
        }
        yield {"type": "message_stop"}

    def error(self, code, message):
        return {"type": "error", "error": {"type": code, "message": message}}

    failure = error

    def _open(self, block):
        if self.in_text:
            yield self._stop()
        self.index, self.in_text = self.index + 1, False
        yield {"type": "content_block_start", "index": self.index, "content_block": block}

    def _delta(self, kind, **fields):
        return {"type": "content_block_delta", "index": self.index, "delta": {"type": kind, **fields}}

    def _stop(self):
        return {"type": "content_block_stop", "index": self.index}

    @staticmethod
    def turns(body):
        system = [("system", body["system"])] if "system" in body else []
        return system + [(message["role"], text_in(message["content"])) for message in body["messages"]]

    @staticmethod
    def flaw(body):
        waiting, ids = [], []
        for message in body["messages"]:
            blocks = message["content"]
            if not blocks or any(block["type"] == "text" and not block["text"].strip() for block in blocks):
                return "empty_message"
            if any(block["type"] == "thinking" and block.get("signature") != SIGNATURE for block in blocks):
                return "unsigned_thinking"
            if [block.get("tool_use_id") for block in blocks[: len(waiting)]] != waiting:
                return "unanswered_call"
            waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
            ids += waiting
        if not all(re.fullmatch(r"[\w-]+", id, re.ASCII) for id in ids):
            return "invalid_id"
        return "unanswered_call" if waiting else "repeated_id" if len(set(ids)) < len(ids) else None


class Responses:
    path = "/v1/responses"

    def __init__(self, id):
        self.id, self.sequence, self.index, self.message = id, -1, -1, None

    def start(self):
        yield self._event("created", response={"id": self.id, "status": "queued", "usage": None, "error": None})
        yield self._event("in_progress", response={"id": self.id, "status": "in_progress"})

    def text(self, text):
        if not self.message:
            item = {"type": "message", "id": f"msg_{self.id}_{self.index + 1}", "role": "assistant", "content": []}
            yield from self._open(item)
            self.message = item
        yield from (self._event("output_text.delta", delta=token, content_index=0) for token in tokens(text))

    def reasoning(self, text):
        item = {"type": "reasoning", "id": f"rs_{self.id}_{self.index + 1}", "summary": []}
        yield from self._open({**item, "encrypted_content": SIGNATURE[:4]})
        yield self._event("reasoning_summary_part.added", summary_index=0)
        yield from (self._event("reasoning_summary_text.delta", delta=token) for token in tokens(text))
        summary = [{"type": "summary_text", "text": text}]
        yield self._event("output_item.done", item={**item, "summary": summary, "encrypted_content": SIGNATURE})

    def call(self, call):
        id = f"{self.id}_{self.index + 1}"
        item = {"type": "function_call", "id": f"fc_{id}", "call_id": call.id or id, "name": call.name, "arguments": ""}
        yield from self._open(item)
        yield from (self._event("function_call_arguments.delta", delta=half) for half in halves(arguments_of(call)))
        yield self._event("output_item.done", item={**item, "arguments": arguments_of(call)})

    def finish(self, finish):
        yield from self._close()
        details = {
            "input_tokens_details": {"cached_tokens": 5, "cache_write_tokens": 2},
            "output_tokens_details": {"reasoning_tokens": 3},
        }
        reason = finish.raw_reason or {"length": "max_output_tokens", "content-filter": "content_filter"}.get(
            finish.reason
        )
        response = {"id": self.id, "model": "m", "usage": {"input_tokens": 11, "output_tokens": 7, **details}}
        response["incomplete_details"] = reason and {"reason": reason}
        yield self._event("incomplete" if reason else "completed", response=response)

    error = Chat.error

    def failure(self, code, message):
        return self._event("failed", response={"id": self.id, "error": {"code": code, "message": message}})

    def _open(self, item):
        yield from self._close()
        self.index += 1
        yield self._event("output_item.added", item=item)

    def _close(self):
        if self.message:
            yield self._event("output_item.done", item=self.message)
        self.message = None

    def _event(self, kind, **fields):
        self.sequence += 1
        return {"type": f"response.{kind}", "sequence_number": self.sequence, "output_index": self.index, **fields}

    @staticmethod
    def turns(body):
        system = [("system", body["instructions"])] if "instructions" in body else []
        items = [item for item in body["input"] if "role" in item or "output" in item]
        return system + [
            (item.get("role", "tool"), text_in(item.get("content") or item.get("output"))) for item in items
        ]

    @staticmethod
    def flaw(body):
        items = body["input"]
        for item, following in zip(items, [*items[1:], {}], strict=True):
            if item.get("type") == "reasoning" and item.get("encrypted_content") != SIGNATURE:
                return "unsigned_thinking"
            if item.get("type") == "reasoning" and "id" not in following:
                return "reasoning_without_its_item"
            if "role" in item and not item["content"]:
                return "empty_message"
        calls, results = (
            [item["call_id"] for item in items if item.get("type") == kind]
            for kind in ("function_call", "function_call_output")
        )
        return "unanswered_call" if calls != results else "repeated_id" if len(set(calls)) < len(calls) else None
