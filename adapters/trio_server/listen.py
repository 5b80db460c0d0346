"""Accepts connections until a signal says to hand over."""

import gc
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

import trio

from perdure.adapters.asgi.app import App
from perdure.adapters.telemetry import log, log_exception
from perdure.adapters.trio_server.http import serve_connection
from perdure.adapters.trio_server.link import Link

WARM_SECONDS = 5.0
GOODBYE_SECONDS = 1.0


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=4096)


async def serve(app: App, listen: Callable[[], socket.socket]) -> None:
    """Run the app. `listen` is called once the store is open and the SDKs are in, so no client waits on an import."""
    connections: set[Link] = set()
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with app.runtime:
            with trio.move_on_after(WARM_SECONDS):
                await app.runtime.node.process.warmed()
            listener = trio.SocketListener(trio.socket.from_stdlib_socket(listen()))
            _calm_the_collector()
            async with trio.open_nursery() as handlers:
                async with trio.open_nursery() as accepting:
                    accept = partial(trio.serve_listeners, handler_nursery=handlers)
                    accepting.start_soon(accept, partial(_contained, app, connections), [listener])
                    await anext(signals)
                    accepting.cancel_scope.cancel()
                log(logging.INFO, "handing over")
                handlers.start_soon(_hurry_at_next_signal, app, signals)
                await app.runtime.hand_over()
                with trio.move_on_after(GOODBYE_SECONDS):
                    while any(link.backlog for link in connections) or app.runtime.node.watched:
                        await trio.sleep(0.005)
                handlers.cancel_scope.cancel()


async def _hurry_at_next_signal(app: App, signals: AsyncIterator[int]) -> None:
    await anext(signals)
    log(logging.INFO, "handing over at once")
    await app.runtime.hand_over(at_once=True)


def _calm_the_collector() -> None:
    """A group commit holds thousands of short-lived objects at once, which by default sets off collection after
    collection: a fifth of the CPU, and pauses that every viewer sees. What start-up loaded is never garbage."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


async def _contained(app: App, connections: set[Link], stream: trio.SocketStream) -> None:
    """Whatever goes wrong with one connection ends with it."""
    try:
        async with trio.open_nursery() as nursery:
            link = Link(stream, nursery)
            connections.add(link)
            try:
                with suppress(OSError):  # it was reset before we could ask its address
                    client, server = stream.socket.getpeername()[:2], stream.socket.getsockname()[:2]
                    await serve_connection(app, link, client, server, app.keep_alive)
                await link.aclose()
            finally:
                link.abort()
                connections.remove(link)
    except Exception as error:
        log_exception("connection failed", error)
