"""Joins samples into a batch, with the batch index as the first column of the coordinates."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...._compat_api import checks
from .._common import floored

__all__ = ["SparseCollation", "batch_sparse_collate", "batched_coordinates", "sparse_collate"]


def batched_coordinates(
    coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> torch.Tensor:
    """[total, 1 + D] from a list of [N, D] tensors or arrays; floored if `dtype` is an integer.

    The result is on the CPU unless `device` is given.

    >>> batched_coordinates([torch.tensor([[0.5]]), torch.tensor([[-0.5]])]).tolist()
    [[0, 0], [1, -1]]
    """
    parts = [checks.as_tensor(part, "each sample's coordinates") for part in coords]
    if not parts or any(part.ndim != 2 or part.shape[1] != parts[0].shape[1] for part in parts):
        shapes = [list(part.shape) for part in parts]
        raise ValueError(f"expected a list of [N, D] coordinates with one D, got shapes {shapes}")
    batches = []
    for item, part in enumerate(parts):
        if not dtype.is_floating_point:
            part = floored(part.double() if part.dtype == torch.int64 else part)
        part = part.to("cpu" if device is None else device, dtype)
        batches.append(torch.nn.functional.pad(part, (1, 0), value=item))
    return torch.cat(batches)


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """(batched coordinates, features), and the labels if given: joined if tensors, else a list."""
    sizes = [len(part) for part in coords], [len(part) for part in feats]
    if sizes[0] != sizes[1]:
        raise ValueError(f"the samples have {sizes[0]} coordinates but {sizes[1]} features")
    if device is None and len(coords) and isinstance(coords[0], torch.Tensor):
        device = coords[0].device
    batch = (
        batched_coordinates(coords, dtype, device),
        torch.cat([checks.as_tensor(part, "each sample's features") for part in feats]),
    )
    if labels is None:
        return batch
    if not isinstance(labels[0], torch.Tensor | np.ndarray):
        return *batch, list(labels)
    return *batch, torch.cat(
        [torch.atleast_1d(checks.as_tensor(part, "labels")) for part in labels]
    )


def batch_sparse_collate(
    data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> tuple[Any, ...]:
    """A `collate_fn` for samples of (coordinates, features) or (coordinates, features, labels)."""
    coords, feats, *labels = zip(*data, strict=True)
    if len(labels) > 1:
        raise ValueError(f"a sample must have 2 or 3 parts, got {2 + len(labels)}")
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """`batch_sparse_collate` that, with a logged warning, leaves out the samples from the one that
    would take the batch past `limit_numpoints`."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Any]) -> tuple[Any, ...]:
        totals = list(itertools.accumulate(len(sample[0]) for sample in list_data))
        limit = self.limit_numpoints
        kept = sum(total <= limit for total in totals) if limit > 0 else len(totals)
        if totals and not kept:
            raise ValueError(f"the first sample has {totals[0]} points; limit_numpoints is {limit}")
        if kept < len(totals):
            logging.getLogger(__name__).warning(
                "keeping %d of %d samples to stay within %d points", kept, len(totals), limit
            )
        return batch_sparse_collate(list_data[:kept], self.dtype, self.device)
