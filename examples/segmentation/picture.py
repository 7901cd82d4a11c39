"""A scan from above: truth beside prediction."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sparseengine import io

_KNOWN = {"ground": "#d9c8a5", "vegetation": "#3c9a4b", "building": "#c8452f", "other": "#3465c8"}
_IGNORED_COLOR = "#808080"
_MAX_POINTS = 500_000


def _palette(names: Sequence[str]) -> np.ndarray:
    """A colour for each class, and last that of ignored points, whose index is -1."""
    spare = colormaps["tab10" if len(names) <= 10 else "tab20"]
    is_known = all(name in _KNOWN for name in names)
    colors = [_KNOWN[name] if is_known else spare(i % spare.N) for i, name in enumerate(names)]
    return np.array([to_rgb(color) for color in (*colors, _IGNORED_COLOR)])


def draw(
    path: Path,
    title: str,
    xyz: np.ndarray,
    labels: dict[str, np.ndarray],
    names: Sequence[str],
) -> None:
    """Save one panel for each array of class indices in `labels`."""
    rows = np.arange(0, len(xyz), 1 + len(xyz) // _MAX_POINTS)
    rows = rows[np.argsort(xyz[rows, 2])]  # the highest last, on top
    local, palette = xyz[rows] - xyz.min(0), _palette(names)
    light = (0.8 + 0.3 * np.linspace(0, 1, len(rows)))[:, None]
    figure = Figure(figsize=(5 * len(labels), 5.7), layout="constrained")
    for axes, (name, indices) in zip(figure.subplots(1, len(labels)), labels.items(), strict=True):
        colors = (palette[indices[rows]] * light).clip(0, 1)
        axes.scatter(*local.T[:2], s=min(8e5 / len(rows), 40), c=colors, linewidths=0)
        axes.set(title=name, aspect="equal", xmargin=0, ymargin=0)
    patches = [Patch(color=color) for color in palette[:-1]]
    legend = figure.legend(patches, names, loc="outside lower center", ncols=6, frameon=False)
    for text in (*legend.get_texts(), figure.suptitle(title)):
        text.set_parse_math(False)  # a $ in a user's name is no formula
    with io.atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110)
