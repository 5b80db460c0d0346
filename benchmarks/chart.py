"""The chart of ratios."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = ("#2f5bd8", "#8fb0f5")


def draw(works: list[str], ratios: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes = figure.subplots()
    for index, (side, values) in enumerate(ratios.items()):
        places = [row + 0.4 * index - 0.2 for row in range(len(works))]
        bars = axes.barh(places, [value - 1 for value in values], 0.38, left=1, label=side, color=COLOURS[index])
        axes.bar_label(bars, [f"{value:.1f}×" for value in values], padding=3, fontsize=9)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1×", "2×", "5×", "10×", "20×", "50×"])
    axes.set_xticks([], minor=True)
    axes.set_xlim(0.5, 1.5 * max(map(max, ratios.values())))
    axes.set_yticks(range(len(works)), works)
    axes.invert_yaxis()
    axes.axvline(1, color="#444", linewidth=1)
    axes.set_xlabel(
        "Times better than Cloudflare Agents' fastest path\nOne core for each server; Postgres runs on another"
    )
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.legend(frameon=False, loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "perdure"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
