"""Keeps serving processes alive on one listening socket, for `--workers` and the demo.

The supervisor binds the socket, and runs its own command line again as each worker. It runs it once more as the
*spare*, which does its imports and then waits. When a worker dies the spare takes its place, and connections wait in
the socket's queue meanwhile. Nothing is forked, so no thread, connection or random state of the app's is shared.

On SIGTERM or SIGINT every worker is told to stop, and the supervisor waits for them.
"""

import logging
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TypeAlias

from perdure.adapters.metrics import FOLDER_VARIABLE, drop_gauges, import_library
from perdure.adapters.telemetry import log
from perdure.adapters.trio_server.worker import OUTDATED, SERVE, SERVE_AND_ANNOUNCE, SOCKET_VARIABLE

Child: TypeAlias = "subprocess.Popen[bytes]"

REFUSED = (1, 2)
"""Exit statuses of a worker that could not start. If it is one of the first workers, the whole server stops."""
REFUSED_PAUSE = 1.0
"""A replacement that could not start may only have found the store down. While others run, it is retried after this."""
SPARE_PAUSE = 0.5
"""A new spare starts this long after a worker, so that its imports do not slow that worker's recovery."""


class Supervisor:
    def __init__(self, listener: socket.socket, count: int, environment: Mapping[str, str]) -> None:
        self._listener = listener
        self._count = count
        self._environment = {**os.environ, **environment, SOCKET_VARIABLE: str(listener.fileno())}
        self._children: dict[int, Child] = {}
        self._workers: set[Child] = set()
        self._originals: set[Child] = set()
        self._spare: Child | None = None
        self._workers_due = math.inf
        self._spare_due = math.inf
        self._status: int | None = None
        """The exit status, once the server is stopping."""

    def run(self) -> int:
        signals = _signal_pipe()
        self._add_worker(SERVE_AND_ANNOUNCE)
        self._fill_up()
        self._originals = set(self._workers)
        import_library()  # now, and not at the first death
        while self._children or self._status is None:
            for number in _received(signals, until=min(self._workers_due, self._spare_due)):
                if number != signal.SIGCHLD:
                    self._stop(0)
            for child in self._ended():
                self._bury(child)
            if time.monotonic() >= self._workers_due:
                self._fill_up()
            if time.monotonic() >= self._spare_due:
                self._spare_due = math.inf
                self._spare = self._start()
        return self._status

    def _start(self) -> Child:
        # Its own session keeps a terminal's Ctrl-C from reaching it twice.
        child = subprocess.Popen(
            [sys.executable, "-m", "perdure.adapters", *sys.argv[1:]],
            stdin=subprocess.PIPE,
            env=self._environment,
            pass_fds=[self._listener.fileno()],
            start_new_session=True,
        )
        self._children[child.pid] = child
        return child

    def _fill_up(self) -> None:
        self._workers_due = math.inf
        while len(self._workers) < self._count:
            self._add_worker(SERVE)

    def _add_worker(self, call: bytes) -> None:
        worker = self._spare or self._start()
        self._spare = None
        self._spare_due = time.monotonic() + SPARE_PAUSE
        self._workers.add(worker)
        assert worker.stdin
        with suppress(BrokenPipeError):  # it has just died, which is heard of next
            os.write(worker.stdin.fileno(), call)

    def _ended(self) -> Iterator[Child]:
        while self._children:
            found = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | os.WNOHANG)
            if found is None:
                return
            child = self._children.pop(found.si_pid, None)
            if child is None:
                os.waitpid(found.si_pid, 0)  # a container's first process inherits every orphan
            else:
                child.communicate()
                yield child

    def _bury(self, child: Child) -> None:
        if FOLDER_VARIABLE in self._environment:
            drop_gauges(child.pid, self._environment[FOLDER_VARIABLE])
        if self._status is not None:
            return
        if child is self._spare:
            log(logging.WARNING, "spare died", worker=child.pid, status=child.returncode)
            self._spare = None
            if child.returncode not in REFUSED:  # code that cannot be imported would fail again
                self._spare_due = time.monotonic() + REFUSED_PAUSE
        elif child in self._workers:
            self._workers.remove(child)
            self._replace(child)

    def _replace(self, worker: Child) -> None:
        status = worker.returncode
        refused = status in REFUSED
        if refused and (worker in self._originals or not self._workers):
            self._stop(status)
            return
        if status != OUTDATED:
            log(logging.WARNING, "worker died", worker=worker.pid, status=status)
        if status == 0:  # someone stopped it, perhaps so that the app would read its files again
            self._drop_spare()
        self._workers_due = time.monotonic() + (REFUSED_PAUSE if refused else 0)

    def _drop_spare(self) -> None:
        if self._spare:
            os.kill(self._spare.pid, signal.SIGKILL)  # `Popen.kill` could reap it, and `_ended` would never know
            self._spare = None

    def _stop(self, status: int) -> None:
        if self._status is None:
            self._status = status
        self._workers_due = math.inf
        self._spare_due = math.inf
        self._listener.close()  # or new connections would wait in its queue for as long as the handover lasts
        self._drop_spare()
        for pid in self._children:
            os.kill(pid, signal.SIGTERM)


def _signal_pipe() -> int:
    """A descriptor from which each signal's number can be read, so that no handler interrupts a step."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    return reading


def _received(signals: int, until: float) -> bytes:
    timeout = None if until == math.inf else max(0.0, until - time.monotonic())
    readable, _, _ = select.select([signals], [], [], timeout)
    return os.read(signals, 256) if readable else b""
