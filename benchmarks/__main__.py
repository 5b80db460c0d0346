"""Perdure against Cloudflare Agents, in one run: `uv run --group benchmarks python -m benchmarks [ROW...]`.

Perdure's tokens come over HTTPS from a provider in another process, under default settings. So do those of "Peer,
HTTPS". "Peer, Raw" makes its tokens in its own process, with no HTTP and no SDK, and is the one to beat.

It needs Linux, two cores, Node 22 and Postgres. It writes `results.md` and `results.svg`. With no row named it runs
them all, and `rebuild` only at its small sizes.
"""

import subprocess
import sys
import time
from pathlib import Path

import click

from benchmarks import provider, sides
from benchmarks.rows import COLUMNS, ROWS, Bench, Figures, Row

RAW, _, *OURS = COLUMNS
REBUILD = "rebuild"
"""The one row with a table of its own."""


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.1f}"


def table(head: list[str], lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [head, ["---"] * len(head), *lines])


def ratio_of(row: Row, figures: Figures, side: str) -> float | None:
    if row.target is None or side not in figures:
        return None
    return row.ratio(figures[side], figures[RAW])


def verdict(row: Row, figures: Figures, side: str) -> str:
    ratio = ratio_of(row, figures, side)
    if ratio is None:
        return ""
    return f"{ratio:.2f}×" if ratio >= row.target else f"**{ratio:.2f}×, missed**"


def headline_table(results: dict[Row, Figures]) -> str:
    lines = []
    for row, figures in results.items():
        title = f"{row.title}, {row.unit}" if row.unit else row.title
        target = f"{row.target:.2g}×" if row.target else ""
        verdicts = [verdict(row, figures, side) for side in OURS]
        lines.append([title, *(number(figures.get(side)) for side in COLUMNS), target, *verdicts])
    return table(["Work", *COLUMNS, "Target", "SQLite to Raw", "Postgres to Raw"], lines)


def load_table(loads: dict[str, Figures]) -> str:
    """The last three share a core. If they come near to 100% together, the run measured them and not the server."""
    lines = []
    for name, run in loads.items():
        generators = [run["probeCores"], run.get("providerCores", 0), run["postgresCpu"] / run["wall"]]
        shares = [f"{share:.0%}" if share else "" for share in (run["serverCores"], *generators)]
        lines.append([name, number(run["lagP50"]), number(run["lagP99"]), *shares])
    return table(["Run", "Median lag, ms", "p99 lag, ms", "Server's CPU", "Probe's", "Provider's", "Postgres's"], lines)


def rebuild_table(*, quick: bool) -> tuple[str, bool]:
    """Its output, and whether it succeeded."""
    command = [sys.executable, "-m", "benchmarks.rebuild", *(["--quick"] if quick else [])]
    done = subprocess.run(command, cwd=sides.ROOT, stdout=subprocess.PIPE, text=True)
    failure = f"{REBUILD} FAILED with status {done.returncode}\n" if done.returncode else ""
    return f"```\n{done.stdout}{failure}```\n", not failure


def chart(results: dict[Row, Figures], path: Path) -> None:
    from benchmarks.chart import draw

    rows = [row for row in results if row.target]
    if rows:
        ratios = {side: [ratio_of(row, results[row], side) for row in rows] for side in OURS}
        draw([row.title for row in rows], ratios, path)


def measure(bench: Bench, names: list[str]) -> dict[Row, Figures]:
    """A row that fails is reported and left out, so that it does not cost the others."""
    results = {}
    for name in names:
        began = time.monotonic()
        try:
            results[ROWS[name]] = ROWS[name].measure(bench)
        except RuntimeError as error:
            click.echo(f"{name} FAILED: {error}", err=True)
        else:
            figures = "; ".join(f"{side} {number(value)}" for side, value in results[ROWS[name]].items())
            click.echo(f"{name} ({time.monotonic() - began:.0f} s): {figures}", err=True)
    return results


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice([*ROWS, REBUILD]))
@click.option("--out", default="build/benchmarks", type=Path, show_default=True, help="The folder to write to.")
def main(rows: tuple[str, ...], out: Path) -> None:
    names = [name for name in ROWS if name in rows or not rows]
    sides.set_up()
    with provider.running() as running, sides.on_postgres() as postgres:
        bench = Bench(running, postgres)
        results = measure(bench, names)
    tables = [headline_table(results)] if results else []
    if bench.loads:
        tables.append(load_table(bench.loads))
    rebuilt = True
    if REBUILD in rows or not rows:
        text, rebuilt = rebuild_table(quick=not rows)
        tables.append(text)
    click.echo("\n".join(tables))
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.md").write_text("\n".join(tables))
    chart(results, out / "results.svg")
    sys.exit(len(results) < len(names) or not rebuilt)


if __name__ == "__main__":
    main()
