"""From samples to a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...._compat_api import checks
from .._tensor_base import Voxels, check_sparse

__all__ = ["sparse_collate", "sparse_collate_fn"]


def sparse_collate(inputs: Sequence[Voxels]) -> Any:
    """One tensor with the rows of all, and a further column of coords for the batch index."""
    strides = {tuple(check_sparse(x, "sparse_collate").stride) for x in inputs}
    if len(strides) != 1:
        raise ValueError(f"a batch needs samples of one stride, got strides {sorted(strides)}")
    coords = []
    for index, x in enumerate(inputs):
        own = checks.matrix(x.coords, "coords")
        batch = torch.full((len(own), 1), index, dtype=torch.int32, device=own.device)
        coords.append(torch.cat([own, batch] if x._batch_last else [batch, own], 1))
    feats = torch.cat([checks.as_tensor(x.feats, "feats") for x in inputs])
    return inputs[0]._new(feats, torch.cat(coords), inputs[0].stride)


def _collated(values: list[Any]) -> Any:
    if isinstance(values[0], np.ndarray | torch.Tensor):
        return torch.stack([checks.as_tensor(value, "each sample's value") for value in values])
    return sparse_collate(values) if isinstance(values[0], Voxels) else sparse_collate_fn(values)


def sparse_collate_fn(inputs: list[Any]) -> Any:
    """Collates dicts by key: stacks arrays, joins sparse tensors, and lists all else."""
    if not isinstance(inputs[0], dict):
        return inputs
    return {name: _collated([sample[name] for sample in inputs]) for name in inputs[0]}
