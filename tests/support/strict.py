"""Fakes that each enforce one provider's rules for a request, and refuse in that provider's words.

    with Mistral("Hello.", window=500, refuses=["BAD"]) as fake:
        agent = Agent("a", model=fake.model())
        ...
    assert not fake.refused

Answers are given as in `providers.py`. `window` is the context's size in tokens, at four characters of the body a
token and `FILE_TOKENS` a file, and the usage that a fake reports is counted the same way. A request that holds any
string in `refuses` is refused as content. `STRICT` lists them all.

The rules come from the providers' SDKs, their documentation and their users' reports, not from the hosted services.
"""

import hashlib
import json
import re
import uuid
from itertools import pairwise

from tests.support import dialects
from tests.support.providers import FakeAnthropic, FakeChat, FakeResponses, Status

FILE_TOKENS = 100
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class Broken(Exception):
    """A request breaks a rule. The argument is the provider's message."""


def require(condition, message):
    if not condition:
        raise Broken(message)


def tokens_in(body):
    prompt = {name: body.get(name) for name in ("system", "instructions", "tools", "messages", "input")}
    text, files = re.subn(r'"data:[^"]*"|"data": "[^"]*"', "", json.dumps(prompt))
    return len(text) // 4 + files * FILE_TOKENS


class Strict:
    def __init__(self, *answers, window=None, refuses=(), **options):
        super().__init__(*answers, **options)
        self.window = window
        self.refuses = list(refuses)
        self.refused = []
        """The message of each refusal so far."""

    def refusal(self, request):
        body = request.body
        try:
            self.check(body)
            sent = json.dumps(body.get("messages") or body.get("input"), ensure_ascii=False)
            require(not any(bad in sent for bad in self.refuses), "Could not process the content.")
        except Broken as broken:
            self.refused.append(str(broken))
            return self.invalid(str(broken))
        if self.window is not None and tokens_in(body) > self.window:
            self.refused.append("too long")
            return self.too_long(tokens_in(body), self.window)
        return None

    def spell(self, request, id, items):
        stream = super().spell(request, f"r{uuid.uuid4().hex[:8]}", items)
        self.count(stream, tokens_in(request.body))
        return stream


def openai_error(message, code=None, param=None):
    error = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
    return Status(400, headers={"x-request-id": "req_1"}, body={"error": error})


class StrictChat(Strict, FakeChat):
    """What all servers of Chat Completions demand. The class attributes say where they differ."""

    takes = ("text",)
    assistant_fields = ()
    call_fields = ()
    call_id = r".{1,64}"
    reasoning_field = None
    """Where its reasoning streams, if it shows any."""
    prefills = False

    def check(self, body):
        messages = body["messages"]
        flaw = dialects.Chat.flaw(body)
        require(not flaw, f"Invalid messages: {flaw}.")
        require(self.prefills or messages[-1]["role"] != "assistant", "Expected last role User or Tool.")
        for at, message in enumerate(messages):
            extra = message.keys() - {"role", "content", "tool_calls", "tool_call_id", *self.assistant_fields}
            require(not extra, f"messages.{at}: property {extra} is unsupported")
            if isinstance(message["content"], list):
                require(message["role"] == "user", f"messages[{at}].content must be a string")
                for item in message["content"]:
                    self.check_item(item, at)
            for call in message.get("tool_calls", ()):
                extra = call.keys() - {"id", "type", "function", *self.call_fields}
                require(not extra, f"messages.{at}.tool_calls: property {extra} is unsupported")
                require(re.fullmatch(self.call_id, call["id"]), f"Tool call id was {call['id']} but is not valid.")
                require(re.fullmatch(r"[\w-]{1,64}", call["function"]["name"]), f"messages[{at}]: invalid name")
        self.check_order([message["role"] for message in messages], messages)

    def check_item(self, item, at):
        require(item["type"] in self.takes, f"messages[{at}]: content of type {item['type']} is not supported")
        url = item.get("image_url", {}).get("url", "https://")
        known = url.startswith(("http://", "https://", *(f"data:{kind};base64," for kind in IMAGE_TYPES)))
        require(known, "You uploaded an unsupported image.")

    def check_order(self, roles, messages):
        pass

    def invalid(self, message):
        return openai_error(message)

    def count(self, stream, tokens):
        for event in [event for event in stream if isinstance(event, dict)]:
            if "usage" in event:
                event["usage"]["prompt_tokens"] = tokens
            for delta in [choice.get("delta", {}) for choice in event.get("choices", ())]:
                thought = delta.pop("reasoning_content", None)
                if thought and self.reasoning_field:
                    delta[self.reasoning_field] = thought
                for call in delta.get("tool_calls", ()):
                    self.amend_call(call)

    def amend_call(self, call):
        pass


