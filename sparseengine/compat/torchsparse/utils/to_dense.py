"""From sparse to dense."""

from __future__ import annotations

from typing import Any

import torch

from ...._compat_api import checks, scatter_dense

__all__ = ["to_dense"]


def to_dense(feats: torch.Tensor, coords: torch.Tensor, spatial_range: Any) -> torch.Tensor:
    """[*spatial_range, C], zero at absent sites. `spatial_range` starts with the batch size."""
    if spatial_range is None:
        raise ValueError("a dense tensor needs a spatial_range: the batch size and three extents")
    rows = checks.int32_coordinates(coords)
    shape = checks.per_axis(spatial_range, rows.shape[1], "spatial_range", 0)
    feats = checks.row_features(feats, len(rows), rows.device, "coordinates")
    for axis, size in enumerate(shape):
        checks.check_range(rows[:, axis], f"in spatial_range {shape}, column {axis}", 0, size)
    return scatter_dense(feats, rows.long().unbind(1), shape, len(shape))
