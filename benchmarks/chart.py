"""The chart of ratios."""

import math
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = ("#2f5bd8", "#8fb0f5")
TICKS = (0.5, 1, 2, 5, 10, 20, 50, 100)


def draw(works: list[str], ratios: dict[str, list[float | None]], path: Path) -> None:
    """A side has None for a work that it was not measured on."""
    figure = Figure(figsize=(9, 1.2 + 0.42 * len(works)), layout="constrained")
    axes = figure.subplots()
    drawn = []
    for index, (side, values) in enumerate(ratios.items()):
        measured = {row + 0.4 * index - 0.2: value for row, value in enumerate(values) if value and value < math.inf}
        widths = [value - 1 for value in measured.values()]
        bars = axes.barh(list(measured), widths, 0.38, left=1, label=side, color=COLOURS[index])
        axes.bar_label(bars, [f"{value:.1f}×" for value in measured.values()], padding=3, fontsize=9)
        drawn += measured.values()
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick}×" for tick in TICKS])
    axes.set_xticks([], minor=True)
    axes.set_xlim(min([1, *drawn]) / 1.5, 1.5 * max([2, *drawn]))
    axes.set_yticks(range(len(works)), works)
    axes.invert_yaxis()
    axes.axvline(1, color="#444", linewidth=1)
    axes.set_xlabel(
        "Times better than Cloudflare Agents' fastest path, on one core.\n"
        "That path makes its own tokens. Perdure reads them over HTTPS."
    )
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.legend(frameon=False, loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "perdure"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
