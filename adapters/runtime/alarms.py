"""Every conversation's timer, in one task."""

import heapq
import math
from collections.abc import Callable
from typing import NoReturn

import anyio

from perdure.storage import Key

SPARE_TIMES = 100


class Alarms:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._set: dict[Key, float] = {}
        self._heap: list[tuple[float, Key]] = []
        """It also holds times that have been replaced or cancelled. They are passed over when they come up."""
        self._sleep = anyio.CancelScope()
        """Its deadline is the first alarm. Moving that does not wake the task."""

    def set(self, key: Key, at: float) -> None:
        """This replaces the conversation's earlier alarm."""
        self._set[key] = at
        is_first = not self._heap or at < self._heap[0][0]
        heapq.heappush(self._heap, (at, key))
        if is_first:
            self._sleep.deadline = self._first_deadline()
        self._sweep()

    def cancel(self, key: Key) -> None:
        self._set.pop(key, None)
        self._sweep()

    def _sweep(self) -> None:
        """Rebuild the heap once most of its times no longer count. They could be months from coming up."""
        if len(self._heap) > 2 * len(self._set) + SPARE_TIMES:
            self._heap[:] = sorted((at, key) for key, at in self._set.items())

    def _first_deadline(self) -> float:
        return anyio.current_time() + (self._heap[0][0] - self._now()) if self._heap else math.inf

    async def run(self, ring: Callable[[Key, float], None]) -> NoReturn:
        heap = self._heap
        never = anyio.Event()
        while True:
            with anyio.CancelScope(deadline=self._first_deadline()) as self._sleep:
                await never.wait()
            now = self._now()
            while heap and heap[0][0] <= now:
                at, key = heapq.heappop(heap)
                if self._set.get(key) == at:
                    del self._set[key]
                    ring(key, now)
