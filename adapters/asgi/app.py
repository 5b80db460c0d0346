"""The ASGI app."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from perdure.adapters.agent import Agent
from perdure.adapters.asgi.access import Guard
from perdure.adapters.asgi.conversations import ConversationRoutes
from perdure.adapters.asgi.door import Door
from perdure.adapters.asgi.http import json_response
from perdure.adapters.asgi.intake import STORE_DOWN, RunningTurns, try_again
from perdure.adapters.asgi.routes import Routes
from perdure.adapters.asgi.signals import on_shutdown_signal
from perdure.adapters.asgi.viewers import StreamInterrupted
from perdure.adapters.chat import Refused
from perdure.adapters.hooks import Access, Hook
from perdure.adapters.runtime.process import ShuttingDown
from perdure.adapters.runtime.runtime import DEFAULT_STORE, OpenStore, Runtime
from perdure.adapters.tools import check_function
from perdure.core.policy import check_count, check_seconds
from perdure.core.text import dumps
from perdure.core.wire.checks import BadRequest
from perdure.storage import StoreUnavailable

_STATUS = {"busy": 409, "full": 429, "invalid": 400, "forbidden": 403}
_NOT_STARTED = (
    "Perdure's runtime is not running. A host does not start an app that is mounted in it: "
    "pass lifespan=app.lifespan to FastAPI or Starlette."
)


class App:
    """Serves agents over WebSocket and HTTP. See `docs/embedding.md`."""

    def __init__(
        self,
        agents: Agent | Sequence[Agent],
        store: str | OpenStore = DEFAULT_STORE,
        *,
        user: Hook[HTTPConnection, str | None] | None = None,
        authorize: Hook[Access, Any] | None = None,
        open: bool = False,
        origins: Collection[str] = (),
        hosts: Collection[str] | None = None,
        max_connections: int = 20_000,
        max_turns: int = 2_000,
        max_turns_per_caller: int = 100,
        keep_alive: float = 15.0,
        grace: float = 25.0,
        lease: float = 10.0,
        retention: float = 600.0,
        idle: float = 30.0,
    ) -> None:
        check_function("user", user)
        check_function("authorize", authorize)
        check_count("max_connections", max_connections)
        check_count("max_turns", max_turns)
        check_count("max_turns_per_caller", max_turns_per_caller)
        check_seconds("keep_alive", keep_alive)
        if isinstance(origins, str) or isinstance(hosts, str):
            raise TypeError("origins= and hosts= take a list of names, not one string.")
        self.runtime = Runtime(agents, store, grace=grace, lease=lease, retention=retention, idle=idle)
        self.keep_alive = keep_alive
        known = None if hosts is None else {host.lower() for host in hosts}
        self._guard = Guard({origin.lower().rstrip("/") for origin in origins}, known, open)
        door = Door(self.runtime, self._guard, authorize, user)
        turns = RunningTurns(self.runtime, max_turns, max_turns_per_caller)
        routes = Routes(door, turns, max_connections, keep_alive).table() + ConversationRoutes(door).table()
        self.router = Router(routes, redirect_slashes=False, default=_not_found, lifespan=self.lifespan)
        # The guard has refused every other origin by the time this runs.
        self._cors = CORSMiddleware(
            self._answer, allow_origin_regex=".*", allow_credentials=True, allow_methods=["*"], allow_headers=["*"]
        )

    @asynccontextmanager
    async def lifespan(self, _host: object = None) -> AsyncIterator[None]:
        """Runs the runtime. Pass it to the FastAPI or Starlette app that mounts this one."""
        async with self.runtime:
            with on_shutdown_signal(self.runtime.hand_over):
                yield
                await self.runtime.hand_over()  # here, so that a second signal is still heard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.router(scope, receive, send)
            return
        try:
            self._guard.check(HTTPConnection(scope))
        except HTTPException as refusal:
            await _refuse(refusal, scope, receive, send)
        else:
            # A host's exception handlers would answer in place of ours, and without our CORS headers.
            own = {name: value for name, value in scope.items() if name != "starlette.exception_handlers"}
            await self._cors({"app": self} | own, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not self.runtime.running:
                raise HTTPException(503, _NOT_STARTED)
            await self.router(scope, receive, send)
        except HTTPException as refusal:
            await _refuse(refusal, scope, receive, send)
        except Refused as refusal:
            await _refuse(HTTPException(_STATUS.get(refusal.kind or "", 409), str(refusal)), scope, receive, send)
        except BadRequest as error:
            await _refuse(HTTPException(400, str(error)), scope, receive, send)
        except StoreUnavailable:
            await _refuse(try_again(STORE_DOWN), scope, receive, send)
        except ShuttingDown:
            await _refuse(try_again("This server is shutting down."), scope, receive, send)
        except ClientDisconnect:
            pass
        except StreamInterrupted:
            # ASGI has no abort, and Starlette's `BaseHTTPMiddleware` ends the body cleanly when an app raises. This is
            # the one message that it passes on in place of that end, and no server takes it once a body has begun.
            with suppress(Exception):
                await send({"type": "http.response.pathsend", "path": ""})
            raise


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(404, "There is no such route. An agent's WebSocket is at /agents/{agent}/{conversation}.")


async def _refuse(refusal: HTTPException, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket" and "websocket.http.response" not in (scope.get("extensions") or {}):
        await send({"type": "websocket.close", "code": 1008})
        return
    response = json_response(dumps({"error": refusal.detail}), refusal.status_code)
    response.headers.update(refusal.headers or {})
    await response(scope, receive, send)
