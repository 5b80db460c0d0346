"""Connects a WebSocket or an event stream to a room, and carries frames between them."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import TypeAlias

import anyio
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect

from perdure.adapters.asgi.reset import ResetUnlessWhole
from perdure.adapters.chat import new_id
from perdure.adapters.runtime.outlet import Outlet
from perdure.adapters.runtime.process import ShuttingDown
from perdure.adapters.runtime.room import Room
from perdure.core.events import FrameReceived, SocketOpened, StreamOpened, ViewerLeft
from perdure.core.wire.cloudflare import refusal, request_sent
from perdure.core.wire.sizes import MAX_REQUEST_BYTES, TOO_LARGE
from perdure.core.wire.sse import KEEP_ALIVE

Taking: TypeAlias = Callable[[int, bool], AbstractAsyncContextManager[None]]
"""Given a frame's size and whether it sends a message: a block to store it in, unless that is refused."""

DIRECT_WRITE = "perdure.write"
"""An ASGI extension: a function that writes frames to the connection at once, with no task in between."""
ABORT = "perdure.abort"
"""An ASGI extension: a function that breaks the connection."""

_SSE_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]
_CLOSES = {"restart": (1012, "Reconnect to go on."), "done": (1000, "")}
_GOODBYES = (1000, 1001, 1005)
"""The close codes of a client that has closed the socket itself, or whose page has gone."""


class StreamInterrupted(Exception):
    """Raised to make the host break a response. A body that ended cleanly would pass for a whole reply."""


async def serve_socket(
    room: Room, opened: Callable[[float, int], SocketOpened], taking: Taking, scope: Scope, receive: Receive, send: Send
) -> None:
    now = room.process.now
    extensions = scope.get("extensions") or {}
    outlet = Outlet(extensions.get(DIRECT_WRITE))

    async def write() -> None:
        with suppress(OSError, RuntimeError, WebSocketDisconnect):  # how hosts say that the peer is gone
            async for frames in outlet:
                for frame in frames:
                    await send({"type": "websocket.send", "text": frame.decode()})
            code, reason = _CLOSES.get(outlet.closed or "", (1013, ""))
            await send({"type": "websocket.close", "code": code, "reason": reason})
        outlet.scope.cancel()

    async def take(viewer: int, data: str | bytes) -> None:
        id = new_id()
        request = request_sent(data, id)
        try:
            async with taking(len(data), request is not None):
                room.handle(FrameReceived(now(), viewer, data, id))
                await room.settled()  # so that a client cannot pile up work while the store is slow
        except HTTPException as refused:
            outlet.send([refusal(request, refused.detail)])

    async def read(viewer: int) -> None:
        while True:
            message = await receive()
            if message["type"] != "websocket.receive":
                break
            data = message["text"] if message.get("text") is not None else message["bytes"]
            if len(data) > MAX_REQUEST_BYTES:
                await send({"type": "websocket.close", "code": 1009, "reason": TOO_LARGE})
                return
            with suppress(ShuttingDown):  # the outlet has been closed, which ends this
                await take(viewer, data)
            del data, message  # they may be large, and the next frame may be long in coming
        if message.get("code") in _GOODBYES and not outlet.closed:
            room.handle(ViewerLeft(now(), viewer, for_good=True))

    generation = room.generation
    await send({"type": "websocket.accept"})
    with room.viewer(outlet) as viewer, outlet.scope:
        room.show(opened(now(), viewer), generation)
        if DIRECT_WRITE in extensions:  # only the close is left to write, and that needs no task of its own
            with outlet.while_open:
                await read(viewer)
            if outlet.while_open.cancelled_caught:
                await write()
        else:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(write)
                await read(viewer)
                tasks.cancel_scope.cancel()
    if outlet.closed == "dropped" and ABORT in extensions:
        extensions[ABORT]()


async def serve_stream(
    room: Room,
    opened: Callable[[float, int], StreamOpened],
    keep_alive: float,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    extensions = scope.get("extensions") or {}
    outlet = Outlet(extensions.get(DIRECT_WRITE))
    reset = ResetUnlessWhole(scope, receive)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        outlet.scope.cancel()

    async def beat() -> None:
        while True:
            await anyio.sleep(keep_alive)
            outlet.send([KEEP_ALIVE])

    with room.viewer(outlet) as viewer, outlet.scope, suppress(OSError):
        event = opened(room.process.now(), viewer)
        marker = [(b"x-vercel-ai-ui-message-stream", b"v1")] if event.dialect == "ai-sdk" else []
        generation = room.generation
        await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS + marker})
        # Some hosts and proxies hold the headers back until there is a body.
        await send({"type": "http.response.body", "body": KEEP_ALIVE, "more_body": True})
        room.show(opened(room.process.now(), viewer), generation)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            if DIRECT_WRITE in extensions:  # no frames come this way, so this task is free
                with outlet.while_open:
                    await beat()
            else:
                tasks.start_soon(beat)
            async for frames in outlet:
                with suppress(OSError):
                    await send({"type": "http.response.body", "body": b"".join(frames), "more_body": True})
            tasks.cancel_scope.cancel()
        if outlet.closed == "done":
            reset.call_off()
            await send({"type": "http.response.body", "body": b""})
    if outlet.closed in ("restart", "dropped"):
        if ABORT not in extensions:
            raise StreamInterrupted("The client must reconnect: the turn is being handed over, or it stopped reading.")
        extensions[ABORT]()
