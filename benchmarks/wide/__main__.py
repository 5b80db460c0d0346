"""Off the main benchmark's path, small and large: `uv run python -m benchmarks.wide [GROUP ...]`.

    transports   one stream flat out, and 200 paced ones, by each way to the client
    scale        many viewers, sockets, recoveries and tool calls
    children     1,000 children of one turn
    timers       100,000 timers, which all come due during an outage. It takes half of the whole run.
    listing      one owner's list among a million conversations
    tracing      turns with and without OpenTelemetry

The first two have the peer's fastest path beside them, where the peer can do the same work. The others run at a tenth
and at full size on both stores, under a memory cap. Their time and memory should grow no faster than their work.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import sides
from benchmarks.sides import PORT, RAW, SQLITE, SQLITE_STORE, Side, postgres_cpu, probe, serve
from tests.support.ports import free_port
from tests.support.postgres import Postgres
from tests.support.server import Server

AGENT = "benchmarks.wide.agents:agent"


def ours(name: str, *, asgi: bool = False, options: tuple[str, ...] = (), **settings: str) -> Side:
    env = " ".join(f"WIDE_{key.upper()}={shlex.quote(value)}" for key, value in settings.items())
    uvicorn = f"{shlex.quote(sys.executable)} -m uvicorn --factory benchmarks.wide.agents:asgi --port {PORT}"
    command = f"WIDE_STORE={SQLITE_STORE} {uvicorn} --log-level error" if asgi else serve(SQLITE_STORE, AGENT)
    return Side(name, lambda: f"env {env} {command}", options)


@contextmanager
def distant(postgres: Postgres, milliseconds: int) -> Iterator[int]:
    """The port of a proxy that holds each request back."""
    port = free_port()
    command = ["node", Path(__file__).with_name("delay.mjs"), *map(str, (port, postgres.port, milliseconds))]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield port
        finally:
            process.kill()


def row(*cells: object) -> None:
    shown = (f"{cell:,.{0 if cell >= 100 else 1}f}" if isinstance(cell, float | int) else cell for cell in cells)
    print(f"| {' | '.join(shown)} |", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


# Through a server, with the probe


def streaming(side: Side, **options: object) -> None:
    flat = "" if "watch" in options else probe(side, "flat", tokens=50_000, runs=3, budget=120)["tokensPerS"]
    paced = probe(side, "load", conns=200, tokens=150, budget=120, **options)
    row(side.name, flat, paced["cpuPer1k"] * 1000, paced["lagP99"])


def transports() -> None:
    sides.set_up()
    header("Way to the client", "Flat out, tokens/s", "CPU µs/token, 200 streams", "p99 lag, ms")
    streaming(RAW)
    for server in ("trio", "uvicorn"):
        for sse, vocabulary in [(0, "ai-sdk"), (0, "ag-ui"), (0, "pi"), (1, "ai-sdk"), (1, "ag-ui")]:
            name = f"{server}, {'SSE' if sse else 'WebSocket'}, `{vocabulary}`"
            options = ("--vocabulary", vocabulary, *["--sse"] * sse)
            streaming(ours(name, asgi=server == "uvicorn", options=options, vocabulary=vocabulary))
    streaming(ours("From a producer of dicts", source="producer"))
    with Postgres(fsync=True) as postgres, distant(postgres, 5) as port:
        streaming(Side("Postgres", lambda: serve(postgres.create_database())))
        delayed = postgres.create_database().replace(f":{postgres.port}/", f":{port}/")
        streaming(Side("Postgres, 5 ms added to each commit", lambda: serve(delayed)))
        shared = postgres.create_database()
        with Server("benchmarks.probe_agent:agent", shared) as other:
            streaming(Side("Postgres, viewers on another node", lambda: serve(shared)), watch=other.url)


def scale() -> None:
    def case(name: str, side: Side, mode: str, figures: dict[str, str], sizes: list[dict], peer: bool = False) -> None:
        small, large = (probe(side, mode, budget=120, **size) for size in sizes)
        peers = probe(RAW, mode, budget=120, **sizes[1]) if peer else {}
        for figure, label in figures.items():
            factor = 1000 if figure == "cpuPer1k" else 1
            row(name, label, *(run[figure] * factor if run else "" for run in (small, large, peers)))
            name = ""

    def tenfold(large: int, **rest: object) -> list[dict]:
        return [{"conns": large // 10, **rest}, {"conns": large, **rest}]

    sides.set_up()
    header("Large case", "Figure", "A tenth of it", "Large", "Peer, large")
    memory = {"peakRssMb": "peak MB"}
    calls = ours("calls", source="calls")
    lag = {"cpuPer1k": "CPU µs per token and viewer", "lagP99": "p99 lag, ms"}
    case("1,000 viewers of one stream", SQLITE, "viewers", lag | memory, tenfold(1000), peer=True)
    idle = {"connectMs": "ms per connect", "kbEach": "KB each", "firstTokenMs": "first token beside them, ms"}
    case("10,000 idle sockets", SQLITE, "idle", idle, tenfold(10_000))
    case("1,000 turns to recover", SQLITE, "recover", {"portToAllMs": "port open to the last, ms"}, tenfold(1000))
    results = [{"conns": 1, "bytes": size, "runs": 3} for size in (10**6, 10**7)]
    case("A 10 MB tool result", calls, "calls", {"turnMs": "turn, ms"} | memory, results)
    case("1,000 tool calls in a step", calls, "calls", {"turnMs": "turn, ms"} | memory, tenfold(1000))


# In a process of their own


def run_case(case: str, store: str, size: int) -> dict[str, float]:
    command = ["taskset", "-c", sides.SERVER_CORE, sys.executable, "-m", "benchmarks.wide.sizes", case, store, size]
    return json.loads(subprocess.check_output([*map(str, command)], cwd=sides.ROOT))


def run_on_postgres(case: str, postgres: Postgres, size: int) -> dict[str, float]:
    store = postgres.create_database()
    before = postgres_cpu(postgres)
    figures = run_case(case, store, size)
    return figures | {"Postgres's CPU in all, seconds": postgres_cpu(postgres) - before}


def tenfold_on_both_stores(title: str, case: str, size: int) -> None:
    os.sched_setaffinity(0, {sides.PROBE_CORE})
    sizes = (size // 10, size)
    header(title, *(f"{store}, {count:,}" for store in ("SQLite", "Postgres") for count in sizes))
    with tempfile.TemporaryDirectory() as folder, Postgres(fsync=True) as postgres:
        runs = [run_case(case, f"sqlite:///{folder}/{count}.db", count) for count in sizes]
        runs += [run_on_postgres(case, postgres, count) for count in sizes]
    for figure in runs[-1]:
        row(figure, *(run.get(figure, "") for run in runs))


def children() -> None:
    tenfold_on_both_stores("Children of one turn", "children", 1000)


def timers() -> None:
    tenfold_on_both_stores("Timers", "timers", 100_000)


def listing() -> None:
    tenfold_on_both_stores("One owner's 1,000 among all conversations", "listing", 1_000_000)


def tracing() -> None:
    tenfold_on_both_stores("Turns, untraced", "untraced", 3000)
    tenfold_on_both_stores("Turns, traced", "traced", 3000)


if __name__ == "__main__":
    groups = {group.__name__: group for group in (transports, scale, children, timers, listing, tracing)}
    unknown = set(sys.argv[1:]) - set(groups)
    if unknown:
        sys.exit(f"There is no group {unknown.pop()!r}.\n\n{__doc__}")
    for name in sys.argv[1:] or groups:
        groups[name]()
