"""What the fuzzer drives. Each target takes any bytes, and raises only if Perdure mishandled them."""

import itertools
import json
from contextlib import suppress

from perdure.core import Conversation, Policy
from perdure.core import commands as c
from perdure.core import events as e
from perdure.core.codecs import codec_for
from perdure.core.codecs.ag_ui.messages import to_ag_ui, to_tanstack
from perdure.core.inputs import Submit
from perdure.core.log import Append
from perdure.core.model import Finish, ToolCall
from perdure.core.prompt import repair
from perdure.core.state.records import Call
from perdure.core.text import loads
from perdure.core.viewers.hydration import hydration
from perdure.core.wire.ag_ui import ag_ui_request
from perdure.core.wire.ai_sdk import ai_sdk_request
from perdure.core.wire.checks import BadRequest, text_message
from tests.support.replies import displayed

VOCABULARIES = ("ai-sdk", "ag-ui", "pi")


class Host:
    """An owner whose store commits at once. Whatever it sends must be JSON, and its log must load again."""

    def __init__(self, vocabulary, source):
        self.policy = Policy(codec=vocabulary, source=source)
        self.core = Conversation("agent", "chat", self.policy)
        self.rows, self.attempt, self.ids = [], None, map(str, itertools.count())
        self.handle(e.Acquired(0))
        self.handle(e.SocketOpened(0, 1))
        self.handle(e.Asked(0, Submit("turn", "request", text_message("u1", "hello"))))

    def handle(self, event):
        for command in self.core.handle(event):
            if isinstance(command, Append):
                self.rows += command.rows
                self.handle(e.Committed(0, command.rows[-1].seq))
            elif isinstance(command, c.Send) and 1 in command.viewers:
                for frame in command.frames:
                    loads(frame)
            elif isinstance(command, c.StartAttempt):
                self.attempt = command.attempt

    def ask_a_person(self):
        gated = (ToolCall(0, "c1", "pay", "{}"), Call("c1", "pay", "{}", approval="needed"))
        client = (ToolCall(1, "c2", "locate", "{}"), Call("c2", "locate", "{}", "client"))
        self.handle(e.Finished(0, self.attempt, Finish("tool-calls"), [gated, client]))

    def check(self):
        loaded = Conversation("agent", "chat", self.policy)
        loaded.handle(e.Learned(0, self.rows))
        history = self.core.state.history()
        assert loaded.state.history() == history
        repair(history)
        if self.policy.codec.name == "ag-ui":
            to_ag_ui(history), to_tanstack(history), hydration(self.core.state, self.core.name)


def frames(data):
    """WebSocket frames, one a line, to a conversation that waits for an approval and a client's tool."""
    for vocabulary in ("ai-sdk", "ag-ui"):
        host = Host(vocabulary, "model")
        host.ask_a_person()
        for line in data.decode(errors="replace").split("\n")[:8]:
            host.handle(e.FrameReceived(0, 1, line, next(host.ids)))
        host.check()


def requests(data):
    """An HTTP body, and after a newline a `Last-Event-ID`."""
    body, _, cursor = data.partition(b"\n")
    parsers = {
        "ai-sdk": lambda: ai_sdk_request(body, "id", "id", None, over_http=True),
        "ag-ui": lambda: ag_ui_request(body, "id", None),
    }
    for vocabulary, parse in parsers.items():
        with suppress(BadRequest):
            _, input = parse()
            host = Host(vocabulary, "model")
            host.ask_a_person()
            host.handle(e.Asked(0, input))
            host.handle(e.StreamOpened(0, 2, vocabulary, "request", cursor=cursor.decode("latin-1")))
            host.check()


def codecs(data):
    """Chunks, one a line: replayed as a stored log, and yielded by a producer."""
    for vocabulary in VOCABULARIES:
        codec = codec_for(vocabulary)
        lines = data.split(b"\n")
        assert isinstance(displayed(codec, codec.read(data)).text, str)
        host = Host(vocabulary, "producer")
        for chunk in _objects(lines[:16]):
            with suppress(UnicodeEncodeError):  # as the runtime does, it then hands on the dict
                chunk = codec.encode(chunk)
            host.handle(e.Produced(0, host.attempt, [chunk]))
        host.handle(e.Finished(0, host.attempt))
        host.check()


def _objects(lines):
    for line in lines:
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(line), dict):
                yield value


TARGETS = {target.__name__: target for target in (frames, requests, codecs)}


