"""What each row of the headline table measures, and on which servers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks.provider import Provider
from benchmarks.sides import HTTPS_AGENT, PERDURE, PORT, RAW, SQLITE, SQLITE_STORE, Side, calling, probe, serve

PEER_HTTPS = "Peer, HTTPS"
ON_POSTGRES = "Perdure, Postgres"
COLUMNS = (RAW.name, PEER_HTTPS, SQLITE.name, ON_POSTGRES)
LADDER = (10, 25, 50, 75, 100, 125, 150, 200, 250, 300, 375, 450, 525, 600, 700, 800, 1000)
FIRST_RUNG = {RAW.name: 150, PEER_HTTPS: 25, SQLITE.name: 300, ON_POSTGRES: 300}
"""Where each side's search begins. It only saves time."""
LAG_LIMIT_MS = 100

Figures = dict[str, float]


@dataclass
class Bench:
    """The servers, and the runs made so far. Rows that read the same run share it."""

    provider: Provider
    postgres: Side
    loads: dict[str, Figures] = field(default_factory=dict)
    """Each run under load that a row reports, for the table of where the CPU went."""
    _runs: dict[tuple, Figures] = field(default_factory=dict)

    def ours(self, model: str = "OpenAIChat", flags: str = "") -> list[Side]:
        database = self.postgres.postgres.create_database
        stores = [
            replace(SQLITE, command=lambda: f"{serve(SQLITE_STORE, HTTPS_AGENT)} {flags}"),
            replace(self.postgres, command=lambda: f"{serve(database(), HTTPS_AGENT)} {flags}"),
        ]
        return [calling(self.provider, side, model) for side in stores]

    def everyone(self) -> list[Side]:
        return [RAW, calling(self.provider, Side(PEER_HTTPS, lambda: "benchmarks/peer/serve.sh https")), *self.ours()]

    def once(self, side: Side, mode: str, *flags: str, **options: object) -> Figures:
        key = (_label(side), mode, flags, *options.items())
        if key not in self._runs:
            self._runs[key] = probe(side, mode, *flags, **options)
        return self._runs[key]

    def load(self, side: Side, streams: int) -> Figures:
        """The median of three runs by CPU, or one run where the side takes long or is not the headline."""
        name = f"{_label(side)}, {streams} streams"
        if name not in self.loads:
            count = 3 if side.name in (RAW.name, SQLITE.name) else 1
            runs = [probe(side, "load", conns=streams, budget=180) for _ in range(count)]
            self.loads[name] = sorted(runs, key=lambda run: run["cpuPer1k"])[count // 2]
        return self.loads[name]


def _label(side: Side) -> str:
    is_ours = side.name in (SQLITE.name, ON_POSTGRES)
    return f"{side.name}, {side.environment.get('BENCHMARK_MODEL', 'scripted')}" if is_ours else side.name


def cpu(model: str, bench: Bench) -> Figures:
    compared = bench.everyone() if model == "OpenAIChat" else [RAW, *bench.ours(model)]
    return {side.name: bench.load(side, 300)["cpuPer1k"] * 1000 for side in compared}


def postgres_cpu(bench: Bench) -> Figures:
    _, side = bench.ours()
    run = bench.load(side, 300)
    return {side.name: run["postgresCpu"] / run["delivered"] * 1e6}


def memory(bench: Bench) -> Figures:
    return {side.name: bench.load(side, 300)["peakRssMb"] for side in bench.everyone()}


def held(bench: Bench) -> Figures:
    return {side.name: _highest_rung(bench, side) for side in bench.everyone()}


def _highest_rung(bench: Bench, side: Side) -> int:
    """Climb while the rungs hold, or go down until one does."""
    rung = LADDER.index(FIRST_RUNG[side.name])
    run = _holding(side, LADDER[rung])
    if run:
        while rung + 1 < len(LADDER):
            higher = _holding(side, LADDER[rung + 1])
            if not higher:
                break
            run = higher
            rung += 1
    while not run:
        if rung == 0:
            return 0
        rung -= 1
        run = _holding(side, LADDER[rung])
    bench.loads[f"{_label(side)}, the {LADDER[rung]} streams held"] = run
    return LADDER[rung]


def _holding(side: Side, streams: int) -> Figures | None:
    """A run that stays under the limit. Machines are noisy, so a near miss gets a second try."""
    for _ in range(2):
        run = probe(side, "load", conns=streams, patience=1000)
        if "gaveUp" in run or run["lagP99"] > 3 * LAG_LIMIT_MS:
            break
        if run["lagP99"] < LAG_LIMIT_MS:
            return run
    return None


def figure(name: str, mode: str, **options: object) -> Callable[[Bench], Figures]:
    return lambda bench: {side.name: bench.once(side, mode, **options)[name] for side in bench.everyone()}


def durable_figure(name: str, mode: str, *flags: str, **options: object) -> Callable[[Bench], Figures]:
    """Without the peer's HTTPS path, whose store and recovery are Raw's."""
    return lambda bench: {side.name: bench.once(side, mode, *flags, **options)[name] for side in [RAW, *bench.ours()]}


def kill_in_the_demo(bench: Bench) -> Figures:
    command = f"{PERDURE} demo --port {PORT} --base-url $OPENAI_BASE_URL --model benchmark"
    demo = calling(bench.provider, Side(SQLITE.name, lambda: command, ("--path", "/agents/demo")))
    return _after_a_kill(bench, [demo])


def kill_under_workers(bench: Bench) -> Figures:
    """SQLite serves one worker, and Postgres two. Both of those share the server's one core."""
    sqlite, _ = bench.ours(flags="--workers 1")
    _, postgres = bench.ours(flags="--workers 2")
    return _after_a_kill(bench, [sqlite, postgres])


def _after_a_kill(bench: Bench, supervised: list[Side]) -> Figures:
    """The peer has no supervisor, so the probe starts it again at once."""
    peers = {RAW.name: bench.once(RAW, "kill")["restartToTokenMs"]}
    return peers | {side.name: probe(side, "replace", runs=3, tokens=50)["killToTokenMs"] for side in supervised}


def scripted_cpu(bench: Bench) -> Figures:
    return {side.name: bench.load(side, 500)["cpuPer1k"] * 1000 for side in (SQLITE, bench.postgres)}


def scripted_flat(bench: Bench) -> Figures:
    return {side.name: probe(side, "flat", tokens=20_000)["tokensPerS"] for side in (SQLITE, bench.postgres)}


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    measure: Callable[[Bench], Figures]
    target: float | None = None
    """How many times better than Raw."""
    more_is_better: bool = False

    def ratio(self, ours: float, peers: float) -> float:
        better, worse = (ours, peers) if self.more_is_better else (peers, ours)
        return better / worse if worse else float("inf")


ROWS = {
    "cpu-chat": Row("Server CPU a token at 300 streams, OpenAIChat", "µs", partial(cpu, "OpenAIChat"), 2),
    "cpu-responses": Row(
        "Server CPU a token at 300 streams, OpenAIResponses", "µs", partial(cpu, "OpenAIResponses"), 2
    ),
    "cpu-anthropic": Row("Server CPU a token at 300 streams, Anthropic", "µs", partial(cpu, "Anthropic"), 2),
    "cpu-postgres": Row("Postgres's own CPU a token at 300 streams", "µs", postgres_cpu),
    "held": Row("Streams held at p99 lag under 100 ms", "", held, 3, more_is_better=True),
    "memory": Row("Peak memory at 300 streams", "MB", memory, 5),
    "flat": Row("One stream flat out", "tokens/s", figure("tokensPerS", "flat", tokens=5000, budget=120), 4, True),
    "join": Row("Late join at 50,000 chunks", "ms", durable_figure("ms", "join", tokens=50_000), 20),
    "first-token": Row("First token on an idle server", "ms", figure("firstTurnMs", "ttft", runs=21), 1),
    "start": Row("Process start to first token", "ms", figure("firstTokenMs", "startup", runs=7), 1 / 1.5),
    "kill-demo": Row("SIGKILL to a token, demo (our spare, their cold start)", "ms", kill_in_the_demo, 2),
    "kill-workers": Row("SIGKILL to a token, --workers (our spare, their cold start)", "ms", kill_under_workers, 2),
    "unattended": Row(
        "Restart to recovery with no client",
        "ms",
        durable_figure("modelCalledMs", "kill", "--no-client", runs=1, budget=90),
        10,
    ),
    "lost": Row("Tokens seen but lost in a SIGKILL, worst of 5", "", durable_figure("mostLost", "kill")),
    "scripted-cpu": Row("Scripted model: server CPU a token at 500 streams", "µs", scripted_cpu),
    "scripted-flat": Row("Scripted model: one stream flat out", "tokens/s", scripted_flat),
}
