"""Height above the ground points."""

from __future__ import annotations

import numpy as np

from ..io._extras import require


def require_scipy() -> None:
    require("scipy.interpolate", "Height above ground", "segmentation")


def height_above(ground: np.ndarray, xyz: np.ndarray, cell: float) -> np.ndarray:
    """Above a triangulation of `ground`, averaged in cells; beyond it, above the nearest cell.

    NaN if there is no ground.
    """
    from scipy import interpolate, spatial

    if not len(ground) or not len(xyz):
        return np.full(len(xyz), np.nan)
    cells = np.floor(ground[:, :2] / cell)
    corner = np.r_[cells.min(0) * cell, 0]
    cells -= cells.min(0)
    keys = cells[:, 0] * (cells[:, 1].max() + 1) + cells[:, 1]
    _, index, counts = np.unique(keys, return_inverse=True, return_counts=True)
    nodes = np.stack([np.bincount(index, axis) / counts for axis in (ground - corner).T], 1)
    xy = xyz[:, :2] - corner[:2]
    # The search for a point's triangle walks from the last one, so neighbours go together.
    order = np.lexsort((xy[:, 1], xy[:, 0] // cell))
    level = np.full(len(xy), np.nan)
    try:
        level[order] = interpolate.LinearNDInterpolator(nodes[:, :2], nodes[:, 2])(xy[order])
    except spatial.QhullError:  # fewer than three nodes, or all in a line
        level[:] = np.nan
    outside = np.isnan(level)
    level[outside] = nodes[spatial.KDTree(nodes[:, :2]).query(xy[outside])[1], 2]
    return xyz[:, 2] - level
