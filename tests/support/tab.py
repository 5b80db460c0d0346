"""A bare client of the `cf_agent_*` protocol, which acks each offer and records every frame."""

import json
import uuid

from websockets.sync.client import connect

from perdure.core.codecs import codec_for
from tests.support.replies import displayed


def user(text, id=None):
    return {"id": id or uuid.uuid4().hex, "role": "user", "parts": [{"type": "text", "text": text}]}


class Tab:
    def __init__(self, server, agent, conversation, *, vocabulary="ai-sdk", query="", **options):
        url = f"{server.ws_url}/agents/{agent}/{conversation}{query}"
        self.socket = connect(url, proxy=None, max_size=None, close_timeout=1, **options).__enter__()
        self.codec = codec_for(vocabulary)
        self.frames = []
        self.chunks = []
        """Those of the stream that it last attached to."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    @property
    def partial(self):
        return displayed(self.codec, self.chunks)

    @property
    def text(self):
        return self.partial.text

    def of(self, type):
        return [frame for frame in self.frames if frame["type"] == f"cf_agent_{type}"]

    def send(self, type, **members):
        self.socket.send(json.dumps({"type": f"cf_agent_{type}", **members}))

    def ask(self, messages, *, trigger="submit-message", **fields):
        """Send a text or a list of messages, and return the request's id."""
        messages = [user(messages)] if isinstance(messages, str) else messages
        request, self.chunks = uuid.uuid4().hex, []
        body = json.dumps({"messages": messages, "trigger": trigger, **fields})
        self.send("use_chat_request", id=request, init={"method": "POST", "body": body})
        return request

    def probe(self, *requests):
        self.send("stream_resume_request", probeId=uuid.uuid4().hex, requestIds=list(requests))
        return self

    def receive(self, timeout=30):
        frame = json.loads(self.socket.recv(timeout))
        self.frames.append(frame)
        if frame["type"] == "cf_agent_stream_resuming":
            self.chunks = []
            self.send("stream_resume_ack", id=frame["id"])
        elif frame["type"] == "cf_agent_use_chat_response" and frame["body"] and not frame.get("error"):
            self.chunks.append(json.loads(frame["body"]))
        return frame

    def until(self, condition):
        """Read until `condition(frame)` holds, and return that frame."""
        while not condition(frame := self.receive()):
            pass
        return frame

    def done(self, request=None):
        return self.until(lambda f: f.get("done") and f["outcome"] != "recovering" and request in (None, f["id"]))
