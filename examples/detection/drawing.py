"""A sweep and its boxes, seen from above."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from torch import Tensor

from sparseengine import ops

_STYLES = [("crimson", "solid"), ("forestgreen", "dashed"), ("darkorange", "dotted")]


def draw(
    file: BinaryIO,
    title: str,
    points: Tensor,
    boxes: Mapping[str, Tensor],
    bounds: Sequence[float],
    headings: bool = False,
) -> None:
    """Write a PNG with up to three named sets of boxes, over the x and y range of `bounds`.

    With `headings`, a stroke runs from each box's centre to its front.
    """
    figure = Figure(figsize=(9, 9), dpi=120, layout="constrained")
    axes = figure.subplots()
    x, y, z = points[points[:, 2].argsort(), :3].T.numpy()
    axes.scatter(x, y, s=1, c=z, cmap="Blues", vmin=bounds[2], vmax=bounds[5] - 1, linewidths=0)
    for (name, each), (color, line) in zip(boxes.items(), _STYLES, strict=False):
        footprints = ops.box_corners(each)[:, :4, :2].numpy()
        style: dict[str, Any] = {"facecolors": "none", "edgecolors": color, "linestyles": line}
        if headings:
            strokes = np.stack([footprints.mean(1), footprints[:, 1:3].mean(1)], 1)
            axes.add_collection(LineCollection(list(strokes), colors=color, linewidths=0.8))
        axes.add_collection(
            PolyCollection(list(footprints), label=f"{name} ({len(each)})", **style)
        )
    axes.set(xlim=bounds[0::3], ylim=bounds[1::3], xlabel="x, m", ylabel="y, m", aspect="equal")
    axes.set_title(title, parse_math=False)
    axes.legend(loc="upper right")
    figure.savefig(file, format="png")
