"""Keeps serving processes alive on one listening socket, for `--workers` and the demo.

The supervisor binds the socket, and runs its own command line again as each worker. A worker finds the socket's
descriptor in its environment. Its standard input is a pipe that the supervisor never writes to, so the end of that
input tells it that the supervisor has died.

A worker that dies is replaced. On SIGTERM or SIGINT every worker is told to stop, and the supervisor waits for them.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

from perdure.adapters.telemetry import log

SOCKET_VARIABLE = "PERDURE_LISTENING_FD"
FIRST_VARIABLE = "PERDURE_FIRST_WORKER"
REFUSED = (1, 2)
"""Exit statuses of a worker that could not start. If it is one of the first workers, the whole server stops."""
REFUSED_PAUSE = 1.0
"""A replacement that could not start may only have found the store down. While others run, it is retried after this."""


def inherited_socket() -> socket.socket | None:
    """In a worker: the socket to serve. The worker then lives no longer than its supervisor."""
    descriptor = os.environ.pop(SOCKET_VARIABLE, None)
    if descriptor is None:
        return None

    def exit_with_supervisor() -> None:
        os.read(0, 1)
        os._exit(3)

    threading.Thread(target=exit_with_supervisor, daemon=True).start()
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    return listener


def is_first_worker() -> bool:
    """Whether this is the one worker that says, once it is ready, where the server is."""
    return os.environ.pop(FIRST_VARIABLE, None) is not None


def supervise(listener: socket.socket, workers: int, environment: Mapping[str, str], *, pause: float) -> int:
    """Run this command line again as each worker, and replace one that dies after `pause` seconds."""
    command = [sys.executable, "-m", "perdure.adapters", *sys.argv[1:]]
    env = {**os.environ, **environment, SOCKET_VARIABLE: str(listener.fileno()), FIRST_VARIABLE: "1"}
    running: dict[int, subprocess.Popen[bytes]] = {}
    status: int | None = None  # the exit status, once the server is stopping

    def start() -> None:
        if status is not None:
            return
        # Its own session keeps a terminal's Ctrl-C from reaching it twice.
        worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, env=env, pass_fds=[listener.fileno()], start_new_session=True
        )
        running[worker.pid] = worker
        env.pop(FIRST_VARIABLE, None)
        if status is not None:  # a signal came while it was starting
            worker.terminate()

    def stop(code: int) -> None:
        nonlocal status
        if status is None:
            status = code
        listener.close()  # or new connections would wait in its queue for as long as the handover lasts
        for pid in running:
            os.kill(pid, signal.SIGTERM)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop(0))
    for _ in range(workers):
        start()
    originals = set(running)
    while running:
        pid = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_pid  # type: ignore[union-attr]
        worker = running.pop(pid, None)
        if worker is None:
            os.waitpid(pid, 0)  # a container's first process inherits every orphan
            continue
        worker.communicate()
        if "PROMETHEUS_MULTIPROC_DIR" in env:
            from prometheus_client import multiprocess

            multiprocess.mark_process_dead(pid, env["PROMETHEUS_MULTIPROC_DIR"])  # type: ignore[no-untyped-call]
        refused = worker.returncode in REFUSED
        if refused and (pid in originals or not running):
            stop(worker.returncode)
        elif status is None:
            log(logging.WARNING, "worker died", worker=pid, status=worker.returncode)
            time.sleep(REFUSED_PAUSE if refused else pause)
            start()
    return status or 0
