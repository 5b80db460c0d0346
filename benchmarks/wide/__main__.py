"""Off the main benchmark's path, small and large: `uv run python -m benchmarks.wide [GROUP ...]`.

The groups are `sources`, `transports` and `scale`. Each table has the peer's fastest path beside it, where the peer
can do the same work.
"""

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trio

from benchmarks import sides
from benchmarks.probe_agent import agent
from benchmarks.sides import PORT, RAW, SDK, SQLITE, SQLITE_STORE, Side, probe, serve
from perdure.adapters import Runtime
from tests.support.postgres import Postgres, free_port
from tests.support.server import Server

AGENT = "benchmarks.wide.agents:agent"
STREAMING = ("flat out, 5,000 tokens/s", "flat out, 50,000", "CPU µs/token, 20 streams", "CPU µs/token, 200", "p99 ms")


def ours(name: str, *, asgi: bool = False, options: tuple[str, ...] = (), **settings: str) -> Side:
    env = " ".join(f"WIDE_{key.upper()}={shlex.quote(value)}" for key, value in settings.items())
    uvicorn = f"{shlex.quote(sys.executable)} -m uvicorn --factory benchmarks.wide.agents:asgi --port {PORT}"
    command = f"WIDE_STORE={SQLITE_STORE} {uvicorn} --log-level error" if asgi else serve(SQLITE_STORE, AGENT)
    return Side(name, lambda: f"env {env} {command}", options)


@contextmanager
def service(role: str, *args: object) -> Iterator[int]:
    port = free_port()
    command = ["node", Path(__file__).with_name("services.mjs"), role, *map(str, (port, *args))]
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


def streaming(side: Side, **options: object) -> None:
    flat = [
        "" if "watch" in options else probe(side, "flat", tokens=tokens, runs=3, budget=120)["tokensPerS"]
        for tokens in (5_000, 50_000)
    ]
    few, many = (probe(side, "load", conns=conns, tokens=150, budget=120, **options) for conns in (20, 200))
    row(side.name, *flat, few["cpuPer1k"] * 1000, many["cpuPer1k"] * 1000, many["lagP99"])


def sources() -> None:
    header("Source of the tokens", *STREAMING)
    for side in (RAW, SDK, ours("`ScriptedModel`"), ours("A producer of dicts", source="producer")):
        streaming(side)
    with service("provider") as port:
        for model in ("OpenAIChat", "OpenAIResponses", "Anthropic"):
            streaming(ours(f"`{model}` over HTTP", source=model, provider=f"http://127.0.0.1:{port}"))
    for framework in ("Pydantic AI", "LangGraph"):
        streaming(ours(f"{framework}, under uvicorn", asgi=True, source=framework))


def transports() -> None:
    header("Way to the client", *STREAMING)
    streaming(RAW)
    for server in ("trio", "uvicorn"):
        for sse, vocabulary in [(0, "ai-sdk"), (0, "ag-ui"), (0, "pi"), (1, "ai-sdk"), (1, "ag-ui")]:
            name = f"{server}, {'SSE' if sse else 'WebSocket'}, `{vocabulary}`"
            options = ("--vocabulary", vocabulary, *["--sse"] * sse)
            streaming(ours(name, asgi=server == "uvicorn", options=options, vocabulary=vocabulary))
    with Postgres(fsync=True) as postgres, service("delay", postgres.port, 5) as port:
        streaming(Side("Postgres", lambda: serve(postgres.create_database())))
        distant = postgres.create_database().replace(f":{postgres.port}/", f":{port}/")
        streaming(Side("Postgres, 5 ms added to each commit", lambda: serve(distant)))
        shared = postgres.create_database()
        with Server("benchmarks.probe_agent:agent", shared) as other:
            streaming(Side("Postgres, viewers on another node", lambda: serve(shared)), watch=other.url)


async def fill_store(url: str, count: int) -> None:
    async def writer(names: range) -> None:
        for name in names:
            await runtime.chat(agent, f"old-{name}").send('{"tokens": 20}')

    async with Runtime(agent, url, idle=0.5) as runtime, trio.open_nursery() as nursery:
        for first in range(200):
            nursery.start_soon(writer, range(first, count, 200))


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

    header("Large case", "Figure", "A tenth of it", "Large", "Peer, large")
    memory = {"peakRssMb": "peak MB"}
    calls = ours("calls", source="calls")
    lag = {"cpuPer1k": "CPU µs per token and viewer", "lagP99": "p99 lag, ms"}
    case("1,000 viewers of one stream", SQLITE, "viewers", lag | memory, tenfold(1000), peer=True)
    idle = {"connectMs": "ms per connect", "kbEach": "KB each", "firstTokenMs": "first token beside them, ms"}
    case("10,000 idle sockets", SQLITE, "idle", idle, tenfold(10_000))
    case("1,000 turns to recover", SQLITE, "recover", {"portToAllMs": "port open to the last, ms"}, tenfold(1000))
    turn = {"firstTokenMs": "first token, ms", "turnMs": "2,000 tokens, ms"}
    case("A chat of 5,000 messages", SQLITE, "history", turn, tenfold(5000), peer=True)
    results = [{"conns": 1, "bytes": size, "runs": 3} for size in (10**6, 10**7)]
    case("A 10 MB tool result", calls, "calls", {"turnMs": "turn, ms"} | memory, results)
    case("1,000 tool calls in a step", calls, "calls", {"turnMs": "turn, ms"} | memory, tenfold(1000))
    with tempfile.TemporaryDirectory() as folder:
        runs = []
        for count in (10_000, 100_000):
            url = f"sqlite:///{folder}/{count}.db"
            trio.run(fill_store, url, count)
            side = Side("full", lambda url=url: serve(url))
            runs.append(probe(side, "startup") | probe(side, "ttft", runs=21))
        row("A store of 100,000 conversations", "start to port open, ms", *(run["portOpenMs"] for run in runs), "")
        row("", "first token, ms", *(run["firstTurnMs"] for run in runs), "")
    row("Start-up", "start to first token, ms", "", *(probe(side, "startup")["firstTokenMs"] for side in (SQLITE, RAW)))


if __name__ == "__main__":
    groups = {group.__name__: group for group in (sources, transports, scale)}
    unknown = set(sys.argv[1:]) - set(groups)
    if unknown:
        sys.exit(f"There is no group {unknown.pop()!r}.\n\n{__doc__}")
    sides.set_up()
    for name in sys.argv[1:] or groups:
        groups[name]()
