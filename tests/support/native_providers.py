"""Fakes of Gemini's `streamGenerateContent` and Bedrock's `ConverseStream`, for Pydantic AI's own clients of them.

They take the answers of `providers.py`, and refuse what each API's documentation says that it refuses.
"""

import base64
import json
import re
import struct
import zlib

from perdure.adapters.models import Call, PydanticAIModel, Reasoning
from tests.support.providers import KEY, Fail, FakeProvider, Raw, Status

SIGNATURE = base64.b64encode(b"signed").decode()
SKIPS_THE_CHECK = (b"skip_thought_signature_validator", b"context_engineering_is_the_way_to_go")


class NativeFake(FakeProvider):
    base_path = ""

    def __init__(self, *answers, window=10**6):
        super().__init__(*answers)
        self.window = window
        self.refused = []

    def answer(self, request):
        tokens = len(json.dumps(request.body)) // 4
        flaw = self.too_long(tokens) if tokens > self.window else self.flaw(request.body)
        if flaw:
            self.refused.append(flaw)
            return self.error(400, flaw)
        self._answered += 1
        answer = self.answers[min(self._answered, len(self.answers)) - 1]
        if isinstance(answer, Status):
            return self.error(answer.status, f"It failed for the key {KEY}")
        return self.stream(answer if isinstance(answer, list) else [answer])


class Gemini(NativeFake):
    def model(self):
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        provider = GoogleProvider(api_key=KEY, base_url=self.url)
        return PydanticAIModel(GoogleModel("gemini-3-pro-preview", provider=provider))

    def too_long(self, tokens):
        return f"The input token count ({tokens}) exceeds the maximum number of tokens allowed ({self.window})."

    def flaw(self, body):
        calls = []
        role = None
        for content in body["contents"]:
            parts = content.get("parts")
            if not parts:
                return "contents.parts must not be empty."
            if len([part for part in parts if "functionResponse" in part]) != len(calls):
                return "The number of function response parts must equal that of function call parts."
            calls = [part for part in parts if "functionCall" in part]
            if calls and role != "user":
                return "A function call turn must come immediately after a user turn or a function response turn."
            if calls and not _is_signed(calls[0]):
                return "Function call is missing a thought_signature in functionCall parts."
            role = content["role"]
        return None if role == "user" else "Please ensure that the last turn has the user role."

    def error(self, status, message):
        name = {400: "INVALID_ARGUMENT", 403: "PERMISSION_DENIED", 429: "RESOURCE_EXHAUSTED"}.get(status, "UNAVAILABLE")
        return Status(status, body={"error": {"code": status, "message": message, "status": name}})

    def stream(self, items):
        events = []
        for item in items:
            match item:
                case str():
                    events.append(_candidate({"text": item}))
                case Reasoning(text):
                    events.append(_candidate({"text": text, "thought": True}))
                case Call():
                    call = {"name": item.name, "args": item.arguments}
                    events.append(_candidate({"functionCall": call, "thoughtSignature": SIGNATURE}))
                case Fail():
                    return Raw([*events, self.error(503, "The model is overloaded.").body])
                case _:
                    events.append(item)
        return Raw([*events, _candidate({"text": ""}, finishReason="STOP")])


def _candidate(part, **fields):
    """Every chunk has the usage so far, so usage is no sign of an end."""
    return {
        "candidates": [{"content": {"role": "model", "parts": [part]}, **fields}],
        "usageMetadata": {"promptTokenCount": 11, "candidatesTokenCount": 7, "totalTokenCount": 18},
        "modelVersion": "gemini-3-pro-preview",
    }


def _is_signed(part):
    return base64.urlsafe_b64decode(part.get("thoughtSignature", "")) in (b"signed", *SKIPS_THE_CHECK)


