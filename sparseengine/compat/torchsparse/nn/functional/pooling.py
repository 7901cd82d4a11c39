"""Pools each batch item into one row. An empty item gives zeros."""

from __future__ import annotations

import torch

from ..... import functional
from ..._tensor_base import Voxels, check_sparse

__all__ = ["global_avg_pool", "global_max_pool"]


def _pooled(x: Voxels, reduce: str) -> torch.Tensor:
    batch = check_sparse(x, "global pooling")._batch_first()[:, 0]
    return functional.segment_reduce(x.feats, batch, reduce)


def global_avg_pool(inputs: Voxels) -> torch.Tensor:
    return _pooled(inputs, "mean")


def global_max_pool(inputs: Voxels) -> torch.Tensor:
    return _pooled(inputs, "max")
