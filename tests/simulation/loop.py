"""Trio with nothing left to chance: a virtual clock, a seeded order of tasks, and no threads.

Trio runs as a guest of the caller, and only inside `Loop.run`. So the world is plain blocking code: it does one thing,
lets every task run until it waits again, and looks at what is pending.
"""

import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from random import Random
from typing import Any, Protocol

import anyio.to_thread
import outcome
import trio
import trio.testing
from pytest import MonkeyPatch

from tests.simulation.oracles.tape import Violation

MAX_ROUNDS = 2000
"""Tasks that wake each other this often, with no time passing, are spinning."""
FIRST_SECOND = 1_800_000_000.0

_real_time = time.time
_real_urandom = os.urandom


class Machine(Protocol):
    """Where a task runs."""

    frozen: bool
    skew: float


machine: ContextVar[Any] = ContextVar("machine", default=None)
_chosen_id: ContextVar[tuple[trio.lowlevel.Task, str | None] | None] = ContextVar("chosen_id", default=None)
_thread: ContextVar["_Thread"] = ContextVar("thread")


def choose_id(id: str | None) -> None:
    """Make these hex digits the calling task's random ids, so that the oracles know an input by its stored id."""
    _chosen_id.set((trio.lowlevel.current_task(), id))


class _Thread:
    work: Callable[[], Awaitable[Any]] | None = None
    result: outcome.Outcome | None = None


def block_thread(work: Callable[[], Awaitable[Any]]) -> Any:
    """In a function that the runtime takes to run in a thread: wait for `work`, which nothing but an exit cancels.

    The function is called twice, once to learn its work and once to return the result.
    """
    thread = _thread.get()
    thread.work = work
    return thread.result.unwrap() if thread.result else None


async def _run_as_thread(function: Callable[..., Any], *args: Any, **_: Any) -> Any:
    thread = _Thread()
    _thread.set(thread)
    await trio.lowlevel.checkpoint()
    result = function(*args)
    if thread.work is None:
        return result
    try:
        thread.result = outcome.Value(await thread.work())
    except Exception as error:
        thread.result = outcome.Error(error)
    return function(*args)


class Loop:
    def __init__(self, seed: int) -> None:
        self.clock = trio.testing.MockClock()
        self._random = Random(seed)
        self._ids = 0
        self._rounds: deque[Callable[[], object]] = deque()
        self._held: list[trio.lowlevel.Task] = []
        self._quiet = False
        self._closing = False
        self._ended: outcome.Outcome | None = None
        self._patch = MonkeyPatch()
        # These two are the hooks that trio keeps for Hypothesis.
        self._patch.setattr("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)
        self._patch.setattr("trio._core._run._r", self)
        self._patch.setattr(time, "time", self._time)
        self._patch.setattr(os, "urandom", self._urandom)
        self._patch.setattr(anyio.to_thread, "run_sync", _run_as_thread)
        self._main: trio.lowlevel.Task | None = None
        trio.lowlevel.start_guest_run(
            self._idle,
            run_sync_soon_threadsafe=self._rounds.append,
            done_callback=self._end,
            clock=self.clock,
            host_uses_signal_set_wakeup_fd=True,
        )
        self.run()

    @property
    def now(self) -> float:
        """The true Unix time."""
        return FIRST_SECOND + self.clock.current_time()

    def start(self, on: Machine, job: Callable[[], Awaitable[None]]) -> None:
        context = copy_context()
        context.run(machine.set, on)
        context.run(self._tasks.start_soon, job)

    def run(self) -> None:
        """Run until every task waits."""
        self._quiet = False
        for _ in range(MAX_ROUNDS):
            self._rounds.popleft()()
            if self._ended:
                self._ended.unwrap()
            if self._quiet or self._ended:
                return
        raise Violation(3, "the runtime spins")

    def close(self) -> None:
        self._closing = True
        try:
            self._tasks.cancel_scope.cancel()
            while self._rounds:
                self._rounds.popleft()()
        finally:
            self._patch.undo()

    def shuffle(self, batch: list[trio.lowlevel.Task]) -> None:
        """Trio's scheduler calls this with the tasks that can run. Those of a frozen machine are kept for later."""
        if self._held or len(batch) > 1:
            ready = [*self._held, *batch]
            self._held = [task for task in ready if self._is_frozen(task)]
            batch[:] = [task for task in ready if not self._is_frozen(task)]
            self._random.shuffle(batch)
        self._quiet = len(batch) == 1 and batch[0] is self._main

    def _is_frozen(self, task: trio.lowlevel.Task) -> bool:
        on = task.context.get(machine)
        return on is not None and on.frozen and not self._closing

    async def _idle(self) -> None:
        """This task is always ready, so trio never waits for real time."""
        async with trio.open_nursery() as self._tasks:
            self._main = trio.lowlevel.current_task()
            while not self._closing or self._tasks.child_tasks:
                await trio.lowlevel.cancel_shielded_checkpoint()

    def _end(self, ended: outcome.Outcome) -> None:
        self._ended = ended

    def _time(self) -> float:
        on = machine.get()
        return _real_time() if on is None else self.now + on.skew

    def _urandom(self, size: int) -> bytes:
        if machine.get() is None:
            return _real_urandom(size)
        self._ids += 1
        task, id = _chosen_id.get() or (None, None)
        is_chosen = id is not None and task is trio.lowlevel.current_task()
        return bytes.fromhex(id if is_chosen else f"f{self._ids:05x}")
