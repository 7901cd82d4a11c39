"""Combines sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._compat_api import tracing
from ._sites import merged
from ._tensor_base import Voxels, check_sparse
from .tensor import SparseTensor

__all__ = ["cat", "generative_add"]


def cat(inputs: Sequence[Voxels]) -> Any:
    """Joins channels row by row, on the first tensor's coordinates. It drops `spatial_range`."""
    feats = torch.cat([check_sparse(x, "cat").feats for x in inputs], 1)
    result = inputs[0]._with_feats(feats)
    if isinstance(result, SparseTensor):
        result.spatial_range = None
    return result


@tracing.untraced
def generative_add(a: Voxels, b: Voxels) -> Any:
    """The sum on the sorted union of the sites, with the stride and caches of the larger tensor."""
    rows = torch.cat([check_sparse(x, "generative_add")._batch_first() for x in (a, b)])
    feats, coords = merged(torch.cat([a.feats, b.feats]), rows, a._batch_last, "sum")
    result = (a if len(a.feats) >= len(b.feats) else b)._with_feats(feats)
    result.coords = coords
    return result
