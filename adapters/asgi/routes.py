"""The routes. Each one authorises, turns the request into an input or a viewer, and leaves the rest to the core."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Literal, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from perdure.adapters.asgi.door import Door, Visit
from perdure.adapters.asgi.http import count_in, json_response, not_found, read_body
from perdure.adapters.asgi.intake import SMALL_BYTES, RunningTurns, Upload, Uploads, try_again
from perdure.adapters.asgi.viewers import serve_socket, serve_stream
from perdure.adapters.chat import ask_as, check_admitted, new_id, read_as
from perdure.adapters.hooks import Action
from perdure.adapters.tracing import otel
from perdure.core import Conversation, needs
from perdure.core.events import Holds, SocketOpened, StreamOpened
from perdure.core.inputs import Respond, Stop, Submit
from perdure.core.state.pages import Page
from perdure.core.text import dumps
from perdure.core.viewers.hydration import hydration
from perdure.core.viewers.replay import held_by_asker
from perdure.core.viewers.standing import standing
from perdure.core.viewers.tabs import for_a_new_page, may_lend_to_a_newcomer
from perdure.core.wire.ag_ui import ag_ui_request, read_ticket, thread_named
from perdure.core.wire.ai_sdk import ai_sdk_request, chat_named
from perdure.core.wire.checks import check_id, parse
from perdure.core.wire.cloudflare import wrong_vocabulary
from perdure.core.wire.sse import run_error

T = TypeVar("T")
Responder: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]


class _Cancel(Struct, rename="camel"):
    thread_id: str
    run_id: str | None = None


class Routes:
    def __init__(self, door: Door, turns: RunningTurns, max_viewers: int, keep_alive: float) -> None:
        self._turns = turns
        self._uploads = Uploads(door.runtime)
        self._door = door
        self._runtime = door.runtime
        self._max_viewers = max_viewers
        self._keep_alive = keep_alive
        self._viewers = 0

    def table(self) -> list[BaseRoute]:
        return [
            WebSocketRoute("/agents/{agent}/{conversation:path}", self._socket),
            Route("/agents/{agent}/{conversation:path}/get-messages", self._messages),
            Route("/api/{agent}/chat", self._ai_sdk_send, methods=["POST"]),
            Route("/api/{agent}/chat/{conversation:path}/state", self._ai_sdk_state),
            Route("/api/{agent}/chat/{conversation:path}/stream", self._ai_sdk_resume),
            Route("/api/{agent}/chat/{conversation:path}/stop", self._ai_sdk_stop, methods=["POST"]),
            Route("/api/{agent}/ag-ui", self._ag_ui, methods=["GET", "POST"]),
            Route("/api/{agent}/ag-ui/cancel", self._ag_ui_cancel, methods=["POST"]),
            Route("/healthz", self._health),
            Route("/metrics", self._metrics),
        ]

    # Cloudflare Agents

    async def _socket(self, socket: WebSocket) -> None:
        visit = await self._admit(socket, "connect")
        query = socket.query_params
        # Cloudflare's client, which reads AI SDK chunks, is the one that sends `_pk`.
        vocabulary = query.get("vocabulary", "ai-sdk" if "_pk" in query else None)
        tab = _tab_in(socket, "_pk") or _tab_in(socket, "tab")
        opened = partial(
            SocketOpened,
            caller=visit.caller,
            vocabulary=vocabulary,
            user=visit.user,
            tab=tab,
            limit=count_in(socket, "limit"),
        )
        await socket.receive()
        serve = partial(serve_socket, opened=opened, taking=partial(self._taking_frame, visit))
        await self._view(visit, serve, socket.scope, socket.receive, socket.send)

    @asynccontextmanager
    async def _taking_frame(self, visit: Visit, size: int, sends: bool) -> AsyncIterator[None]:
        if size <= SMALL_BYTES and not sends:  # such as a stop, or the acceptance of a stream
            yield
            return
        with self._uploads.holding() as upload, self._turns.sending(visit) if sends else nullcontext():
            upload.add(size)
            async with self._uploads.storing(upload):
                yield

    async def _messages(self, request: Request) -> Response:
        visit = await self._admit(request, "read")
        page = Page(request.query_params.get("before"), count_in(request, "limit"))

        def look(core: Conversation) -> list[bytes]:
            return for_a_new_page(core.state, page.read(core.state))

        with not_found():
            bodies = await self._read(visit, look, partial(needs.page, wanted=page))
        return json_response(b"[%b]" % b",".join(bodies))

    # The AI SDK

    async def _ai_sdk_send(self, request: Request) -> Responder:
        id = new_id()
        self._door.agent(request)
        run = check_id(request.headers.get("idempotency-key", id), "Idempotency-Key")
        with self._uploads.holding() as upload:
            body = await read_body(request, upload)
            visit = await self._admit(request, "send", chat_named(body), "ai-sdk")
            async with self._uploads.storing(upload):
                _, input = ai_sdk_request(body, id, run, None, over_http=True)
                return await self._send(request, visit, input, "ai-sdk")

    async def _ai_sdk_state(self, request: Request) -> Response:
        visit = await self._admit(request, "read", vocabulary="ai-sdk")
        page = Page(request.query_params.get("before"), count_in(request, "limit"))
        need = partial(needs.page, wanted=page)
        with not_found():
            return json_response(await self._read(visit, lambda core: standing(core.state, page), need))

    async def _ai_sdk_resume(self, request: Request) -> Responder:
        visit = await self._admit(request, "read", vocabulary="ai-sdk")
        run = _named_run(request) or await self._read(visit, Conversation.resumable)
        if not run:
            return Response(status_code=204)
        tab = _tab_in(request, "tab")
        return self._stream(visit, "ai-sdk", run, tab=tab, may_answer=await self._may_answer(request, visit, run))

    async def _ai_sdk_stop(self, request: Request) -> Response:
        return await self._stop(request, None, _named_run(request))

    # AG-UI

    async def _ag_ui(self, request: Request) -> Responder:
        self._door.agent(request)
        cursor = request.headers.get("last-event-id")
        if request.method != "POST":
            return await self._ag_ui_read(request, cursor)
        with self._uploads.holding() as upload:
            return await self._ag_ui_post(request, await read_body(request, upload), upload, cursor)

    async def _ag_ui_post(self, request: Request, body: bytes, upload: Upload, cursor: str | None) -> Responder:
        speaks = self._door.agent(request).policy.codec.name
        tanstack = "x-run-id" in request.headers
        thread = thread_named(body)
        if speaks != "ag-ui" and tanstack:  # TanStack shows no error response's body
            await self._admit(request, "send", thread)
            return Response(run_error(wrong_vocabulary(speaks, "ag-ui")), media_type="text/event-stream")
        visit = await self._admit(request, "send" if cursor is None else "read", thread, "ag-ui")
        async with self._uploads.storing(upload):
            _, input = ag_ui_request(body, new_id(), None, tanstack=tanstack)
            if cursor is None:
                return await self._send(request, visit, input, "ag-ui")
        run = input.request
        may_answer = await self._may_answer(request, visit, run)
        return self._stream(visit, "ag-ui", run, cursor=cursor, alias=run, tab=run, may_answer=may_answer)

    async def _ag_ui_read(self, request: Request, cursor: str | None) -> Responder:
        query = request.query_params
        named, run = read_ticket(query.get("runId", ""), query.get("threadId"))
        if named is None:
            raise HTTPException(400, "Name the conversation: add `threadId` to the query.")
        visit = await self._admit(request, "read", named, "ag-ui")
        if run:
            cursor = cursor or query.get("offset")
            may_answer = await self._may_answer(request, visit, run)
            return self._stream(visit, "ag-ui", run, cursor=cursor, alias=query["runId"], may_answer=may_answer)
        return json_response(
            await self._read(visit, lambda core: dumps(hydration(core.state, core.name)), needs.branch)
        )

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
        await self._door.to_metrics(request)
        return Response(self._runtime.metrics.exposition(), media_type="text/plain; version=0.0.4")

    # Shared steps

    async def _admit(
        self, connection: HTTPConnection, action: Action, conversation: str | None = None, vocabulary: str | None = None
    ) -> Visit:
        visit = await self._door.to_conversation(connection, action, conversation)
        speaks = self._door.agent(connection).policy.codec.name
        if vocabulary not in (None, speaks):
            raise HTTPException(400, wrong_vocabulary(speaks, str(vocabulary)))
        if action in ("connect", "send") and self._viewers >= self._max_viewers:
            raise _crowded(self._max_viewers)
        return visit

    async def _read(self, visit: Visit, look: Callable[[Conversation], T], need: needs.Need | None = None) -> T:
        async with self._runtime.node.room(visit.key) as room:
            return await read_as(visit.user, room, look, need)

    async def _send(
        self, request: Request, visit: Visit, input: Submit | Respond, dialect: Literal["ai-sdk", "ag-ui"]
    ) -> Responder:
        if isinstance(input, Submit):
            input = replace(input, trace=otel.current(request.headers.get("traceparent", "")))
        async with self._runtime.node.room(visit.key, trust_if_owned=isinstance(input, Submit)) as room:
            with self._turns.sending(visit) if isinstance(input, Submit) else nullcontext():
                receipt = await ask_as(visit.user, room, replace(input, caller=visit.caller))
            holds = held_by_asker(room.core.state, input, receipt)
        request_id = input.request
        return self._stream(visit, dialect, receipt.request, holds=holds, alias=request_id, tab=request_id, sent=True)

    async def _stop(self, request: Request, conversation: str | None, run: str | None) -> Response:
        visit = await self._admit(request, "stop", conversation)
        async with self._runtime.node.room(visit.key) as room:
            await ask_as(visit.user, room, Stop(new_id(), run))
        return Response(status_code=204)

    async def _may_answer(self, request: Request, visit: Visit, run: str | None) -> bool:
        """The app's hook may count sends, so it is asked only if a turn is unfinished or the run is unknown."""
        it_matters = await self._read(visit, lambda core: may_lend_to_a_newcomer(core.state, run))
        return not it_matters or await self._door.allows(request, "send", visit.key[1])

    def _stream(
        self,
        visit: Visit,
        dialect: Literal["ai-sdk", "ag-ui"],
        run: str | None,
        *,
        holds: Holds = "unknown",
        cursor: str | None = None,
        alias: str | None = None,
        tab: str | None = None,
        may_answer: bool = True,
        sent: bool = False,
    ) -> Responder:
        opened = partial(
            StreamOpened,
            dialect=dialect,
            request=run,
            holds=holds,
            cursor=cursor,
            alias=alias,
            user=visit.user,
            tab=tab,
            may_answer=may_answer,
        )
        serve = partial(serve_stream, opened=opened, keep_alive=self._keep_alive)
        return partial(self._view, visit, serve, sent=sent)

    async def _view(
        self,
        visit: Visit,
        serve: Callable[..., Awaitable[None]],
        scope: Scope,
        receive: Receive,
        send: Send,
        *,
        sent: bool = False,
    ) -> None:
        if self._viewers >= self._max_viewers:
            raise _crowded(self._max_viewers)
        self._viewers += 1
        try:
            async with self._runtime.node.room(visit.key, trust_if_owned=sent) as room:
                check_admitted(room.core.state, visit.user)  # the core would only close it, with no status
                await serve(room, scope=scope, receive=receive, send=send)
        finally:
            self._viewers -= 1


def _crowded(limit: int) -> HTTPException:
    return try_again(f"This server is at its limit of {limit} connections.")


def _named_run(request: Request) -> str | None:
    run = request.query_params.get("request")
    return None if run is None else check_id(run, "`request`")


def _tab_in(connection: HTTPConnection, name: str) -> str | None:
    tab = connection.query_params.get(name)
    return check_id(tab, f"`{name}`") if tab else None
