"""Perdure against Cloudflare Agents, in one run: `uv run --group benchmarks python -m benchmarks [FOLDER]`.

It needs Linux, two cores, Node 22 and Postgres, and takes about a quarter of an hour. It writes `results.md` and
`results.svg` to the folder.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import rebuild, sides
from benchmarks.chart import draw
from benchmarks.sides import Side, probe

LADDER = (25, 50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 800, 1000, 1200, 1500)
LAG_LIMIT_MS = 100
REBUILD_TARGET = 5


@dataclass(frozen=True)
class Work:
    name: str
    target: float
    more_is_better: bool = False

    def ratio(self, ours: float, peers: float) -> float:
        return ours / peers if self.more_is_better else peers / ours


FLAT = Work("One stream flat out, tokens/s", 4, True)
HELD = Work("Conversations held at p99 lag under 100 ms", 3, True)
CPU = Work("CPU per token at 500 conversations, µs", 2)
MEMORY = Work("Peak memory at 500 conversations, MB", 5)
JOIN = Work("Late join at 50,000 chunks, ms", 20)
RESUME = Work("Port open to first new token after SIGKILL, ms", 2)
UNATTENDED = Work("Restart to recovery with no client, s", 10)
FIRST = Work("First token on an idle server, ms", 1)
POSTGRES_CPU = "Postgres's own CPU per token at 500 conversations, µs"
RESTART = "Process start to first new token after SIGKILL, ms"
LOST = "Tokens seen but lost in a SIGKILL, worst of 5"


def held(side: Side) -> int:
    """The last rung that holds. The machine is noisy, so each rung gets two tries."""
    best = 0
    for conns in LADDER:
        if not any(probe(side, "load", conns=conns)["lagP99"] < LAG_LIMIT_MS for _ in range(2)):
            break
        best = conns
    return best


def measure(side: Side) -> dict[Work | str, float]:
    print(f"Measuring {side.name}", file=sys.stderr)
    loads = [probe(side, "load", conns=500, budget=120) for _ in range(1 if side is sides.SDK else 3)]
    load = sorted(loads, key=lambda run: run["cpuPer1k"])[len(loads) // 2]
    kill = probe(side, "kill")
    figures = {
        FLAT: probe(side, "flat", tokens=20_000)["tokensPerS"],
        HELD: held(side),
        CPU: load["cpuPer1k"] * 1000,
        MEMORY: load["peakRssMb"],
        JOIN: probe(side, "join", tokens=50_000)["ms"],
        RESUME: kill["portToTokenMs"],
        UNATTENDED: probe(side, "kill", "--no-client", runs=1, budget=90)["modelCalledMs"] / 1000,
        FIRST: probe(side, "ttft", runs=41)["firstTurnMs"],
        RESTART: kill["restartToTokenMs"],
        LOST: kill["mostLost"],
    }
    return figures | ({POSTGRES_CPU: load["postgresCpu"] / load["delivered"] * 1e6} if side.postgres else {})


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.1f}"


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.1f}×" if ratio >= target else f"**{ratio:.2f}×, missed**"


def server_table(figures: dict[str, dict]) -> list[str]:
    raw, _, *ours = figures.values()
    lines = [f"| Work | {' | '.join(figures)} | Target | SQLite to Raw | Postgres to Raw |", "|---" * 8 + "|"]
    for work in ours[-1]:
        cells = [number(side.get(work)) for side in figures.values()]
        if isinstance(work, Work):
            cells += [f"{work.target}×", *(verdict(work.ratio(side[work], raw[work]), work.target) for side in ours)]
        lines.append(f"| {getattr(work, 'name', work)} | {' | '.join(cells + [''] * (7 - len(cells)))} |")
    return lines


def rebuild_table(results: Iterable[rebuild.Result]) -> list[str]:
    lines = [f"| Corpus | Chunks | Peer, M/s | Perdure to the peer (target {REBUILD_TARGET}×) |", "|---" * 4 + "|"]
    for result in results:
        ratio = verdict(result.ratio, REBUILD_TARGET)
        lines.append(f"| {result.corpus} | {result.chunks:,} | {result.peer_rate / 1e6:.1f} | {ratio} |")
    return lines


def main(folder: Path) -> None:
    sides.set_up()
    with sides.on_postgres() as postgres:
        figures = {side.name: measure(side) for side in (sides.RAW, sides.SDK, sides.SQLITE, postgres)}
    table = "\n".join([*server_table(figures), "", *rebuild_table(rebuild.results()), ""])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.md").write_text(table)
    raw, _, *ours = figures.items()
    works = [work for work in raw[1] if isinstance(work, Work)]
    ratios = {name: [work.ratio(side[work], raw[1][work]) for work in works] for name, side in ours}
    names = [work.name.rpartition(", ")[0] or work.name for work in works]
    draw(names, ratios, folder / "results.svg")
    print(table)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/benchmarks"))
