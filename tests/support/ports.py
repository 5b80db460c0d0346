"""Loopback ports for the servers that tests start."""

import fcntl
import os
import socket
import tempfile
from pathlib import Path

# The system hands out ports from 32768 up. It could give one of those away while a server starts, or is down.
PORTS = range(20_000, 32_000)
# Test processes share one count, so that no two are given the same port.
COUNT = Path(tempfile.gettempdir()) / f"perdure-ports-{os.getuid()}"


def free_port():
    """A port that nothing listens on, and that stays free until the caller uses it."""
    for _ in PORTS:
        port = PORTS[_next_number() % len(PORTS)]
        if _can_bind(port):
            return port
    raise OSError(f"every port in {PORTS} is taken")


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _next_number():
    with COUNT.open("a+") as count:
        fcntl.flock(count, fcntl.LOCK_EX)
        count.seek(0)
        number = int(count.read() or 0)
        count.truncate(0)
        count.write(str(number + 1))
    return number


def _can_bind(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
