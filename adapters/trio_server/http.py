"""One connection: reads HTTP/1.1 requests with h11, and gives each to the ASGI app.

Requests are served one at a time, for as long as both sides finish theirs cleanly. A request to upgrade is put back on
the link as bytes, because trio-websocket reads the handshake itself.
"""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import h11
import trio
from starlette.types import ASGIApp, Message, Scope

from perdure.adapters.asgi.reset import SOCKET
from perdure.adapters.asgi.viewers import ABORT, DIRECT_WRITE
from perdure.adapters.telemetry import log_exception
from perdure.adapters.trio_server.bridge import Bridge
from perdure.adapters.trio_server.link import Link
from perdure.adapters.trio_server.websocket import serve_upgrade
from perdure.core.text import dumps

PATIENCE_SECONDS = 75.0
"""How long a client may be silent while it owes us a request, or leave a response unread."""


async def serve_connection(
    app: ASGIApp, bridge: Bridge, link: Link, client: Any, server: Any, keep_alive: float
) -> None:
    http = h11.Connection(h11.SERVER)
    try:
        while True:
            with trio.fail_after(PATIENCE_SECONDS):
                request = await _next_event(http, link)
            if not isinstance(request, h11.Request):
                return
            _check_host(request)
            scope = _scope(request, client, server)
            if _asks_for_websocket(request):
                read_ahead, _ = http.trailing_data
                link.unread = _as_bytes(request) + read_ahead
                await serve_upgrade(app, bridge, link, scope, keep_alive)
                return
            await _Exchange(http, bridge, link, request).run(app, scope)
            with trio.fail_after(PATIENCE_SECONDS):
                await link.wait_send_all_might_not_block()
            if link.broken or http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                return
            http.start_next_cycle()
    except h11.RemoteProtocolError as error:
        _fail(http, link, error.error_status_hint, f"Invalid HTTP: {error}")
    except trio.TooSlowError:
        link.abort()


async def _next_event(http: h11.Connection, link: Link) -> object:
    while True:
        event = http.next_event()
        if event is not h11.NEED_DATA:
            return event
        http.receive_data(await link.receive_some())


def _check_host(request: h11.Request) -> None:
    if not all(value.isascii() for name, value in request.headers if name == b"host"):
        raise h11.RemoteProtocolError("the Host header is not ASCII")


def _asks_for_websocket(request: h11.Request) -> bool:
    return any(name == b"upgrade" and value.lower() == b"websocket" for name, value in request.headers)


def _scope(request: h11.Request, client: Any, server: Any) -> Scope:
    path, _, query = request.target.partition(b"?")
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": request.http_version.decode(),
        "method": request.method.decode(),
        "scheme": "http",
        "path": unquote(path),
        "raw_path": path,
        "query_string": query,
        "root_path": "",
        "headers": list(request.headers),
        "client": client,
        "server": server,
    }


def _as_bytes(request: h11.Request) -> bytes:
    request_line = b"%b %b HTTP/%b\r\n" % (request.method, request.target, request.http_version)
    headers = b"".join(b"%b: %b\r\n" % header for header in request.headers)
    return request_line + headers + b"\r\n"


def _fail(http: h11.Connection, link: Link, status: int, reason: str) -> None:
    """Answer with an error, or cut the connection if a response has already begun."""
    if http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        link.abort()
        return
    body = dumps({"error": reason})
    headers = [("content-type", "application/json"), ("content-length", str(len(body))), ("connection", "close")]
    response = h11.Response(status_code=status, headers=headers, reason=HTTPStatus(status).phrase)
    link.write((http.send(response) or b"") + body)


class _Exchange:
    """One request and its response, as ASGI's `receive` and `send`. Those are on the app's loop until they wait."""

    def __init__(self, http: h11.Connection, bridge: Bridge, link: Link, request: h11.Request) -> None:
        self._bridge = bridge
        self._http = http
        self._link = link
        self._request = request

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        scope["extensions"] = {ABORT: self._link.abort, SOCKET: self._link.socket}
        if self._request.http_version == b"1.1" and self._request.method != b"HEAD":
            scope["extensions"][DIRECT_WRITE] = self._write_chunk
        try:
            await self._bridge.to_app(app, scope, self._receive, self._send)
        except (h11.RemoteProtocolError, trio.TooSlowError):
            raise
        except Exception as error:
            log_exception("request failed", error)
            _fail(self._http, self._link, 500, "The server failed to answer this request.")

    def _write_chunk(self, frames: Sequence[bytes]) -> int:
        """Write frames as one chunk of a chunked body, bypassing h11. An empty chunk would end the body."""
        data = b"".join(frames)
        return self._link.write(b"%x\r\n%b\r\n" % (len(data), data)) if data else 0

    async def _receive(self) -> Message:
        http = self._http
        if http.their_state is not h11.SEND_BODY:
            await self._bridge.to_server(self._until_disconnected)
            return {"type": "http.disconnect"}
        if http.they_are_waiting_for_100_continue:
            self._link.write(http.send(h11.InformationalResponse(status_code=100, headers=[])) or b"")
        event: object = http.next_event()
        if event is h11.NEED_DATA:
            event = await self._bridge.to_server(self._more_of_the_body)
        if isinstance(event, h11.Data):
            return {"type": "http.request", "body": bytes(event.data), "more_body": True}
        return {"type": "http.request", "body": b"", "more_body": False}

    async def _more_of_the_body(self) -> object:
        with trio.fail_after(PATIENCE_SECONDS):
            return await _next_event(self._http, self._link)

    async def _until_disconnected(self) -> None:
        data = await self._link.receive_some()
        if data:
            self._link.unread = data  # the next request, which must wait for this response
            await trio.sleep_forever()

    async def _send(self, message: Message) -> None:
        events = self._head(message) if message["type"] == "http.response.start" else self._body(message)
        self._link.write(b"".join(self._http.send(event) or b"" for event in events))
        if message.get("more_body") and self._link.backlog:
            await self._bridge.to_server(self._link.wait_send_all_might_not_block)

    def _head(self, message: Message) -> list[h11.Event]:
        status = message["status"]
        headers = list(message.get("headers", []))
        # Skip what has arrived of a body that the app did not read. If more is to come, the connection is not reused.
        while self._http.their_state is h11.SEND_BODY:
            if self._http.next_event() is h11.NEED_DATA:
                headers.append((b"connection", b"close"))
                break
        return [h11.Response(status_code=status, headers=headers, reason=HTTPStatus(status).phrase)]

    def _body(self, message: Message) -> list[h11.Event]:
        events: list[h11.Event] = []
        if message.get("body") and self._request.method != b"HEAD":
            events.append(h11.Data(data=message["body"]))
        if not message.get("more_body"):
            events.append(h11.EndOfMessage())
        return events
