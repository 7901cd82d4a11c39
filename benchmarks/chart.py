"""Draws the comparison as bars."""

from __future__ import annotations

from pathlib import Path

COLOURS = {
    "sparseengine": "#1b6ec2",
    "spconv": "#e08a1e",
    "torch": "#9a9a9a",
    "FMA peak": "#3c3c3c",
}


def draw(seconds: dict[str, dict[str, float]], title: str, path: Path) -> None:
    """`seconds[work][engine]`; each piece of work gets a panel with a scale of its own."""
    from matplotlib.figure import Figure

    rows = -(-len(seconds) // 2)
    figure = Figure(figsize=(9, 1.35 * rows + 0.4), layout="constrained")
    for index, (work, times) in enumerate(seconds.items()):
        axes = figure.add_subplot(rows, 2, index + 1)
        values = [1e3 * time for time in times.values()]
        bars = axes.barh(list(times), values, color=[COLOURS[name] for name in times])
        axes.bar_label(bars, [f"{value:,.{int(value < 100)}f} ms" for value in values], padding=3)
        axes.set(xlim=(0, 1.3 * max(values)), ylim=(len(COLOURS) - 0.5, -0.5), xticks=[])
        axes.set_title(work, loc="left", fontweight="bold", fontsize=10)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, dpi=90)
