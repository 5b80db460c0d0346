"""A stock asyncio event loop that runs in trio's thread, in the gaps between trio's tasks.

The server runs an asyncio app on one, and the Postgres store runs asyncpg on one if its caller is on trio.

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
from contextlib import suppress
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
    """The loop runs until it is closed, even if its user is cancelled, so that its tasks can wind up."""

    def __init__(self) -> None:
        self._selector = _Selector()
        self.loop = asyncio.SelectorEventLoop(self._selector)
        self._selector.loop = self.loop
        self._alarm = trio.CancelScope()
        self._resting = trio.lowlevel.ParkingLot()
        self._rounds_for_trio = 0
        self._stepped_at = -math.inf
        trio.lowlevel.add_instrument(self)
        trio.lowlevel.spawn_system_task(self._wait_until_due)
        trio.lowlevel.spawn_system_task(self._wait_until_readable)

    def close(self) -> None:
        trio.lowlevel.remove_instrument(self)
        trio.lowlevel.notify_closing(self._selector.fileno())
        self._alarm.cancel()
        self.loop.close()

    def wake(self) -> None:
        """Trio code calls this after it has given the loop something to do."""
        self._selector.due = -math.inf
        self._resting.unpark()

    def after_io_wait(self, timeout: float) -> None:
        if self._rounds_for_trio and monotonic() < self._stepped_at + FOLLOW_UP_SECONDS:
            self._rounds_for_trio -= 1
        elif self._selector.has_work():
            self.step()

    @trio.lowlevel.enable_ki_protection
    def step(self) -> None:
        """Give the loop its slice now. A trio task may call this only if no user's code runs on the loop."""
        selector = self._selector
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
            self._alarm.deadline = self._deadline()

    def _deadline(self) -> float:
        """When the loop is due, on trio's clock. That may jump, as a test's does."""
        return trio.current_time() + (self._selector.due - monotonic())

    # These two tasks do nothing but end trio's poll, after which the loop is stepped.

    async def _wait_until_readable(self) -> None:
        with suppress(trio.ClosedResourceError):
            while not self.loop.is_closed():
                await trio.lowlevel.wait_readable(self._selector.fileno())

    async def _wait_until_due(self) -> None:
        while not self.loop.is_closed():
            with trio.CancelScope(deadline=self._deadline()) as self._alarm:
                while True:
                    await (trio.lowlevel.checkpoint() if self._selector.is_due() else self._resting.park())
