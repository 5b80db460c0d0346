"""How thousands of streams on one event loop share their wake-ups, which cost more than their tokens do."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

import anyio
from anyio.lowlevel import RunVar

SLOTS_PER_SECOND = 250
REST_PER_STREAM = 250e-6
MIN_REST = 0.004
MAX_REST = 0.05


def rest_for(streams: int) -> float:
    """Seconds for which tokens gather after a batch from this many streams. On an idle node no token waits."""
    return min(MAX_REST, max(MIN_REST, REST_PER_STREAM * streams))


class Sweeps:
    """Tells one loop's committers that the providers' sockets have been read, and about how many streams flow.

    Those tokens have gathered in the kernel already, so they should not wait a second time.
    """

    def __init__(self) -> None:
        self.listeners: list[Callable[[int], None]] = []

    @staticmethod
    def current() -> "Sweeps":
        sweeps = _sweeps.get(None)
        if sweeps is None:
            sweeps = Sweeps()
            _sweeps.set(sweeps)
        return sweeps

    def announce(self, streams: int) -> None:
        for listener in self.listeners:
            listener(streams)


class _Event(Protocol):
    def set(self) -> None: ...

    def wait(self) -> Awaitable[object]: ...


class _Futures:
    """As much of `asyncio.Event` as a slot needs, at half the cost."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters: list[asyncio.Future[None]] = []

    def set(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def wait(self) -> Awaitable[None]:
        waiter: asyncio.Future[None] = asyncio.Future(loop=self._loop)
        self._waiters.append(waiter)
        return waiter


def _native_event() -> Callable[[], _Event]:
    """Going through anyio's event would add a tenth to the cost of each token."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return _Futures
    import trio

    return trio.Event


class Pacer:
    """Sleeping that is cheap enough to do once for each token.

    Deadlines are rounded up to a slot. The first sleeper of a slot holds its only timer, and the others wait for it.
    """

    def __init__(self) -> None:
        self._slots: dict[int, _Event] = {}
        self._new_event = _native_event()
        self._now = -float("inf")

    @staticmethod
    def current() -> "Pacer":
        pacer = _pacer.get(None)
        if pacer is None:
            pacer = Pacer()
            _pacer.set(pacer)
        return pacer

    async def reach(self, deadline: float) -> float:
        """Wait until `deadline` on `anyio.current_time()`, or one slot longer, and return a time that has come.

        A deadline that has passed may return with no checkpoint.
        """
        slot = int(deadline * SLOTS_PER_SECOND // 1) + 1
        # The holder of the timer also wakes the others when it is cancelled. One of them then takes its place.
        while self._now < deadline:
            woken = self._slots.get(slot)
            if woken is not None:
                await woken.wait()
                continue
            self._now = anyio.current_time()
            if self._now < deadline:
                woken = self._new_event()
                self._slots[slot] = woken
                try:
                    await anyio.sleep_until(slot / SLOTS_PER_SECOND)
                    self._now = max(anyio.current_time(), deadline)
                finally:
                    del self._slots[slot]
                    woken.set()
        return self._now


_pacer: RunVar[Pacer] = RunVar("pacer")
_sweeps: RunVar[Sweeps] = RunVar("sweeps")
