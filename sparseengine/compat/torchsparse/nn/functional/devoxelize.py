"""From voxel features to point features."""

from __future__ import annotations

import torch

from ....._compat_api import RowMap, checks, reduce_rows, tracing
from ..._indices import checked_rows

__all__ = ["calc_ti_weights", "spdevoxelize"]


@torch.no_grad()
def calc_ti_weights(
    coords: torch.Tensor, idx_query: torch.Tensor, scale: float = 1
) -> torch.Tensor:
    """[N, 8]: the trilinear weights of the corners around each point, z fastest.

    The first three columns of `coords` are the points, and corners are `scale` apart. Those with -1
    in `idx_query` [N, 8] leave their share to the others.
    """
    points = checks.matrix(coords, "coords")[:, :3]
    if points.shape[1] != 3 or idx_query.shape != (len(points), 8):
        raise ValueError(
            f"expected points with 3 columns and 8 corners for each, got {checks.describe(coords)} "
            f"and corners for {list(idx_query.shape)}"
        )
    above = points / scale - (points / scale).floor()
    x, y, z = torch.stack([1 - above, above], 2).unbind(1)
    weights = (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None, :]).flatten(1)
    weights = weights.masked_fill(idx_query == -1, 0)
    return weights / (weights.sum(1, keepdim=True) + 1e-8)


@tracing.untraced
def spdevoxelize(feats: torch.Tensor, coords: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """[N, C]: the sum of the rows of `feats` that `coords` [N, 8] names, times `weights` [N, 8].

    A corner of -1 is absent. The weights get no gradient.
    """
    feats = checks.matrix(feats, "feats")
    corners = checked_rows(coords, "the corners", 2, len(feats))
    if corners.shape[1] != 8 or checks.as_tensor(weights, "weights").shape != corners.shape:
        raise ValueError(
            "the corners and their weights must both be [points, 8], got "
            f"{list(corners.shape)} and {list(weights.shape)}"
        )
    for name, tensor in (("the corners", corners), ("weights", weights)):
        checks.check_device(tensor, name, feats.device, "the features are")
    count = len(corners)
    points = torch.arange(8 * count, dtype=torch.int32, device=feats.device) // 8
    rows = RowMap(corners.flatten(), points, len(feats), count, (8 * count, 8))
    return reduce_rows(feats, rows, "sum", weights.detach().reshape(-1, 1))