def seeds(name):
    """Well-formed inputs for the fuzzer to start from."""
    image = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,AA=="}
    user = {"id": "u2", "role": "user", "parts": [{"type": "text", "text": "hi \ud83d"}, image], "metadata": {}}
    approval = {"id": "approve-c1", "approved": True, "reason": "ok"}
    answers = [
        {"type": "tool-pay", "toolCallId": "c1", "state": "approval-responded", "approval": approval},
        {"type": "tool-locate", "toolCallId": "c2", "state": "output-available", "output": {"a": [1]}},
    ]
    reply, tools = {"id": "turn", "role": "assistant", "parts": answers}, [{"name": "t", "parameters": {}}]
    ai_sdk = [
        {"id": "chat", "messages": [reply, user], "trigger": "submit-message", "clientTools": tools},
        {"id": "chat", "messages": [user | {"id": "u1"}], "trigger": "regenerate-message"},
        {"id": "chat", "messages": [reply]},
    ]
    content = [
        {"type": "text", "text": "hi"},
        {"type": "image", "source": {"type": "url", "value": "a", "mimeType": "b"}},
    ]
    run = {"threadId": "chat", "runId": "r2", "tools": tools, "state": {}, "context": [], "forwardedProps": {}}
    resume = [{"interruptId": "approve-c1", "status": "resolved", "payload": {"approved": True}}]
    result = {"id": "m", "role": "tool", "toolCallId": "c2", "content": "[1]", "metadata": {"tanstack": {"state": "x"}}}
    ag_ui = [
        run | {"messages": [{"id": "u2", "role": "user", "content": content}]},
        run | {"messages": [result], "resume": resume},
    ]
    if name == "requests":
        return [json.dumps(body).encode() + b"\n1.0.2" for body in ai_sdk + ag_ui]
    if name == "frames":
        sent = [{"type": "cf_agent_use_chat_request", "id": "r2", "init": {"body": json.dumps(b)}} for b in ai_sdk]
        sent += [{"type": "tanstack-run", "runId": "r2", "text": "hi", "input": body} for body in ag_ui]
        sent += [
            {"type": "cf_agent_tool_approval", "toolCallId": "c1", "approved": False, "autoContinue": True},
            {
                "type": "cf_agent_tool_result",
                "toolCallId": "c2",
                "output": 1,
                "state": "output-error",
                "errorText": "x",
            },
            {"type": "cf_agent_stream_resume_request", "probeId": "p", "requestIds": ["request"]},
            {"type": "cf_agent_stream_resume_ack", "id": "request"},
            {"type": "cf_agent_chat_messages", "messages": [user, reply]},
            {"type": "cf_agent_chat_request_cancel", "id": "request"},
            {"type": "cf_agent_chat_clear"},
            {"type": "rpc", "id": "1"},
        ]
        return ["\n".join(map(json.dumps, pair)).encode() for pair in itertools.pairwise(sent)]
    return [b"\n".join(map(codec.encode, group)) for codec in map(codec_for, VOCABULARIES) for group in _chunks(codec)]


def _chunks(codec):
    for kind in ("text", "reasoning"):
        lane = codec.lane(kind, "s", 0)
        deltas = [codec.delta(lane, text) for text in ("a ", 'b"\\', "é")]
        yield [*codec.step_start(), *codec.open(lane), *deltas, *codec.close(lane, {"p": {"k": 1}}), *codec.step_end()]
    call = [
        *codec.call_start("c", "t", "s"),
        codec.delta(("tool", "c"), '{"a":1}'),
        *codec.call_end("c", "t", {"a": 1}),
    ]
    yield [*call, *codec.output("c", "t", 1, preliminary=True), *codec.output("c", "t", [2]), *codec.metadata({"m": 1})]
    yield [*call, *codec.approval_request("c", "a"), *codec.approval_response("c", "a", False, "no")]
    yield [*call, *codec.output_error("c", "t", "bad"), *codec.output_denied("c", "t")]
    others = {
        "ai-sdk": [
            {"type": "start", "messageMetadata": {"a": {}}},
            {"type": "data-x", "id": "d", "data": 1, "transient": False},
            {"type": "file", "url": "u", "mediaType": "m"},
            {"type": "source-url", "sourceId": "s", "url": "u"},
            {"type": "tool-input-error", "toolCallId": "c", "toolName": "t", "input": 1, "errorText": "e"},
            {"type": "reset-step"},
        ],
        "ag-ui": [
            {"type": "STEP_STARTED", "stepName": "s"},
            {"type": "TEXT_MESSAGE_CHUNK", "messageId": "m", "delta": "a"},
            {"type": "TOOL_CALL_CHUNK", "toolCallId": "c", "toolCallName": "t", "delta": "{"},
            {"type": "REASONING_ENCRYPTED_VALUE", "subtype": "message", "entityId": "m", "encryptedValue": "v"},
            {"type": "ACTIVITY_SNAPSHOT", "messageId": "a", "activityType": "t", "content": {}},
            {"type": "RUN_ERROR", "message": "e"},
        ],
        "pi": [
            {"type": "message_start", "message": {"role": "assistant", "content": []}},
            {"type": "message_end", "message": {"role": "assistant", "content": [{"type": "text", "text": "a"}]}},
            {"type": "tool_execution_start", "toolCallId": "c", "toolName": "t", "args": {}},
        ],
    }
    yield others[codec.name]
