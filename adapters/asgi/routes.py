"""The routes. Each one authorises, turns the request into an input or a viewer, and leaves the rest to the core."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from perdure.adapters.asgi.access import Guard
from perdure.adapters.asgi.viewers import serve_socket, serve_stream
from perdure.adapters.chat import new_id
from perdure.adapters.definition import Definition
from perdure.adapters.hooks import Access, Hook
from perdure.adapters.runtime.process import ShuttingDown
from perdure.adapters.runtime.runtime import Runtime
from perdure.core import Conversation, needs
from perdure.core.events import Holds, StreamOpened
from perdure.core.inputs import Respond, Stop, Submit
from perdure.core.policy import MAX_MESSAGE_BYTES
from perdure.core.text import dumps
from perdure.core.viewers.hydration import hydration
from perdure.core.viewers.replay import held_by_asker
from perdure.core.wire.ag_ui import ag_ui_request, read_ticket
from perdure.core.wire.ai_sdk import ai_sdk_request
from perdure.core.wire.checks import check_id, parse
from perdure.core.wire.cloudflare import wrong_vocabulary
from perdure.core.wire.sse import run_error
from perdure.storage import Key

Action: TypeAlias = Literal["connect", "read", "send", "stop", "metrics"]
Responder: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]

_STATUS = {"busy": 409, "full": 429, "invalid": 400}


class _Cancel(Struct, rename="camel"):
    thread_id: str
    run_id: str | None = None


def json_response(body: bytes, status: int = 200) -> Response:
    return Response(
        body, status, {"cache-control": "no-store", "x-content-type-options": "nosniff"}, "application/json"
    )


class Routes:
    def __init__(
        self, runtime: Runtime, guard: Guard, authorize: Hook[Access, Any] | None, max_viewers: int, keep_alive: float
    ) -> None:
        self._runtime = runtime
        self._guard = guard
        self._authorize = authorize
        self._max_viewers = max_viewers
        self._keep_alive = keep_alive
        self._viewers = 0

    def table(self) -> list[BaseRoute]:
        return [
            WebSocketRoute("/agents/{agent}/{conversation}", self._socket),
            Route("/agents/{agent}/{conversation}/get-messages", self._messages),
            Route("/api/{agent}/chat", self._ai_sdk_send, methods=["POST"]),
            Route("/api/{agent}/chat/{conversation}/stream", self._ai_sdk_resume),
            Route("/api/{agent}/chat/{conversation}/stop", self._ai_sdk_stop, methods=["POST"]),
            Route("/api/{agent}/ag-ui", self._ag_ui, methods=["GET", "POST"]),
            Route("/api/{agent}/ag-ui/cancel", self._ag_ui_cancel, methods=["POST"]),
            Route("/healthz", self._health),
            Route("/metrics", self._metrics),
        ]

    # Cloudflare Agents

    async def _socket(self, socket: WebSocket) -> None:
        key, caller = await self._admit(socket, "connect")
        query = socket.query_params
        # Cloudflare's client, which reads AI SDK chunks, is the one that sends `_pk`.
        vocabulary = query.get("vocabulary", "ai-sdk" if "_pk" in query else None)
        await socket.receive()
        serve = partial(serve_socket, caller=caller, vocabulary=vocabulary)
        await self._view(key, serve, socket.scope, socket.receive, socket.send)

    async def _messages(self, request: Request) -> Response:
        key, _ = await self._admit(request, "read")
        async with self._runtime.node.room(key) as room:
            bodies = await room.read(Conversation.messages, needs.branch)
        return json_response(b"[%b]" % b",".join(bodies))

    # The AI SDK

    async def _ai_sdk_send(self, request: Request) -> Responder:
        id = new_id()
        self._agent(request)
        chat, input = ai_sdk_request(await read_body(request), id, id, None, over_http=True)
        return await self._send(request, chat, input, "ai-sdk")

    async def _ai_sdk_resume(self, request: Request) -> Responder:
        key, _ = await self._admit(request, "read", vocabulary="ai-sdk")
        async with self._runtime.node.room(key) as room:
            run = await room.read(Conversation.resumable)
        return self._stream(key, "ai-sdk", run) if run else Response(status_code=204)

    async def _ai_sdk_stop(self, request: Request) -> Response:
        return await self._stop(request, None, None)

    # AG-UI

    async def _ag_ui(self, request: Request) -> Responder:
        speaks = self._agent(request).policy.codec.name
        cursor = request.headers.get("last-event-id")
        if request.method != "POST":
            return await self._ag_ui_read(request, cursor)
        tanstack = "x-run-id" in request.headers
        thread, input = ag_ui_request(await read_body(request), new_id(), None, tanstack=tanstack)
        if speaks != "ag-ui" and tanstack:  # TanStack shows no error response's body
            await self._admit(request, "send", thread)
            return Response(run_error(wrong_vocabulary(speaks, "ag-ui")), media_type="text/event-stream")
        if cursor is None:
            return await self._send(request, thread, input, "ag-ui")
        key, _ = await self._admit(request, "read", thread, "ag-ui")
        return self._stream(key, "ag-ui", input.request, cursor=cursor, alias=input.request)

    async def _ag_ui_read(self, request: Request, cursor: str | None) -> Responder:
        query = request.query_params
        named, run = read_ticket(query.get("runId", ""), query.get("threadId"))
        if named is None:
            raise HTTPException(400, "Name the conversation: add `threadId` to the query.")
        key, _ = await self._admit(request, "read", named, "ag-ui")
        if run:
            return self._stream(key, "ag-ui", run, cursor=cursor or query.get("offset"), alias=query["runId"])
        async with self._runtime.node.room(key) as room:
            return json_response(await room.read(lambda core: dumps(hydration(core.state, core.name)), needs.branch))

    async def _ag_ui_cancel(self, request: Request) -> Response:
        cancel = parse(await read_body(request), _Cancel, "request body")
        _, run = read_ticket(cancel.run_id or "", cancel.thread_id)
        return await self._stop(request, cancel.thread_id, run or None)

    # Operations

    async def _health(self, _: Request) -> Response:
        process = self._runtime.node.process
        status = "ok" if process.store.reachable else "store unreachable"
        if process.closing:
            status = "closing"
        return json_response(dumps({"status": status}), 200 if status == "ok" else 503)

    async def _metrics(self, request: Request) -> Response:
        for agent in self._runtime.agents.values():
            access = Access(agent=agent.name, conversation="", action="metrics", request=request)
            await self._guard.identify(agent.authorize or self._authorize, access)
        return Response(self._runtime.metrics.exposition(), media_type="text/plain; version=0.0.4")

    # Shared steps

    def _agent(self, connection: HTTPConnection) -> Definition:
        name = connection.path_params["agent"]
        agent = self._runtime.agents.get(name)
        if agent is None:
            raise HTTPException(
                404, f"There is no agent named {name[:64]!r}. Clients kebab-case the name they are given."
            )
        return agent

    async def _admit(
        self, connection: HTTPConnection, action: Action, conversation: str | None = None, vocabulary: str | None = None
    ) -> tuple[Key, Any]:
        agent = self._agent(connection)
        name = check_id(
            connection.path_params["conversation"] if conversation is None else conversation, "conversation name"
        )
        access = Access(agent=agent.name, conversation=name, action=action, request=connection)
        caller = await self._guard.identify(agent.authorize or self._authorize, access)
        if vocabulary not in (None, agent.policy.codec.name):
            raise HTTPException(400, wrong_vocabulary(agent.policy.codec.name, str(vocabulary)))
        if self._runtime.node.process.closing:
            raise ShuttingDown
        if action in ("connect", "send") and self._viewers >= self._max_viewers:
            raise _crowded(self._max_viewers)
        return (agent.name, name), caller

    async def _send(
        self, request: Request, conversation: str, input: Submit | Respond, dialect: Literal["ai-sdk", "ag-ui"]
    ) -> Responder:
        key, caller = await self._admit(request, "send", conversation, dialect)
        async with self._runtime.node.room(key) as room:
            receipt = await room.ask(replace(input, caller=caller))
            holds = held_by_asker(room.core.state, input, receipt)
        if receipt.refusal:
            raise HTTPException(_STATUS.get(receipt.refusal, 409), receipt.reason)
        return self._stream(key, dialect, receipt.request, holds=holds, alias=input.request)

    async def _stop(self, request: Request, conversation: str | None, run: str | None) -> Response:
        key, _ = await self._admit(request, "stop", conversation)
        async with self._runtime.node.room(key) as room:
            await room.ask(Stop(new_id(), run))
        return Response(status_code=204)

    def _stream(
        self,
        key: Key,
        dialect: Literal["ai-sdk", "ag-ui"],
        run: str | None,
        *,
        holds: Holds = "unknown",
        cursor: str | None = None,
        alias: str | None = None,
    ) -> Responder:
        opened = partial(StreamOpened, dialect=dialect, request=run, holds=holds, cursor=cursor, alias=alias)
        return partial(self._view, key, partial(serve_stream, opened=opened, keep_alive=self._keep_alive))

    async def _view(
        self, key: Key, serve: Callable[..., Awaitable[None]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        if self._viewers >= self._max_viewers:
            raise _crowded(self._max_viewers)
        self._viewers += 1
        try:
            async with self._runtime.node.room(key) as room:
                await serve(room, scope=scope, receive=receive, send=send)
        finally:
            self._viewers -= 1


def _crowded(limit: int) -> HTTPException:
    return HTTPException(503, f"This server is at its limit of {limit} connections. Try again.", {"retry-after": "1"})


async def read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"A request body is limited to {MAX_MESSAGE_BYTES} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_MESSAGE_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_MESSAGE_BYTES:
            raise too_large
    return bytes(body)
