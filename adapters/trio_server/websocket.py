"""A WebSocket for the ASGI app. trio-websocket does the handshake, the reading and the closing."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import trio
from starlette.types import ASGIApp, Message, Scope
from trio_websocket import ConnectionClosed, WebSocketConnection, WebSocketRequest, wrap_server_stream
from wsproto.utilities import ProtocolError

from perdure.adapters.asgi.viewers import ABORT, DIRECT_WRITE
from perdure.adapters.trio_server.bridge import Bridge
from perdure.adapters.trio_server.link import LINGER_SECONDS, Link
from perdure.core.wire.sizes import MAX_REQUEST_BYTES

_PING = b"\x89\x00"
_READ_BYTES = 2**16


def _head(size: int) -> bytes:
    """What goes before a text of this size, as RFC 6455 has it. A server's frames are not masked."""
    if size < 126:
        return b"\x81%c" % size
    if size < 2**16:
        return b"\x81\x7e" + size.to_bytes(2)
    return b"\x81\x7f" + size.to_bytes(8)


_SHORT_HEADS = [_head(size) for size in range(512)]


async def serve_upgrade(app: ASGIApp, bridge: Bridge, link: Link, scope: Scope, keep_alive: float) -> None:
    try:
        async with trio.open_nursery() as nursery:
            request = None
            with trio.move_on_after(LINGER_SECONDS):  # it never returns if it refuses the handshake
                request = await wrap_server_stream(
                    nursery, link, max_message_size=MAX_REQUEST_BYTES, receive_buffer_size=_READ_BYTES
                )
            if request:
                await _Session(request, bridge, link, keep_alive).run(app, scope)
            nursery.cancel_scope.cancel()
    except* (ProtocolError, UnicodeError, ConnectionClosed):
        pass  # a peer that breaks the protocol loses its own connection, and that is all


class _Session:
    """One socket, as ASGI's `receive` and `send`. Text goes straight to the link, so that sending never waits."""

    def __init__(self, request: WebSocketRequest, bridge: Bridge, link: Link, keep_alive: float) -> None:
        self._bridge = bridge
        self._request = request
        self._link = link
        self._keep_alive = keep_alive
        self._socket: WebSocketConnection | None = None
        self._greeted = False
        self._refusal: Message = {}
        """The start of the HTTP response that refuses the socket, held until its body comes."""

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        extensions = {"websocket.http.response": {}, DIRECT_WRITE: self._write, ABORT: self._link.abort}
        del scope["method"]
        scope = {**scope, "type": "websocket", "scheme": "ws", "extensions": extensions}
        await self._bridge.to_app(app, scope, self._receive, partial(self._bridge.to_server, self._send))
        await self._close(1000, "")

    def _write(self, frames: Sequence[bytes]) -> int:
        if self._socket is None or self._socket.closed:
            return 0
        parts: list[bytes] = []
        for frame in frames:
            size = len(frame)
            parts += (_SHORT_HEADS[size] if size < len(_SHORT_HEADS) else _head(size), frame)
        return self._link.write(b"".join(parts))

    async def _receive(self) -> Message:
        if not self._greeted:
            self._greeted = True
            return {"type": "websocket.connect"}
        return await self._bridge.to_server(self._next_message)

    async def _next_message(self) -> Message:
        assert self._socket
        try:
            while True:
                with trio.move_on_after(self._keep_alive):
                    data = await self._socket.get_message()
                    field = "text" if isinstance(data, str) else "bytes"
                    return {"type": "websocket.receive", field: data}
                if not self._socket.closed:
                    self._link.write(_PING)  # keeps proxies from cutting an idle link, and finds a dead one
        except ConnectionClosed as closed:
            return {"type": "websocket.disconnect", "code": closed.reason.code if closed.reason else 1006}

    async def _send(self, message: Message) -> None:
        match message["type"]:
            case "websocket.accept":
                self._socket = await self._request.accept()
            case "websocket.send":
                self._write([message["text"].encode()])
            case "websocket.close":
                await self._close(message.get("code", 1000), message.get("reason", ""))
            case "websocket.http.response.start":
                self._refusal = message
            case "websocket.http.response.body":
                headers = [(name, value) for name, value in self._refusal["headers"] if name != b"content-length"]
                await self._request.reject(self._refusal["status"], extra_headers=headers, body=message["body"])

    async def _close(self, code: int, reason: str) -> None:
        if self._socket:
            with trio.move_on_after(LINGER_SECONDS, shield=True), suppress(ConnectionClosed):
                await self._socket.aclose(code, reason)