class OpenAIChatApi(StrictChat):
    name = "gpt-4.1"
    takes = ("text", "image_url", "file")
    call_id = r".{1,40}"
    prefills = True  # it takes the request, though it starts over

    def too_long(self, tokens, window):
        message = f"This model's maximum context length is {window} tokens. However, your messages resulted in {tokens}"
        return openai_error(f"{message} tokens.", "context_length_exceeded", "messages")


class Mistral(StrictChat):
    name = "mistral-large-latest"
    takes = ("text", "image_url")
    call_id = r"[A-Za-z0-9]{9}"
    assistant_fields = ("prefix",)
    prefills = True

    def check_order(self, roles, messages):
        require(roles[-1] != "assistant" or messages[-1].get("prefix"), "Expected last role User or Tool.")
        for before, role in pairwise(roles):
            refused = (before, role) in (("tool", "user"), ("tool", "system"), ("assistant", "system"))
            require(not refused, f"Unexpected role '{role}' after role '{before}'")

    def amend_call(self, call):
        if "id" in call:
            call["id"] = uuid.uuid4().hex[:9]

    def invalid(self, message):
        return Status(
            400, body={"object": "error", "message": message, "type": "invalid_request_error", "code": "3230"}
        )

    def too_long(self, tokens, window):
        problem = f"too large for model with {window} maximum context length"
        return self.invalid(f"Prompt contains {tokens} tokens and 0 draft tokens, {problem}")


class Groq(StrictChat):
    name = "qwen/qwen3-32b"
    assistant_fields = ("reasoning",)
    reasoning_field = "reasoning"
    prefills = True

    def too_long(self, tokens, window):
        return openai_error("Please reduce the length of the messages or completion.", param="messages")


class DeepSeek(StrictChat):
    name = "deepseek-v4-pro"
    assistant_fields = ("reasoning_content",)
    reasoning_field = "reasoning_content"
    too_long = OpenAIChatApi.too_long

    def check_order(self, roles, messages):
        has_reasoning = all("reasoning_content" in message for message in messages if "tool_calls" in message)
        require(has_reasoning, "The `reasoning_content` in the thinking mode must be passed back to the API.")


class Gemini(StrictChat):
    name = "gemini-3-pro-preview"
    takes = ("text", "image_url", "input_audio")
    call_fields = ("extra_content",)

    def check_order(self, roles, messages):
        for at, message in enumerate(messages):
            if "tool_calls" in message:
                follows = at and roles[at - 1] in ("user", "tool")
                require(follows, "Please ensure that function call turn comes immediately after a user turn.")
                signature = message["tool_calls"][0].get("extra_content", {}).get("google", {}).get("thought_signature")
                is_known = signature in (dialects.SIGNATURE, "skip_thought_signature_validator")
                require(is_known or "user" in roles[at:], "Function call is missing a thought_signature.")

    def amend_call(self, call):
        if "id" in call and call["index"] == 0:
            call["extra_content"] = {"google": {"thought_signature": dialects.SIGNATURE}}

    def invalid(self, message):
        return Status(400, body=[{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}])

    def too_long(self, tokens, window):
        return self.invalid(
            f"The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window})."
        )


class Vllm(StrictChat):
    """With a chat template that needs alternating roles, as Gemma's and Mistral's do."""

    name = "gemma-3"
    takes = ("text", "image_url")
    assistant_fields = ("reasoning", "reasoning_content")
    reasoning_field = "reasoning"
    prefills = True

    def check_order(self, roles, messages):
        require("system" not in roles[1:], "System message must be at the beginning.")
        said = [m["role"] for m in messages if m["role"] in ("user", "assistant") and "tool_calls" not in m]
        alternates = all((role == "user") == (at % 2 == 0) for at, role in enumerate(said))
        require(alternates, "Conversation roles must alternate user/assistant/user/assistant/...")

    def invalid(self, message):
        return Status(400, body={"error": {"message": message, "type": "BadRequestError", "param": None, "code": 400}})

    def too_long(self, tokens, window):
        problem = f"However, your request has {tokens} input tokens."
        return self.invalid(f"This model's maximum context length is {window} tokens. {problem}")


