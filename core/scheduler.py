"""Which tool calls start, and in what order. It knows nothing of tools but their keys, and is usable alone."""

from collections.abc import Hashable
from typing import Generic, Literal, TypeVar

from perdure.core.policy import OnToolError, check_choice, check_count

K = TypeVar("K", bound=Hashable)


def check_concurrency(limit: object) -> None:
    if limit is not None:
        check_count("tool_call_concurrency", limit)


def after_interruption(*, idempotent: bool, reconcilable: bool) -> Literal["rerun", "reconcile", "unknown"]:
    """What becomes of a call that was started by a process that is gone."""
    if idempotent:
        return "rerun"
    return "reconcile" if reconcilable else "unknown"


class Scheduler(Generic[K]):
    """Add calls in the model's order, start those that `start` returns, and report each one's end."""

    def __init__(self, limit: int | None = None, on_error: OnToolError = "stop") -> None:
        check_concurrency(limit)
        check_choice("on_tool_error", on_error, OnToolError)
        self.limit = limit
        self.stops_on_error = on_error == "stop"
        self._queue: dict[K, bool] = {}  # each call, and whether it awaits approval
        self.running: dict[K, None] = {}
        self.lingering: set[K] = set()
        """Calls that have a result but whose work goes on, as a thread's does. They keep their slots."""

    def __contains__(self, key: K) -> bool:
        return key in self._queue or key in self.running

    def set_limit(self, limit: int | None) -> None:
        self.limit = limit

    def add(self, key: K, *, gated: bool = False) -> None:
        self._queue[key] = gated

    def restore(self, key: K) -> None:
        """Add a call that already has a slot, because it was running when the last process died."""
        self.running[key] = None

    def approve(self, key: K) -> None:
        if key in self._queue:
            self._queue[key] = False

    def discard(self, key: K) -> None:
        """Forget a call that will never start, such as a denied one. That is not a failure."""
        self._queue.pop(key, None)

    def start(self) -> list[K]:
        """The calls to start now."""
        started = self._next(len(self.running) + len(self.lingering))
        for key in started:
            del self._queue[key]
            self.running[key] = None
        return started

    @property
    def has_work_to_start(self) -> bool:
        """Whether a call can start now, or could but for lingering work."""
        return bool(self._next(len(self.running)))

    def finish(self, key: K, *, failed: bool = False, lingers: bool = False) -> list[K]:
        """Note a call's result. Returns the queued calls that must now never start."""
        del self.running[key]
        if lingers:
            self.lingering.add(key)
        return self.skip_queued() if failed and self.stops_on_error else []

    def free(self, key: K) -> None:
        """A lingering call's work has ended."""
        self.lingering.discard(key)

    def skip_queued(self) -> list[K]:
        skipped = list(self._queue)
        self._queue = {}
        return skipped

    def stop(self) -> tuple[list[K], list[K]]:
        """Returns the calls to cancel, which linger until they are freed, and those that will never start."""
        cancelled = list(self.running)
        self.running = {}
        self.lingering.update(cancelled)
        return cancelled, self.skip_queued()

    def _next(self, taken: int) -> list[K]:
        ready: list[K] = []
        for key, gated in self._queue.items():
            if self.limit is not None and taken + len(ready) >= self.limit:
                break
            if not gated:
                ready.append(key)
            elif self.limit == 1:
                break  # a limit of 1 promises the model's order
        return ready
