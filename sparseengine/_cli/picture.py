"""Pictures of labelled scans, from a sample of their points."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .. import io
from ..io._extras import require

_KNOWN = {"ground": "#d9c8a5", "vegetation": "#4a9e52", "building": "#d0533b", "other": "#3b6fd4"}
_UNSCORED_COLOR = "#808080"
_MAX_POINTS = 1_500_000
_MAX_PIXELS = 1100
_TURN, _ELEVATION = np.radians(35), np.radians(38)  # of the oblique view


def require_matplotlib() -> None:
    require("matplotlib.figure", "A picture", "segmentation")


class Sample:
    """Keeps a bounded share of `total` points, with columns of class indices."""

    def __init__(self, total: int) -> None:
        self._share, self._rng = _MAX_POINTS / max(total, 1), np.random.default_rng(0)
        self._parts: list[tuple[np.ndarray, ...]] = []

    def add(self, xyz: np.ndarray, *indices: np.ndarray) -> None:
        rows = self._rng.random(len(xyz)) < self._share
        self._parts.append(tuple(values[rows] for values in (xyz, *indices)))

    def columns(self) -> list[np.ndarray]:
        return [np.concatenate(parts) for parts in zip(*self._parts, strict=True)]


def _palette(names: Sequence[str]) -> np.ndarray:
    """A colour for each class, and last that of points without one, whose index is -1."""
    from matplotlib import colormaps
    from matplotlib.colors import to_rgb

    spare = colormaps["tab10" if len(names) <= 10 else "tab20"]
    is_known = all(name in _KNOWN for name in names)
    colors = [_KNOWN[name] if is_known else spare(i % spare.N) for i, name in enumerate(names)]
    return np.array([to_rgb(color) for color in (*colors, _UNSCORED_COLOR)])


def _render(xyz: np.ndarray, colors: np.ndarray, oblique: bool) -> np.ndarray:
    """An image of the nearest point in each pixel, darkened where its neighbours are nearer."""
    if not len(xyz):
        return np.ones((1, 1, 3))
    low, high = np.percentile(xyz, [0.1, 99.9], axis=0)
    margin = 0.1 * (high - low).max()  # a stray point must not shrink the rest to a dot
    inside = np.all((xyz >= low - margin) & (xyz <= high + margin), axis=1)
    if not inside.any():
        inside[:] = True
    (right, up, near), colors = (xyz[inside] - low).T, colors[inside]
    spacing = np.sqrt(np.ptp(right) * np.ptp(up) / len(right))
    if oblique:
        turned = (right + 1j * up) * np.exp(1j * _TURN)
        raised = (near - 1j * turned.imag) * np.exp(1j * _ELEVATION)
        right, up, near = turned.real, raised.real, raised.imag
    pixel = max(max(np.ptp(right), np.ptp(up)) / _MAX_PIXELS, spacing / 3) or 1.0
    dot = int(np.clip(np.ceil(1.6 * spacing / pixel), 1, 5))
    rows, columns = (((a - a.min()) / pixel).astype(int) for a in (-up, right))
    order = np.argsort(near)
    # Each pixel holds the rank of its nearest point; the last entry of a table is the background's.
    ranks = np.full((rows.max() + dot + 2, columns.max() + dot + 2), -1)
    for row, column in np.ndindex(dot, dot):
        places = rows[order] + row + 1, columns[order] + column + 1
        np.maximum.at(ranks, places, np.arange(len(order)))
    depth = np.append(near[order], -np.inf)[ranks] / (dot * pixel)
    with np.errstate(invalid="ignore"):
        steps = [np.roll(depth, shift, axis) - depth for shift in (-1, 1) for axis in (0, 1)]
    shadow = np.log1p(np.nan_to_num(steps, posinf=0).clip(min=0)).mean(0)
    return (
        np.r_[colors[order], [[1, 1, 1]]][ranks] * (0.45 + 0.55 * np.exp(-1.3 * shadow))[..., None]
    )


def draw(
    path: Path,
    title: str,
    xyz: np.ndarray,
    panels: dict[str, tuple[np.ndarray, bool]],
    names: Sequence[str],
) -> None:
    """Save a panel for each pair of class indices and whether to view them obliquely."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    palette = _palette(names)
    images = [_render(xyz, palette[indices], oblique) for indices, oblique in panels.values()]
    widths = np.clip([image.shape[1] / image.shape[0] for image in images], 0.4, 2)
    figure = Figure(figsize=(max(4.6 * widths.sum(), 6), 5.7), layout="constrained")
    panes = figure.subplots(1, len(panels), width_ratios=widths)
    for axes, name, image in zip(panes, panels, images, strict=True):
        axes.imshow(image)
        axes.set_title(name)
        axes.set_axis_off()
    patches = [Patch(color=color) for color in palette[:-1]]
    legend = figure.legend(patches, names, loc="outside lower center", ncols=6, frameon=False)
    for text in (*legend.get_texts(), figure.suptitle(title)):
        text.set_parse_math(False)  # a $ in a user's name is no formula
    with io.atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=120)


def require_viewer() -> None:
    io.to_open3d(io.PointCloud(np.zeros((1, 3))))


def show(path: Path, label: str) -> None:
    """Open a labelled file in Open3D, thinned to what a viewer can turn."""
    every = -(-sum(1 for _ in io.read_chunks(path)) // 10)
    parts = [np.c_[chunk.xyz[::every], chunk[label][::every]] for chunk in io.read_chunks(path)]
    points = np.concatenate(parts)
    try:
        io.show(points, points[:, 3].astype(int), title=path.name)
    except RuntimeError as error:
        raise OSError(f"--show: {error}") from error
