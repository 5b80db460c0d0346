"""Hears an asyncio host's shutdown signal.

Uvicorn ends the lifespan only once every response has ended, and a streaming reply can last for minutes. The handover
must begin at the signal, and it is what ends those responses.
"""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from perdure.storage.loops import asyncio_loop


@contextmanager
def on_shutdown_signal(hand_over: Callable[..., Coroutine[Any, Any, None]]) -> Iterator[None]:
    """Hand over when a signal that the host handles arrives, and at once at a second. The host's handler still runs."""
    loop = asyncio_loop() if threading.current_thread() is threading.main_thread() else None
    hosts = _host_handlers() if loop else {}
    handovers: list[Future[None]] = []

    def both(number: int, frame: object) -> None:
        assert loop
        is_first = not handovers
        handover = asyncio.run_coroutine_threadsafe(hand_over(at_once=not is_first), loop)
        handovers.append(handover)
        if is_first:
            hosts[number](number, frame)
        else:  # a host may exit on the spot at a second signal
            handover.add_done_callback(lambda _: hosts[number](number, frame))

    for number in hosts:
        signal.signal(number, both)
    try:
        yield
    finally:
        for number, handler in hosts.items():
            signal.signal(number, handler)


def _host_handlers() -> dict[int, Any]:
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    return {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) and handler is not signal.default_int_handler
    }
