"""Milliseconds from a process's start, and from a SIGKILL, to the next token that a WebSocket client gets.

    python -m benchmarks.restart [RUNS]

The client reconnects at once. A token counts only if it is past all that had been sent before the kill, and each reply
is checked. Every server has one core, and the client and Postgres have another.
"""

import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from websockets.exceptions import ConnectionClosed

from benchmarks.sides import PROBE_CORE, ROOT, SERVER_CORE
from tests.support.postgres import Postgres, free_port
from tests.support.tab import Tab

TARGET = "benchmarks.probe_agent:agent"
SPARE_SECONDS = 2.5
"""Long enough for a new spare to be ready."""


@contextmanager
def started(*arguments: str) -> Iterator[SimpleNamespace]:
    port = free_port()
    command = ["taskset", "-c", str(SERVER_CORE), sys.executable, "-m", "perdure.adapters", *arguments]
    began = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([*command, "--port", str(port)], cwd=ROOT, stdout=quiet, stderr=quiet)
    try:
        while not _is_open(port):
            assert process.poll() is None, "the server exited"
            time.sleep(0.002)
        yield SimpleNamespace(pid=process.pid, port=port, ws_url=f"ws://127.0.0.1:{port}", began=began)
    finally:
        process.terminate()
        process.wait()


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_to_token(store: str) -> float:
    with started("serve", TARGET, "--store", store) as server, Tab(server, "chat", os.urandom(4).hex()) as tab:
        tab.ask(json.dumps({"tokens": 3, "rate": 0}))
        tab.until(lambda _: tab.text)
        return time.perf_counter() - server.began


def holder_of(tab: Tab, supervisor: int) -> int:
    """The worker that has the other end of a tab's connection, and so owns its conversation."""
    port = f":{tab.socket.local_address[1]:04X}"
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    sockets = {f"socket:[{row[9]}]" for row in rows if row[2].endswith(port)}
    for pid in Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split():
        if any(os.path.realpath(link).rpartition("/")[2] in sockets for link in Path(f"/proc/{pid}/fd").iterdir()):
            return int(pid)
    raise LookupError("no worker has the connection")


def kill_to_token(server: SimpleNamespace, agent: str, prompt: str) -> float:
    name = os.urandom(4).hex()
    time.sleep(SPARE_SECONDS)
    with Tab(server, agent, name) as first:
        request = first.ask(prompt)
        first.until(lambda _: len(first.text.split()) >= 10)
        victim = holder_of(first, server.pid)
        first.receive()  # so that the kill falls between two tokens, and none is stored unseen
        killed = time.perf_counter()
        os.kill(victim, signal.SIGKILL)
        with suppress(ConnectionClosed):
            first.done()
    with Tab(server, agent, name) as second:
        second.probe().until(lambda _: len(second.text) > len(first.text))
        elapsed = time.perf_counter() - killed
        assert second.text.startswith(first.text), "the reply did not go on from where it was cut"
        second.send("chat_request_cancel", id=request)
        second.done()
    return elapsed


def kills(runs: int, agent: str, prompt: str, *arguments: str) -> list[float]:
    with started(*arguments) as server:
        return [kill_to_token(server, agent, prompt) for _ in range(runs)]


def report(row: str, seconds: list[float]) -> None:
    median = statistics.median(seconds)
    print(f"| {row} | {median * 1000:.0f} | {min(seconds) * 1000:.0f} | {max(seconds) * 1000:.0f} |", flush=True)


def main(runs: int) -> None:
    os.sched_setaffinity(0, {PROBE_CORE})
    script = json.dumps({"tokens": 1000, "rate": 50})
    print("| Milliseconds | Median | Least | Most |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, Postgres(fsync=True) as postgres:
        sqlite = f"sqlite:///{folder}/chat.db"
        shared = postgres.create_database()
        for name, store in (("SQLite", sqlite), ("Postgres", shared)):
            start_to_token(store)  # creates the tables, and any bytecode
            report(f"Start to first token, {name}", [start_to_token(store) for _ in range(runs)])
        report("SIGKILL to next token, the demo", kills(runs, "demo", "Tell me a story", "demo"))
        for name, store, workers in (("SQLite", sqlite, 1), ("Postgres", shared, 1), ("Postgres", shared, 2)):
            seconds = kills(runs, "chat", script, "serve", TARGET, "--store", store, f"--workers={workers}")
            report(f"SIGKILL to next token, {name}, `--workers {workers}`", seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 7)
