"""A process's metrics, for Prometheus. None holds a key or a message's text.

Importing `prometheus_client` would be a twentieth of the time to a first token. So what is measured is only noted until
`load`, which the runtime calls soon after it has started.
"""

import os
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any, Literal, get_args

from perdure.core.state.records import Cause, TurnOutcome

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
"""Names the folder in which workers keep their metrics, so that any of them can give the sums."""

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


def import_library() -> Any:
    return import_module("prometheus_client")


class Series:
    """One metric, or its series for some labels. `change` is given the labels, the name of a method and an amount."""

    def __init__(self, change: Callable[[tuple[str, ...], str, float], None], labels: tuple[str, ...] = ()) -> None:
        self._change = change
        self._labels = labels

    def labels(self, *values: str) -> "Series":
        return Series(self._change, values)

    def inc(self, amount: float = 1) -> None:
        self._change(self._labels, "inc", amount)

    def dec(self, amount: float = 1) -> None:
        self._change(self._labels, "dec", amount)

    def set(self, amount: float) -> None:
        self._change(self._labels, "set", amount)

    def observe(self, amount: float) -> None:
        self._change(self._labels, "observe", amount)


class Metrics:
    def __init__(self) -> None:
        self._declared: dict[str, tuple[str, dict[str, Any]]] = {}
        self._loaded: dict[str, Any] = {}
        self._noted: list[tuple[str, tuple[str, ...], str, float]] = []
        self.turns = self._counter("turns", "Turns that ended.", "agent", "outcome")
        self.recoveries = self._counter("recoveries", "Attempts that recovered a turn.", "agent", "kind")
        self.interruptions = self._counter("interruptions", "Turns that were cut.", "agent", "cause")
        self.unknown_outcomes = self._counter("unknown_tool_outcomes", "Calls that were cut midway.", "agent", "tool")
        self.undelivered = self._counter("undelivered_turn_ends", "Turns whose on_turn_end was given up.", "agent")
        self.dropped_viewers = self._counter("dropped_viewers", "Viewers that stopped reading.")
        self.commit_latency = self._histogram("commit_seconds", "One group commit, retries included.")
        self.viewer_lag = self._histogram(
            "viewer_lag_seconds",
            "For each commit of chunks: from its oldest chunk being produced to its frames being queued on the owner.",
        )
        self.viewers = self._gauge("viewers", "Open sockets and streams.", "livesum")
        self.rooms = self._gauge("conversations_loaded", "Conversations in memory.", "livesum")
        self.store_up = self._gauge("store_up", "0 while the store is out of reach or takes no writes.", "livemin")
        self.store_up.set(1)  # a spare has no store yet, and must not count as a worker that has lost it
        if FOLDER_VARIABLE in os.environ:
            self.load()  # a worker's counts must outlive it, however soon it dies

    def _counter(self, name: str, meaning: str, *labels: str) -> Series:
        return self._declare("Counter", name, documentation=meaning, labelnames=labels)

    def _histogram(self, name: str, meaning: str) -> Series:
        return self._declare("Histogram", name, documentation=meaning, buckets=_SECONDS)

    def _gauge(self, name: str, meaning: str, over_workers: Literal["livesum", "livemin"]) -> Series:
        return self._declare("Gauge", name, documentation=meaning, multiprocess_mode=over_workers)

    def _declare(self, kind: str, name: str, **settings: Any) -> Series:
        self._declared[name] = (kind, settings)
        return Series(partial(self._change, name))

    def _change(self, name: str, labels: tuple[str, ...], method: str, amount: float) -> None:
        if not self._loaded:
            self._noted.append((name, labels, method, amount))
            return
        metric = self._loaded[name]
        getattr(metric.labels(*labels) if labels else metric, method)(amount)

    def load(self) -> None:
        if self._loaded:
            return
        library = import_library()
        self._registry = library.CollectorRegistry()
        for name, (kind, settings) in self._declared.items():
            self._loaded[name] = getattr(library, kind)(f"perdure_{name}", registry=self._registry, **settings)
        for change in self._noted:
            self._change(*change)
        self._noted.clear()

    def expect(self, agent: str, tools: Iterable[str]) -> None:
        """Start an agent's counters at 0. An alert on an increase misses a series that is born at 1."""
        self.undelivered.labels(agent).inc(0)
        for counter, values in (
            (self.turns, get_args(TurnOutcome)),
            (self.interruptions, [cause for cause in get_args(Cause) if cause != "handover"]),
            (self.recoveries, ("prefill", "anchor", "reattach", "continue", "retry")),
            (self.unknown_outcomes, tools),
        ):
            for value in values:
                counter.labels(agent, value).inc(0)

    def exposition(self) -> bytes:
        """This process's metrics, or with `--workers` the sum of all."""
        from prometheus_client import CollectorRegistry, generate_latest, multiprocess

        self.load()
        if FOLDER_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)


def drop_gauges(pid: int, folder: str) -> None:
    """A dead worker's counters still count towards the sums, and its gauges must not."""
    from prometheus_client import multiprocess

    multiprocess.mark_process_dead(pid, folder)  # type: ignore[no-untyped-call]
