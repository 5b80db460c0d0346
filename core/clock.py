"""The time of the event that is being handled, and the conversation's one timer."""

from math import inf

from perdure.core.commands import WakeAt


class Clock:
    def __init__(self, now: float = 0.0) -> None:
        self.now = now
        self._alarm = inf
        self._moved = False

    def set(self, now: float) -> None:
        self.now = now

    def wake(self, time: float) -> None:
        """Ask for a `Tick` at this time or sooner."""
        if time < self._alarm:
            self._alarm = time
            self._moved = True

    def ring(self) -> None:
        """The `Tick` has come. Everyone who still needs one must ask again."""
        self._alarm = inf

    def end_event(self) -> WakeAt | None:
        if not self._moved:
            return None
        self._moved = False
        return WakeAt(self._alarm)
