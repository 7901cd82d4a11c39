"""From points to voxels, on NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ...._compat_api import Grid, checks, insert
from ....manager import CoordinateManager

__all__ = ["ravel_hash", "sparse_quantize"]


def ravel_hash(x: np.ndarray) -> np.ndarray:
    """uint64 [N]: the place of each row of integer [N, D] in the box around them all."""
    shifted = np.asarray(x, np.int64) - np.min(x, 0).astype(np.int64)
    return np.asarray(np.ravel_multi_index(tuple(shifted.T), shifted.max(0) + 1), np.uint64)


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """The sorted distinct int32 cells of points [N, 3].

    On request they come in a list, with each cell's first point and with each point's cell.

    >>> sparse_quantize(np.array([[2.5, 0, 0], [-0.5, 0, 0], [2.1, 0, 0]])).tolist()
    [[-1, 0, 0], [2, 0, 0]]
    """
    points = np.asarray(coords)
    if points.shape[1:] != (3,):
        raise ValueError(f"coords must be [points, 3], got shape {list(points.shape)}")
    cells = np.floor(points / np.array(checks.floats_per_axis(voxel_size, 3, "voxel_size", True)))
    if not (np.abs(cells) <= checks.INT32_MAX).all():
        raise ValueError("coords must be finite, and within the int32 range once in voxels")
    rows = torch.from_numpy(np.pad(cells.astype(np.int32), ((0, 0), (1, 0))))
    sites, *maps = insert(CoordinateManager(), rows, Grid((1, 1, 1), 1), True)
    results = [sites.coordinates()[:, 1:].numpy().copy()]
    for found, wanted in zip(maps, (return_index, return_inverse), strict=True):
        if wanted:
            results.append(np.arange(len(rows)) if found is None else found.long().numpy())
    return results if len(results) > 1 else results[0]
