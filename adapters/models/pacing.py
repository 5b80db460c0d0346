"""Sleeping that is cheap enough to do once per token in thousands of streams.

A timer costs more than the rest of a token's way to the client. So deadlines are rounded up to a slot, the first
sleeper of a slot holds its only timer, and the others wait for that one.
"""

import anyio
from anyio.lowlevel import RunVar

SLOTS_PER_SECOND = 250


class Pacer:
    """The sleepers of one event loop."""

    def __init__(self) -> None:
        self._slots: dict[int, anyio.Event] = {}
        self._now = -float("inf")

    @staticmethod
    def current() -> "Pacer":
        pacer = _pacer.get(None)
        if pacer is None:
            _pacer.set(pacer := Pacer())
        return pacer

    async def reach(self, deadline: float) -> float:
        """Wait until `deadline` on `anyio.current_time()`, or one slot longer, and return a time that has come.

        A deadline that has passed may return with no checkpoint.
        """
        slot = int(deadline * SLOTS_PER_SECOND // 1) + 1
        # The holder of the timer also wakes the others when it is cancelled. One of them then takes its place.
        while self._now < deadline:
            if (woken := self._slots.get(slot)) is not None:
                await woken.wait()
                continue
            self._now = anyio.current_time()
            if self._now < deadline:
                self._slots[slot] = woken = anyio.Event()
                try:
                    await anyio.sleep_until(slot / SLOTS_PER_SECOND)
                    self._now = max(anyio.current_time(), deadline)
                finally:
                    del self._slots[slot]
                    woken.set()
        return self._now


_pacer: RunVar[Pacer] = RunVar("pacer")
