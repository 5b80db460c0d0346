"""Logs and metrics. Neither holds a key or a message's text."""

import logging
import os
import traceback
from collections.abc import Iterable
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from perdure.core.state.records import Cause, TurnOutcome
from perdure.core.text import dumps
from perdure.storage import StoreError

logger = logging.getLogger("perdure")

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


def log(level: int, event: str, **fields: Any) -> None:
    if logger.isEnabledFor(level):
        shown = " ".join(f"{name}={value!r}" for name, value in fields.items() if name != "traceback")
        logger.log(
            level, "%s %s%s", event, shown, fields.get("traceback", ""), extra={"event": event, "fields": fields}
        )


def root_of(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def log_exception(event: str, error: BaseException, **fields: Any) -> None:
    """An exception's text can quote a prompt or a key, so it is logged only at the debug level. A store's cannot."""
    error = root_of(error)
    if isinstance(error, StoreError):
        fields["reason"] = str(error)
    if logger.isEnabledFor(logging.DEBUG):
        frames = traceback.format_exception(error)
    else:
        frames = [
            f'  File "{f.filename}", line {f.lineno}, in {f.name}\n' for f in traceback.extract_tb(error.__traceback__)
        ]
    log(logging.ERROR, event, **fields, error=type(error).__name__, traceback="\n" + "".join(frames).rstrip())


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = getattr(record, "event", None) or record.getMessage()
        line = {"time": round(record.created, 3), "level": record.levelname.lower(), "event": event}
        return dumps(line | {"pid": record.process} | getattr(record, "fields", {})).decode()


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        self.turns = Counter("perdure_turns", "Turns that ended.", ["agent", "outcome"], registry=registry)
        self.recoveries = Counter(
            "perdure_recoveries", "Attempts that recovered a turn.", ["agent", "kind"], registry=registry
        )
        self.interruptions = Counter(
            "perdure_interruptions", "Turns that were cut.", ["agent", "cause"], registry=registry
        )
        self.unknown_outcomes = Counter(
            "perdure_unknown_tool_outcomes", "Calls that were cut midway.", ["agent", "tool"], registry=registry
        )
        self.undelivered = Counter(
            "perdure_undelivered_turn_ends", "Turns whose on_turn_end was given up.", ["agent"], registry=registry
        )
        self.commit_latency = Histogram(
            "perdure_commit_seconds", "One group commit, retries included.", buckets=_SECONDS, registry=registry
        )
        self.viewer_lag = Histogram(
            "perdure_viewer_lag_seconds",
            "For each commit of chunks: from its oldest chunk being produced to its frames being queued on the owner.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.dropped_viewers = Counter("perdure_dropped_viewers", "Viewers that stopped reading.", registry=registry)
        self.viewers = Gauge(
            "perdure_viewers", "Open sockets and streams.", multiprocess_mode="livesum", registry=registry
        )
        self.rooms = Gauge(
            "perdure_conversations_loaded", "Conversations in memory.", multiprocess_mode="livesum", registry=registry
        )
        self.store_up = Gauge(
            "perdure_store_up",
            "0 while the store is out of reach or takes no writes.",
            multiprocess_mode="livemin",
            registry=registry,
        )

    def expect(self, agent: str, tools: Iterable[str]) -> None:
        """Start an agent's counters at 0. An alert on an increase misses a series that is born at 1."""
        self.undelivered.labels(agent)
        for counter, values in (
            (self.turns, get_args(TurnOutcome)),
            (self.interruptions, [cause for cause in get_args(Cause) if cause != "handover"]),
            (self.recoveries, ("prefill", "anchor", "reattach", "continue", "retry")),
            (self.unknown_outcomes, tools),
        ):
            for value in values:
                counter.labels(agent, value)

    def exposition(self) -> bytes:
        """This process's metrics, or with `--workers` the sum of all."""
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)
