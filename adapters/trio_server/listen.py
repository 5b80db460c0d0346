"""Accepts connections until a signal says to hand over."""

import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

import anyio
import trio

from perdure.adapters.asgi.app import App
from perdure.adapters.collector import collect_seldom
from perdure.adapters.telemetry import log, log_exception
from perdure.adapters.trio_server.bridge import Bridge, Loop, open_bridge
from perdure.adapters.trio_server.http import serve_connection
from perdure.adapters.trio_server.link import Link

WARM_SECONDS = 5.0
GOODBYE_SECONDS = 1.0


async def serve(app: App, listen: Callable[[], socket.socket], loop: Loop) -> None:
    """Run the app. `listen` is called once the store is open and the SDKs are in, so no client waits on an import."""
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with open_bridge(loop) as bridge, trio.open_nursery() as nursery:
            server = _Server(app, bridge, listen)
            nursery.start_soon(server.obey, signals, nursery)
            await bridge.to_app(server.run)
            nursery.cancel_scope.cancel()


class _Server:
    """`run` and `_hurry` are on the app's loop. The rest is on trio."""

    def __init__(self, app: App, bridge: Bridge, listen: Callable[[], socket.socket]) -> None:
        self._runtime = app.runtime
        self._app = app
        self._bridge = bridge
        self._listen = listen
        self._connections: set[Link] = set()
        self._stopping = trio.Event()

    async def run(self) -> None:
        async with self._runtime.in_this_task():
            with anyio.move_on_after(WARM_SECONDS):
                await self._runtime.node.process.warmed()
            await self._bridge.to_server(self._accept_until_stopped)

    async def obey(self, signals: AsyncIterator[int], nursery: trio.Nursery) -> None:
        async for _ in signals:
            if not self._runtime.running:
                nursery.cancel_scope.cancel()  # there is nothing to hand over, and a lifespan may be hanging
            elif self._stopping.is_set():
                log(logging.INFO, "handing over at once")
                nursery.start_soon(self._bridge.to_app, self._hurry)
            else:
                self._stopping.set()

    async def _hurry(self) -> None:
        if self._runtime.running:
            await self._runtime.hand_over(at_once=True)

    async def _accept_until_stopped(self) -> None:
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(self._listen()))
        collect_seldom()
        async with trio.open_nursery() as handlers:
            async with trio.open_nursery() as accepting:
                accept = partial(trio.serve_listeners, handler_nursery=handlers)
                accepting.start_soon(accept, self._contained, [listener])
                await self._stopping.wait()
                accepting.cancel_scope.cancel()
            log(logging.INFO, "handing over")
            await self._bridge.to_app(self._runtime.hand_over)
            with trio.move_on_after(GOODBYE_SECONDS):
                while any(link.backlog for link in self._connections) or self._runtime.node.watched:
                    await trio.sleep(0.005)
            handlers.cancel_scope.cancel()

    async def _contained(self, stream: trio.SocketStream) -> None:
        """Whatever goes wrong with one connection ends with it."""
        try:
            async with trio.open_nursery() as nursery:
                link = Link(stream, nursery)
                self._connections.add(link)
                try:
                    with suppress(OSError):  # it was reset before we could ask its address
                        client = stream.socket.getpeername()[:2]
                        server = stream.socket.getsockname()[:2]
                        await serve_connection(self._app, self._bridge, link, client, server, self._app.keep_alive)
                    await link.aclose()
                finally:
                    link.abort()
                    self._connections.remove(link)
        except Exception as error:
            log_exception("connection failed", error)