class LlamaCpp(Vllm):
    """With the same template and no vision. It reports what it cannot take as its own fault."""

    name = "local"
    takes = ("text",)
    reasoning_field = "reasoning_content"

    def check_item(self, item, at):
        require(item["type"] != "file", "unsupported content[].type")
        kind = "image" if item["type"] == "image_url" else "audio"
        require(item["type"] == "text", f"{kind} input is not supported - hint: you may need to provide the mmproj")

    def invalid(self, message):
        status = 500 if re.search("input is not|must alternate", message) else 400
        kind = "server_error" if status == 500 else "invalid_request_error"
        return Status(status, body={"error": {"code": status, "message": message, "type": kind}})

    def too_long(self, tokens, window):
        message = f"request ({tokens} tokens) exceeds the available context size ({window} tokens), try increasing it"
        error = {"code": 400, "message": message, "type": "exceed_context_size_error", "n_ctx": window}
        return Status(400, body={"error": error})


class Claude(Strict, FakeAnthropic):
    """A model that refuses a prefill, and binds each thinking block to all that came before its response."""

    name = "claude-opus-5-6"
    binds = True

    def check(self, body):
        messages = body["messages"]
        roles = [message["role"] for message in messages]
        require(roles == (["user", "assistant"] * len(roles))[: len(roles)], "messages: roles must alternate")
        ends_in_text = roles[-1] == "assistant" and messages[-1]["content"][-1]["type"] == "text"
        require(not ends_in_text, "This model does not support assistant message prefill.")
        seen = []
        waiting = []
        running = set()
        for at, message in enumerate(messages):
            blocks = message["content"]
            require(blocks, f"messages.{at}: all messages must have non-empty content")
            results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            first = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
            require(results == first == waiting, f"messages.{at}: `tool_use` ids do not match `tool_result` blocks")
            waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
            require("thinking" not in blocks[-1]["type"], f"messages.{at}: the final block cannot be `thinking`")
            speaks = message["role"] == "user" and len(results) < len(blocks)
            require(not (speaks and running), f"messages.{at}: a server tool use was found without its result block")
            signatures = set()
            for block in blocks:
                signatures.add(self.signature(body, seen))
                self.check_block(block, f"messages.{at}", running, signatures, body)
                seen.append(block)
        require(not waiting, "messages: `tool_use` ids were found without `tool_result` blocks")
        ids = [block["id"] for block in seen if block["type"] == "tool_use"]
        require(len(set(ids)) == len(ids), "messages: `tool_use` ids must be unique")

    def check_block(self, block, where, running, signatures, body):
        kind = block["type"]
        if kind == "text":
            require(block["text"].strip(), f"{where}: text content blocks must contain non-whitespace text")
        elif kind == "thinking":
            problem = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
            require(block["signature"] in signatures or not self.binds, f"{where}: {problem}")
        elif kind in ("image", "document"):
            known = (*IMAGE_TYPES, None) if kind == "image" else ("application/pdf", None)
            require(block["source"].get("media_type") in known, f"{where}: media_type is not supported")
        elif kind == "tool_use":
            require(re.fullmatch(r"[\w-]+", block["id"], re.ASCII), f"{where}.tool_use.id: should match pattern")
            require(isinstance(block["input"], dict), f"{where}.tool_use.input: should be a valid dictionary")
            caller = block.get("caller", {}).get("tool_id")
            require(caller is None or caller in running, f"{where}: the caller was not found")
            require(caller is None or body.get("container") or caller in self.answered(body), "container is required")
        elif kind == "tool_result":
            for inner in block["content"] if isinstance(block["content"], list) else ():
                self.check_block(inner, where, running, signatures, body)
        elif kind.endswith("_tool_use"):
            running.add(block["id"])
        elif kind.endswith("_tool_result"):
            require(block["tool_use_id"] in running, f"{where}: unexpected `tool_use_id` found in `{kind}` blocks")
            running.remove(block["tool_use_id"])

    @staticmethod
    def answered(body):
        return {block.get("tool_use_id") for message in body["messages"] for block in message["content"]}

    @staticmethod
    def signature(body, blocks):
        return hashlib.md5(json.dumps([body.get("system"), body.get("tools"), blocks]).encode()).hexdigest()

    def spell(self, request, id, items):
        stream = super().spell(request, id, items)
        blocks = [block for message in request.body["messages"] for block in message["content"]]
        signed = dialects.halves(self.signature(request.body, blocks))
        halves = dict(zip(dialects.halves(dialects.SIGNATURE), signed, strict=True))
        for delta in [event.get("delta", {}) for event in stream if isinstance(event, dict)]:
            if delta.get("signature") in halves:
                delta["signature"] = halves[delta["signature"]]
        return stream

    def count(self, stream, tokens):
        stream[0]["message"]["usage"] = {"input_tokens": tokens, "output_tokens": 1}

    def invalid(self, message):
        error = {"type": "invalid_request_error", "message": message}
        return Status(400, headers={"request-id": "req_1"}, body={"type": "error", "error": error})

    def too_long(self, tokens, window):
        return self.invalid(f"prompt is too long: {tokens} tokens > {window} maximum")


