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
def on_shutdown_signal(act: Callable[[], Coroutine[Any, Any, None]]) -> Iterator[None]:
    """Run `act` on the event loop when a signal that the host handles arrives. The host's handler still runs."""
    loop = asyncio_loop() if threading.current_thread() is threading.main_thread() else None
    hosts: dict[int, Any] = {
        number: handler
        for number in (signal.SIGTERM, signal.SIGINT)
        if loop and callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler
    }

    acting: list[Future[None]] = []

    def both(number: int, frame: object) -> None:
        assert loop
        acting.append(asyncio.run_coroutine_threadsafe(act(), loop))
        hosts[number](number, frame)

    for number in hosts:
        signal.signal(number, both)
    try:
        yield
    finally:
        for number, handler in hosts.items():
            signal.signal(number, handler)
        for future in acting:
            future.cancel()  # the end of the lifespan takes the handover from here
