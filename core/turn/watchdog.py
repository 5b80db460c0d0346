"""Tells a silent attempt from one that is waiting for us. Only the attempt's own activity counts as life."""

from perdure.core.clock import Clock
from perdure.core.gate import Gate
from perdure.core.state.fold import State

RECHECK_SECONDS = 1.0
KEPT_ALIVE_SECONDS = 1800.0
"""How long a provider may send nothing but signs of life."""


class Watchdog:
    def __init__(self, state: State, gate: Gate, clock: Clock) -> None:
        self._state = state
        self._gate = gate
        self._clock = clock
        self._heard = clock.now
        self._had_output = clock.now
        self._own_head = 0
        """The log's head when the attempt was last heard."""

    def hear(self) -> None:
        self._heard = self._clock.now
        self._had_output = self._clock.now
        self._own_head = self._state.head

    def hear_keep_alive(self) -> None:
        if self._clock.now < self._had_output + KEPT_ALIVE_SECONDS:
            self._heard = self._clock.now

    def before_commit(self) -> None:
        """An attempt is not started, and not read from, while its rows wait for the store. That is no silence."""
        if self._gate.committed < self._own_head:
            self._heard = self._clock.now

    def has_stalled(self, patience: float, recheck: float) -> bool:
        """If it has not, ask for a `Tick` to look again, in `recheck` seconds at the latest."""
        now = self._clock.now
        deadline = self._heard + patience
        if now < deadline:
            self._clock.wake(min(deadline, now + recheck))
            return False
        if self._gate.committed < self._state.head:  # what it has produced is not reported until the store is free
            self._clock.wake(now + min(RECHECK_SECONDS, patience))
            return False
        return True