class OpenAIResponsesApi(Strict, FakeResponses):
    """It remembers which reasoning came before each item that it sent, and gives its content only when asked."""

    name = "gpt-6.2-sol"

    def __init__(self, *answers, **options):
        super().__init__(*answers, **options)
        self.encrypted = {}
        self.reasoning_before = {}

    def check(self, body):
        items = body["input"]
        ids = [item["id"] for item in items if "id" in item]
        require(len(set(ids)) == len(ids), "Duplicate item found.")
        for at, (item, following) in enumerate(zip(items, [*items[1:], {}], strict=True)):
            if item.get("type") == "reasoning":
                content = item.get("encrypted_content")
                require(content or item.get("content"), f"Item with id '{item['id']}' not found.")
                require(content == self.encrypted.get(item["id"], ""), "The encrypted content could not be verified.")
                leads = following.get("type") == "reasoning" or self.reasoning_before.get(following.get("id"))
                require(leads, f"Item '{item['id']}' was provided without its required following item.")
            needed = self.reasoning_before.get(item.get("id"))
            require(not needed or needed in ids, f"Item '{item.get('id')}' was provided without its 'reasoning' item.")
            require("role" not in item or item["content"], f"input[{at}].content is empty")
            require(len(item.get("call_id") or "") <= 64, f"Invalid 'input[{at}].call_id'.")
        paired = [item for item in items if item.get("call_id")]
        calls = [item["call_id"] for item in paired if not item["type"].endswith("_output")]
        outputs = [item["call_id"] for item in paired if item["type"].endswith("_output")]
        require(len(set(calls)) == len(calls), "Duplicate call found.")
        require(set(outputs) <= set(calls), "No tool call found for an output.")
        for at, item in enumerate(items):
            is_running = item.get("type") == "program" and not any(later.get("role") == "user" for later in items[at:])
            has_output = item.get("call_id") in (None, "", *outputs)
            require(has_output or is_running, f"No tool output found for call {item.get('call_id')}.")
            require(item.get("type") != "mcp_approval_request", "An MCP approval request has no approval.")
            caller = (item.get("caller") or {}).get("caller_id")
            require(caller is None or caller in calls, "The caller was not found.")

    def spell(self, request, id, items):
        stream = super().spell(request, id, items)
        events = [event for event in stream if isinstance(event, dict)]
        if "reasoning.encrypted_content" not in request.body.get("include", ()):
            for event in events:
                event.get("item", {}).pop("encrypted_content", None)
        self.learn(events)
        return stream

    def learn(self, events):
        """Note the items of one response as its own."""
        reasoning = None
        for item in [event["item"] for event in events if event.get("type") == "response.output_item.done"]:
            if item["type"] == "reasoning":
                reasoning = item["id"]
                self.encrypted[reasoning] = item.get("encrypted_content")
            elif reasoning:
                self.reasoning_before[item["id"]] = reasoning

    def count(self, stream, tokens):
        for event in [event for event in stream if isinstance(event, dict)]:
            if event.get("response", {}).get("usage"):
                event["response"]["usage"]["input_tokens"] = tokens

    def invalid(self, message):
        return openai_error(message, param="input")

    def too_long(self, tokens, window):
        return openai_error("Your input exceeds the context window of this model.", "context_length_exceeded", "input")


STRICT = [OpenAIChatApi, Mistral, Groq, DeepSeek, Gemini, Vllm, LlamaCpp, Claude, OpenAIResponsesApi]
