"""Fakes of the three provider APIs, on loopback and in threads, so that another process can call them too.

    with FakeChat(["Hello there", Drop()], Status(429), "Hello there again") as fake:
        model = fake.model(continuation="prefill")   # or pass `fake.url` as a base_url

Each argument answers one request, and the last answers all later ones. An answer is an item, a list of items, or a
function from the `Request` to either; or `Raw`. An item is text, `Call`, `Reasoning`, `Finish`, `Pause` or `Cut`,
as for `ScriptedModel`; or `Status`, `Fail` or `Drop`; or a `threading.Event` to wait for; or a dict, sent as one event;
or bytes, sent as they are. Text that begins with the request's prefill goes on from there.
"""

import contextlib
import json
import math
import select
import socket
import ssl
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from attrs import Factory, define, frozen

from perdure.adapters.models import Anthropic, Call, Cut, Finish, OpenAIChat, OpenAIResponses, Pause, Reasoning
from tests.support import dialects

KEY = "sk-test-1234"
FREE_TEXT = f"Free text that quotes the key {KEY}"


@frozen
class Status:
    """An HTTP error in place of a stream."""

    status: int
    code: str = "some_error"
    headers: dict = Factory(dict)
    body: object = None
    """The whole body, in place of one made from `code`."""


@frozen
class Raw:
    """A whole 200 response: only these events, or bytes, are sent."""

    events: list
    headers: dict = Factory(dict)


@frozen
class Fail:
    """An error event, after a 200."""

    code: str | int = "server_error"


@frozen
class Drop:
    """The connection closes in the middle of the body."""


@define
class Request:
    method: str
    path: str
    headers: dict
    body: dict | None
    port: int
    """The client's, which tells its connections apart."""
    turns: list = Factory(list)
    """The prompt as (role, text) pairs."""
    hung_up: threading.Event = Factory(threading.Event)
    """Set when the client closes the connection before a stream has ended."""

    @property
    def prefill(self):
        return self.turns[-1][1] if self.turns and self.turns[-1][0] == "assistant" else ""


