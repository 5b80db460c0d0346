"""How clients reach a process: through its ASGI app, with no socket in between, or through `Chat`."""

from collections import deque
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import urlencode

import trio
from msgspec.json import decode

from perdure.adapters import ShuttingDown, StreamBroken
from perdure.core.prompt import text_of
from perdure.core.text import Json, dumps
from perdure.storage import StoreUnavailable
from tests.simulation.loop import choose_id
from tests.simulation.oracles.clients import Reader, Tab
from tests.simulation.oracles.tape import Violation
from tests.simulation.process import Process
from tests.simulation.scenario import AGENT


class Connection:
    """One client's link to one process. Once it is closed, from either end, the client hears no more."""

    def __init__(self, process: Process, conversation: str) -> None:
        self.process = process
        self.conversation = conversation
        self.audit = process.audits[conversation]
        self.codec = process.release.policy.codec
        self._closed = False
        self._moved = trio.Event()

    @property
    def is_open(self) -> bool:
        return not self._closed and not self.process.dead

    def close(self) -> None:
        self._closed = True
        self._moved.set()

    async def _until(self, ready: Callable[[], object] = bool) -> None:
        while not (self._closed or ready()):
            self._moved = trio.Event()
            await self._moved.wait()

    async def _request(self, scope: Json, receive: Any, send: Any) -> None:
        local = {"client": ("127.0.0.1", 1), "extensions": {"perdure.abort": self.close}, "query_string": b""}
        headers = [(b"host", b"localhost"), *scope.pop("headers", ())]
        try:
            await self.process.app(local | scope | {"headers": headers}, receive, send)
        finally:
            self.close()


class Socket(Connection):
    def __init__(self, process: Process, conversation: str) -> None:
        super().__init__(process, conversation)
        self.tab = Tab()
        self._outgoing: deque[tuple[Json, str | None]] = deque([({"type": "websocket.connect"}, None)])
        scope = {"type": "websocket", "path": f"/agents/{AGENT}/{conversation}"}
        process.serve(lambda: self._request(scope, self._receive, self._send))

    def send(self, frame: Json, input: str | None = None) -> None:
        self._outgoing.append(({"type": "websocket.receive", "text": dumps(frame).decode()}, input))
        self._moved.set()

    async def _receive(self) -> Json:
        await trio.lowlevel.checkpoint()
        await self._until(lambda: self._outgoing)
        if self._closed:
            return {"type": "websocket.disconnect", "code": 1006}
        message, input = self._outgoing.popleft()
        choose_id(input)
        return message

    async def _send(self, message: Json) -> None:
        if message["type"] == "websocket.close":
            self.close()
        elif message["type"] == "websocket.send" and self.is_open:
            with self.process.watched():
                self.tab.receive([message["text"].encode()], self.codec, self.audit)


class Stream(Connection):
    """A reader's link, which one of `follow`, `get` and `post` opens."""

    def __init__(self, process: Process, conversation: str, reader: Reader) -> None:
        super().__init__(process, conversation)
        self.reader = reader
        self.finished = False
        """The run was read to its end, or there is none to read."""
        self._streams = False
        self._following = trio.CancelScope()
        self._unsent: list[Json] = []

    def close(self) -> None:
        super().close()
        self._following.cancel()

    async def follow(self) -> None:
        self.reader.start_at_its_run(self.audit)
        with self._following, suppress(StreamBroken, StoreUnavailable, ShuttingDown):
            try:
                async with aclosing(self.process.chat(self.conversation).follow(self.reader.request)) as chunks:
                    async for chunk in chunks:
                        self._read(chunk)
            except LookupError:
                if not (self.audit.turn_of(self.reader.request).cleared or self.reader.request in self.audit.reused):
                    raise Violation(1, f"a client was told that there is no {self.reader.request}") from None
            self._finish()
        self.close()

    async def get(self) -> None:
        reader = self.reader
        scope = {"type": "http", "method": "GET", "path": f"/api/{AGENT}/chat/{self.conversation}/stream"}
        if self.codec.name == "ai-sdk":
            reader.take_any_run(self.audit)
        else:
            query = urlencode({"threadId": self.conversation, "runId": reader.request})
            scope |= {"path": f"/api/{AGENT}/ag-ui", "query_string": query.encode()}
            if reader.cursor:
                self.process.counts["stream: resumed from a cursor"] += 1
                scope["headers"] = [(b"last-event-id", reader.cursor.encode())]
            else:
                reader.tape = []
        await self._request(scope, self._receive, self._send)

    async def post(self, input: str, message: Json) -> None:
        """Send a new message, and read the reply from the response."""
        if self.codec.name == "ai-sdk":
            path = f"/api/{AGENT}/chat"
            body = {"id": self.conversation, "messages": [message], "trigger": "submit-message"}
        else:
            path = f"/api/{AGENT}/ag-ui"
            sent = {"id": message["id"], "role": "user", "content": text_of(message)}
            body = {"threadId": self.conversation, "runId": self.reader.request, "messages": [sent]}
        self._unsent = [{"type": "http.request", "body": dumps(body)}]
        self.process.counts["stream: opened by a send"] += 1
        choose_id(input)
        headers = [(b"content-type", b"application/json")]
        await self._request(
            {"type": "http", "method": "POST", "path": path, "headers": headers}, self._receive, self._send
        )

    async def _receive(self) -> Json:
        if self._unsent:
            return self._unsent.pop()
        await self._until()
        return {"type": "http.disconnect"}

    async def _send(self, message: Json) -> None:
        if message["type"] == "http.response.start":
            assert message["status"] in (200, 204, 409, 429, 503), message
            self._streams = message["status"] == 200
            self.finished = message["status"] == 204
        elif self._streams:
            for line in message["body"].splitlines():
                field, _, value = line.partition(b": ")
                if field == b"id" and self.is_open:
                    self.reader.cursor = value.decode()
                elif field == b"data" and value != b"[DONE]":
                    self._read(decode(value))
            if not message.get("more_body"):
                self._finish()

    def _read(self, chunk: Json) -> None:
        if self.is_open:
            with self.process.watched():
                self.reader.receive(chunk, self.codec, self.audit)

    def _finish(self) -> None:
        if self.is_open:
            self.finished = True
            self.process.counts[f"stream: {'expired' if self.reader.gave_up else 'read to its end'}"] += 1
            with self.process.watched():
                self.reader.finish(self.audit)
