"""When the owner gives a conversation up: because its process is shutting down, or because it is too old for it.

**A shutdown** should cost nothing, so the turn is handed over where nothing has to be done twice. Running tools and
deliveries always finish first. Given time, so does the response under way:

- A model's step ends with its response. The next owner runs the calls that it planned.
- A producer's step ends when the calls that its reply shows have their results, since only the producer itself can ask
  for them. They are started during the first half of the time, so that they have the rest to finish. A producer that
  shows no calls has no steps that we know of, and runs on.

**What only a newer node can do** is offered to the other nodes again and again: a foreign turn, an input that could not
be read, a debt of an unknown kind. A foreign turn that was under way is failed if none of them takes it.
"""

from msgspec import Struct

from perdure.core import commands as c
from perdure.core.clock import Clock
from perdure.core.events import Drain
from perdure.core.gate import Gate
from perdure.core.state.fold import State
from perdure.core.state.turn import Turn
from perdure.core.turn.lifecycle import Lifecycle

FOREIGN_KEPT = 0.5
"""How long a conversation with a foreign turn is kept after a claim, for an input that may be on its way."""
FOREIGN_LEFT = 2.0
FOREIGN_PATIENCE = 60.0
FOREIGN = "This reply was begun by another version of the agent or the server, and no node that can read it took it up."


class _Leaving(Struct, frozen=True):
    force: bool
    start_effects_until: float | None
    """None if the response under way is not waited for."""


class _Offered(Struct, frozen=True):
    """Since when the conversation has been left to others, with which turn, and how far its log had come."""

    turn: Turn | None
    since: float
    head: int


class Handover:
    def __init__(self, state: State, gate: Gate, clock: Clock, lifecycle: Lifecycle) -> None:
        self._state = state
        self._gate = gate
        self._clock = clock
        self._lifecycle = lifecycle
        self._leaving: _Leaving | None = None
        self._offered: _Offered | None = None
        self._acquired_at = 0.0
        self._refused_an_input = False

    @property
    def draining(self) -> bool:
        return self._leaving is not None

    @property
    def is_offering(self) -> bool:
        """Whether the turn under way is left to others. Only this object knows since when."""
        run = self._state.streaming
        return bool(run and self._offered and self._offered.turn is run.turn)

    def drain(self, event: Drain) -> None:
        halfway = None if event.until is None else (event.now + event.until) / 2
        self._leaving = _Leaving(event.force, halfway)

    def acquired(self) -> None:
        self._acquired_at = self._clock.now
        if self._offered and self._offered.head != self._state.head:
            self._offered = None  # another node has worked on the conversation since

    def could_not_read_an_input(self) -> None:
        self._refused_an_input = True

    def release(self) -> c.Release | None:
        """The command that gives the conversation up, if that is due."""
        if self._leaving:
            return self._shut_down(self._leaving)
        return self._offer() if self._needs_a_newer_node() else None

    # A shutdown

    def _shut_down(self, leaving: _Leaving) -> c.Release | None:
        if not leaving.force and self._has_work_to_finish(leaving):
            return None
        self._gate.revoke(c.SettleEffect)  # or the producer would begin its next request
        self._lifecycle.stop_working()
        return c.Release()

    def _has_work_to_finish(self, leaving: _Leaving) -> bool:
        lifecycle = self._lifecycle
        attempt = lifecycle.generation.attempt
        if attempt and leaving.start_effects_until is not None and not self._gate.held(c.StartAttempt):
            if self._clock.now < leaving.start_effects_until:
                lifecycle.calls.run(attempt.turn)
            if lifecycle.calls.idle and not lifecycle.is_between_steps:
                return True
        if lifecycle.generation.fitting.summarising and leaving.start_effects_until is not None:
            return True
        return lifecycle.calls.running or lifecycle.outbox.runs_a_hook

    # What only a newer node can do

    def fail_if_unwanted(self) -> None:
        run = self._state.streaming
        offered = self._offered
        if run and offered and offered.turn is run.turn and self._clock.now >= offered.since + FOREIGN_PATIENCE:
            self._lifecycle.end(run.turn, "failed", FOREIGN)

    def _needs_a_newer_node(self) -> bool:
        state = self._state
        if state.active and state.active.foreign:
            return True
        if state.streaming or state.queue:
            return False
        return self._refused_an_input or self._lifecycle.outbox.has_foreign_debt_due

    def _offer(self) -> c.Release | None:
        now = self._clock.now
        is_at_work = self._gate.committed < self._state.head or self._lifecycle.outbox.trying
        if now < self._acquired_at + FOREIGN_KEPT or is_at_work:
            self._clock.wake(now + FOREIGN_KEPT)
            return None
        run = self._state.streaming
        turn = run.turn if run else None
        since = self._offered.since if self._offered and self._offered.turn is turn else now
        self._offered = _Offered(turn, since, self._state.head)
        self._refused_an_input = False
        return c.Release(leave_for=FOREIGN_LEFT)