class FakeProvider:
    """`strict` refuses unanswered calls, repeated ids, empty messages and unsigned thinking.

    `prefill` is "accept", "refuse", "refuse-whitespace" or "ignore", which starts over with a 200. `rate` is in
    events a second. With `tls`, a server's `SSLContext`, it speaks HTTPS.
    """

    name = "m"

    def __init__(self, *answers, strict=True, prefill="accept", rate=None, tls=None):
        self.answers, self.strict, self.prefill, self.rate = list(answers or ["Hello."]), strict, prefill, rate
        self.tls = tls
        self.requests = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._answered = 0

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.fake, self._server.connections = self, set()
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        self.origin = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.url = self.origin + self.base_path
        threading.Thread(target=self._server.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def model(self, name=None, **options):
        return self.adapter(name or self.name, base_url=self.url, api_key=KEY, **options)

    def answer(self, request):
        """A `Status`, or the events and faults of a stream."""
        if request.method != "POST" or not request.path.partition("?")[0].endswith(self.dialect.path[3:]):
            return Status(404, "not_found")
        request.turns = self.dialect.turns(request.body)
        if refusal := self.refusal(request):
            return refusal
        with self._lock:
            self._answered = number = self._answered + 1
        answer = self.answers[min(number, len(self.answers)) - 1]
        answer = answer(request) if callable(answer) else answer
        if isinstance(answer, Status | Raw):
            return answer
        items = list(answer) if isinstance(answer, list | tuple) else [answer]
        if self.prefill != "ignore" and items and isinstance(items[0], str):
            items[0] = items[0].removeprefix(request.prefill)
        return self.spell(request, f"r{number}", items)

    def refusal(self, request):
        flaw = self._flaw(request)
        return flaw and Status(400, flaw)

    def spell(self, request, id, items):
        dialect = self.dialect(id)
        if not any(isinstance(item, Finish) for item in items):
            items = [*items, Finish("tool-calls" if any(isinstance(item, Call) for item in items) else "stop")]
        stream = list(dialect.start())
        for item in items:
            match item:
                case str():
                    stream += dialect.text(item)
                case Reasoning(text):
                    stream += dialect.reasoning(text)
                case Call():
                    stream += dialect.call(item)
                case Finish():
                    stream += dialect.finish(item)
                case Fail(code):
                    return [*stream, dialect.failure(code, FREE_TEXT)]
                case _:
                    stream.append(item)
        return stream

    def _flaw(self, request):
        if self.prefill == "refuse" and request.turns[-1][0] == "assistant":
            return "final_assistant_message"
        if self.prefill == "refuse-whitespace" and request.prefill != request.prefill.rstrip():
            return "trailing_whitespace"
        return self.dialect.flaw(request.body) if self.strict else None


class FakeChat(FakeProvider):
    adapter, dialect, base_path = OpenAIChat, dialects.Chat, "/v1"


class FakeAnthropic(FakeProvider):
    adapter, dialect, base_path = Anthropic, dialects.Messages, ""


class FakeResponses(FakeProvider):
    """Keeps background responses in `stored`, by id, and replays them without their faults and waits."""

    adapter, dialect, base_path = OpenAIResponses, dialects.Responses, "/v1"

    def __init__(self, *answers, **options):
        super().__init__(*answers, **options)
        self.stored = {}
        self.cancelled = []

    def spell(self, request, id, items):
        stream = super().spell(request, id, items)
        if request.body.get("background"):
            self.stored[id] = [event for event in stream if isinstance(event, dict)]
        return stream

    def answer(self, request):
        url = urllib.parse.urlsplit(request.path)
        id, _, action = url.path.removeprefix("/v1/responses/").partition("/")
        if id not in self.stored:
            return super().answer(request)
        if (request.method, action) == ("POST", "cancel"):
            self.cancelled.append(id)
            return []
        query = dict(urllib.parse.parse_qsl(url.query))
        if query.get("stream") != "true":
            return Status(400)
        return [event for event in self.stored[id] if event["sequence_number"] > int(query["starting_after"])]


class _Server(ThreadingHTTPServer):
    request_queue_size = 4096


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, *_):
        pass

    def do_POST(self):
        fake = self.server.fake
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, json.loads(body or "null"), self.client_address[1])
        fake.requests.append(request)
        answer = fake.answer(request)
        if isinstance(answer, Status):
            body = json.dumps(answer.body or fake.dialect("").error(answer.code, FREE_TEXT)).encode()
            self._head(
                answer.status, {"content-type": "application/json", "content-length": len(body), **answer.headers}
            )
            self.wfile.write(body)
        else:
            answer = answer if isinstance(answer, Raw) else Raw(answer)
            try:
                self._head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked", **answer.headers})
                self._stream(request, answer.events)
            except (BrokenPipeError, ConnectionResetError):  # the client left before this thread came to a pause
                request.hung_up.set()
                raise

    do_GET = do_POST

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _stream(self, request, stream):
        rate = self.server.fake.rate
        for item in stream:
            match item:
                case Cut():
                    break
                case Drop():
                    raise ConnectionAbortedError
                case Pause(seconds):
                    self._wait(request, seconds)
                case threading.Event():
                    self._wait(request, math.inf, item)
                case _:
                    if isinstance(item, dict):
                        name = f"event: {item['type']}\n" if "type" in item else ""
                        item = f"{name}data: {json.dumps(item)}\n\n".encode()
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(item), item))
                    if rate:
                        time.sleep(1 / rate)
        self.wfile.write(b"0\r\n\r\n")

    def _wait(self, request, seconds, released=None):
        deadline = time.monotonic() + seconds
        watch = select.poll()
        watch.register(self.connection, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0 and not (released and released.is_set()):
            if watch.poll(min(left, 0.05) * 1000) or self.server.fake._closing.is_set():
                request.hung_up.set()
                raise ConnectionAbortedError
