"""From point features to voxel features."""

from __future__ import annotations

import torch

from ....._compat_api import RowMap, checks, reduce_rows, tracing
from ..._indices import checked_rows

__all__ = ["spvoxelize"]


@tracing.untraced
def spvoxelize(feats: torch.Tensor, coords: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """[voxels, C]: the sum of each voxel's points, divided by `counts` [voxels], or 0 if that is.

    `coords` [N] has the voxel of each point, or -1.
    """
    if checks.as_tensor(counts, "counts").ndim != 1:
        raise ValueError(f"counts must be [voxels], got {checks.describe(counts)}")
    voxels = checked_rows(coords, "the voxel of each point", 1, len(counts))
    feats = checks.row_features(feats, len(voxels), voxels.device, "points")
    checks.check_device(counts, "counts", voxels.device, "the points are")
    rows = RowMap(None, voxels, len(voxels), len(counts))
    # By way of the mean, since a sum could overflow float16. The factor is usually 1.
    mean, counts = reduce_rows(feats, rows, "mean"), counts[:, None]
    actual = rows.counts(voxels.device).to(torch.promote_types(feats.dtype, torch.float32))
    return mean * torch.where(counts == 0, 0, actual / counts).to(feats.dtype)
