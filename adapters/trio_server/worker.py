"""A supervised process's side of its supervisor.

It finds the listening socket's descriptor in its environment, and its standard input is a pipe from the supervisor. One
byte there calls it to serve, which for a spare may be days later. The end of the input means that the supervisor died.
"""

import os
import socket
import sys
import threading
from concurrent.futures import Future

SOCKET_VARIABLE = "PERDURE_LISTENING_FD"
SERVE = b"s"
SERVE_AND_ANNOUNCE = b"a"
"""For the one worker that says, once it is ready, where the server is."""
ORPHANED = 3
OUTDATED = 4
"""The exit status of a spare that is called when its code has changed on disk."""


class Worker:
    def __init__(self, descriptor: int) -> None:
        self.listener = socket.socket(fileno=descriptor)
        self.listener.set_inheritable(False)
        self._pipe = os.dup(0)
        with open(os.devnull) as nothing:  # or the app, or a process that it starts, could read the call
            os.dup2(nothing.fileno(), 0)
        self._call: Future[bytes] = Future()
        threading.Thread(target=self._obey, name="perdure-worker", daemon=True).start()

    def _obey(self) -> None:
        for call in iter(lambda: os.read(self._pipe, 1), b""):
            self._call.set_result(call)
        os._exit(ORPHANED)

    @property
    def is_spare(self) -> bool:
        return not self._call.done()

    @property
    def announces(self) -> bool:
        return self._call.result() == SERVE_AND_ANNOUNCE

    def wait_for_call(self) -> None:
        modules = list(sys.modules.values())
        paths = [getattr(module, "__dict__", {}).get("__file__") for module in modules]
        loaded = {path: _version(path) for path in paths if isinstance(path, str)}
        self._call.result()
        if any(_version(path) != version for path, version in loaded.items()):
            os._exit(OUTDATED)  # not `sys.exit`, which would wait for the app's threads


def this_worker() -> Worker | None:
    """None unless a supervisor started this process."""
    descriptor = os.environ.pop(SOCKET_VARIABLE, None)
    return None if descriptor is None else Worker(int(descriptor))


def _version(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
