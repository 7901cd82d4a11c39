"""From voxel features to point features."""

from __future__ import annotations

import torch

from ....torchsparse.nn.functional import devoxelize as _points_first
from ....torchsparse.nn.functional.devoxelize import spdevoxelize

__all__ = ["calc_ti_weights", "spdevoxelize"]


def calc_ti_weights(
    coords: torch.Tensor, idx_query: torch.Tensor, scale: float = 1
) -> torch.Tensor:
    """As in version 2.1, but `idx_query` and the result are [8, N]."""
    return _points_first.calc_ti_weights(coords, idx_query.t(), scale).T.contiguous()
