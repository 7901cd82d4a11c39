"""Keeps the rows in a box."""

from __future__ import annotations

from typing import Any

import torch

from ....._compat_api import checks
from ..._tensor_base import Voxels, check_sparse

__all__ = ["spcrop"]


def spcrop(input: Voxels, coords_min: Any = None, coords_max: Any = None) -> Any:
    """The rows whose first three columns are from `coords_min` up to, but without, `coords_max`.

    In version 2.1 those columns are the batch index, x and y.
    """
    columns = check_sparse(input, "spcrop").coords[:, :3]
    inside = torch.ones_like(columns, dtype=torch.bool)
    limits = ("coords_min", coords_min, torch.ge), ("coords_max", coords_max, torch.lt)
    for name, limit, compare in limits:
        if limit is not None:
            cells = [int(value) for value in checks.floats_per_axis(limit, 3, name)]
            inside &= compare(columns, torch.tensor(cells, device=columns.device))
    kept = inside.all(1)
    return input._new(input.feats[kept], input.coords[kept], input.stride)