class Bedrock(NativeFake):
    def model(self):
        import boto3
        from botocore.config import Config
        from pydantic_ai.models.bedrock import BedrockConverseModel
        from pydantic_ai.providers.bedrock import BedrockProvider

        # With keys, a region and a mode of its own, boto3 asks no other host for them.
        client = boto3.client(
            "bedrock-runtime",
            endpoint_url=self.url,
            region_name="us-east-1",
            aws_access_key_id="test",
            aws_secret_access_key="test-secret",
            config=Config(retries={"total_max_attempts": 1}, defaults_mode="legacy", proxies={}),
        )
        provider = BedrockProvider(bedrock_client=client)
        return PydanticAIModel(BedrockConverseModel("us.anthropic.claude-sonnet-4-5-20250929-v1:0", provider=provider))

    def too_long(self, tokens):
        return f"The model returned the following errors: prompt is too long: {tokens} tokens > {self.window} maximum"

    def flaw(self, body):
        calls = set()
        for number, message in enumerate(body["messages"]):
            blocks = message["content"]
            if message["role"] != ("user", "assistant")[number % 2]:
                return "A conversation must start with a user message, and alternate between user and assistant roles."
            if not blocks or any(not block["text"].strip() for block in blocks if "text" in block):
                return f"The text field in the ContentBlock object at messages.{number}.content is blank."
            if {block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block} != calls:
                return f"Expected toolResult blocks at messages.{number}.content for the following Ids: {calls}"
            calls = {block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block}
            if not all(re.fullmatch(r"[\w-]{1,64}", id) for id in calls):
                return f"Value at messages.{number}.content.toolUse.toolUseId failed to satisfy constraint."
            if calls and "toolConfig" not in body:
                return "The toolConfig field must be defined when using toolUse and toolResult content blocks."
            thoughts = [block["reasoningContent"]["reasoningText"] for block in blocks if "reasoningContent" in block]
            if any(thought.get("signature") != SIGNATURE for thought in thoughts):
                return f"messages.{number}.content: Invalid signature in thinking block"
        return None

    def error(self, status, message):
        names = {400: "ValidationException", 403: "AccessDeniedException", 429: "ThrottlingException"}
        headers = {"x-amzn-errortype": names.get(status, "ServiceUnavailableException"), "x-amzn-requestid": "req-1"}
        return Status(status, headers=headers, body={"message": message})

    def stream(self, items):
        frames = [_event("messageStart", role="assistant")]
        for index, item in enumerate(items):
            frames += self._block(item, index)
        reason = "tool_use" if any(isinstance(item, Call) for item in items) else "end_turn"
        usage = {"inputTokens": 11, "outputTokens": 7, "totalTokens": 18}
        frames += [_event("messageStop", stopReason=reason), _event("metadata", usage=usage, metrics={"latencyMs": 1})]
        return Raw(frames, {"content-type": "application/vnd.amazon.eventstream"})

    def _block(self, item, index):
        start = []
        match item:
            case str():
                deltas = [{"text": item}]
            case Reasoning(text):
                deltas = [{"reasoningContent": {"text": text}}, {"reasoningContent": {"signature": SIGNATURE}}]
            case Call():
                use = {"toolUseId": f"tooluse_{self._answered}_{index}", "name": item.name}
                start = [_event("contentBlockStart", contentBlockIndex=index, start={"toolUse": use})]
                deltas = [{"toolUse": {"input": piece}} for piece in json.dumps(item.arguments).partition(":")]
            case Fail(code):
                return [_frame({":message-type": "exception", ":exception-type": code}, {"message": "It failed."})]
            case _:
                return [item]
        events = [_event("contentBlockDelta", contentBlockIndex=index, delta=delta) for delta in deltas]
        return [*start, *events, _event("contentBlockStop", contentBlockIndex=index)]


def _event(kind, **payload):
    return _frame({":message-type": "event", ":event-type": kind}, payload)


def _frame(headers, payload):
    """One message of AWS's event stream encoding. Every header is a string, which is type 7."""
    head = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in headers.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))
