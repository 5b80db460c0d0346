"""Every conversation's timer, in one task."""

import heapq
from collections.abc import Callable
from typing import NoReturn

import anyio

from perdure.storage import Key


class Alarms:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._set: dict[Key, float] = {}
        self._heap: list[tuple[float, Key]] = []
        """It also holds times that have been replaced. They are passed over when they come up."""
        self._earlier = anyio.Event()

    def set(self, key: Key, at: float) -> None:
        """This replaces the conversation's earlier alarm."""
        self._set[key] = at
        if not self._heap or at < self._heap[0][0]:
            self._earlier.set()
        heapq.heappush(self._heap, (at, key))

    async def run(self, ring: Callable[[Key, float], None]) -> NoReturn:
        heap = self._heap
        while True:
            self._earlier = anyio.Event()
            with anyio.move_on_after(heap[0][0] - self._now() if heap else None):
                await self._earlier.wait()
            now = self._now()
            while heap and heap[0][0] <= now:
                at, key = heapq.heappop(heap)
                if self._set.get(key) == at:
                    del self._set[key]
                    ring(key, now)
