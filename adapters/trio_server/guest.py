"""A stock asyncio event loop that runs in trio's thread, in the gaps between trio's tasks.

A loop in a second thread would starve whenever the other one is busy. So each time trio has polled for I/O, this one
runs until it would block, or has had its slice of time. Trio then waits in its place, on the selector's descriptor and
for its next timer.

A message passes through some ten tasks before its model is called. If each hand-over waited for all other I/O, a busy
node would be late by ten times its round. So each loop follows up what it has begun before anything new is taken in.

It is stepped from an instrument, and not from a task, so that no trio task is current while asyncio code runs. Trio
code that strays in then fails with an error of its own, where it would otherwise corrupt the stepping task.
"""

import asyncio
import math
import selectors
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

import sniffio
import trio

SLICE_SECONDS = 0.002
"""A busy loop lets trio run after this long."""
LONG_SLICE_SECONDS = 0.001
"""After a slice of this length, trio is likely to have work of its own."""
ROUNDS = 6
"""How many rounds in a row either loop gets, for its tasks to hand work on to each other."""
FOLLOW_UP_SECONDS = 0.02
"""Those rounds end sooner if they take this long."""


class _Selector(selectors.DefaultSelector):
    """Stops its loop, where another would block."""

    loop: asyncio.AbstractEventLoop
    slice_end = 0.0
    rounds_without_a_poll = 0
    due = -math.inf
    """When the loop must run again, even if no descriptor is ready."""

    def is_due(self) -> bool:
        return monotonic() >= self.due

    def has_work(self) -> bool:
        return self.is_due() or bool(super().select(0))

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        now = monotonic()
        may_follow_up = self.rounds_without_a_poll and now < self.slice_end + FOLLOW_UP_SECONDS
        if timeout == 0 and may_follow_up:
            self.rounds_without_a_poll -= 1
            return []
        self.rounds_without_a_poll = ROUNDS
        takes_more_in = timeout != 0 or now < self.slice_end
        ready = super().select(0) if takes_more_in else []
        if not ready and timeout != 0:
            self.due = math.inf if timeout is None else now + timeout
            self.loop.stop()
        elif now >= self.slice_end:
            self.due = now
            self.loop.stop()
        return ready


class Guest(trio.abc.Instrument):
    def __init__(self) -> None:
        self._selector = _Selector()
        self.loop = asyncio.SelectorEventLoop(self._selector)
        self._selector.loop = self.loop
        self._alarm = trio.CancelScope()
        self._resting = trio.lowlevel.ParkingLot()
        self._rounds_for_trio = 0
        self._stepped_at = -math.inf
        self._clock_offset = trio.current_time() - monotonic()

    def wake(self) -> None:
        """Trio code calls this after it has given the loop something to do."""
        self._selector.due = -math.inf
        self._resting.unpark()

    def after_io_wait(self, timeout: float) -> None:
        selector = self._selector
        if self._rounds_for_trio and monotonic() < self._stepped_at + FOLLOW_UP_SECONDS:
            self._rounds_for_trio -= 1
            return
        if not selector.has_work():
            return
        began = monotonic()
        selector.slice_end = began + SLICE_SECONDS
        selector.rounds_without_a_poll = 0
        sniffio.thread_local.name = "asyncio"
        try:
            self.loop.run_forever()
        except (SystemExit, KeyboardInterrupt):  # a task raised it, and whoever awaits that task gets it too
            selector.due = -math.inf
        finally:
            sniffio.thread_local.name = "trio"
        self._stepped_at = monotonic()
        self._rounds_for_trio = ROUNDS if self._stepped_at - began > LONG_SLICE_SECONDS else 0
        # The alarm is moved before trio looks at its deadlines. So it ends trio's polls, and hardly ever has to ring.
        if selector.is_due():
            self._alarm.deadline = math.inf
            self._resting.unpark()
        else:
            self._alarm.deadline = selector.due + self._clock_offset

    async def wait_in_its_place(self) -> None:
        """These two tasks do nothing but end trio's poll, after which the loop is stepped."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._wait_until_due)
            descriptor = self._selector.fileno()
            while True:
                await trio.lowlevel.wait_readable(descriptor)

    async def _wait_until_due(self) -> None:
        while True:
            with trio.CancelScope(deadline=self._selector.due + self._clock_offset) as self._alarm:
                while True:
                    await (trio.lowlevel.checkpoint() if self._selector.is_due() else self._resting.park())


@asynccontextmanager
async def open_guest() -> AsyncIterator[Guest]:
    """The loop runs until the block has ended, even if that is cancelled, so that its tasks can wind up."""
    guest = Guest()
    running = trio.CancelScope(shield=True)

    async def run() -> None:
        with running:
            await guest.wait_in_its_place()

    trio.lowlevel.add_instrument(guest)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            try:
                yield guest
            finally:
                running.cancel()
    finally:
        trio.lowlevel.remove_instrument(guest)
        guest.loop.close()
