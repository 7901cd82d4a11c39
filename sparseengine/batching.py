"""Joins samples into a batch."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ._arguments import as_tensor, check_same_channels
from ._coords.grid import Grid, check_same_grid, hull
from ._coords.live import insert
from ._torch.tracing import untraced
from .field import TensorField
from .key import key_of
from .manager import CoordinateManager
from .tensor import SparseTensor

__all__ = ["collate"]


def _joined_features(samples: Sequence[Any]) -> torch.Tensor:
    for sample in samples:
        check_same_channels(samples[0].features, sample.features)
        if sample.ndim != samples[0].ndim:
            raise ValueError(f"cannot batch {samples[0].ndim}D samples with {sample.ndim}D samples")
    return torch.cat([sample.features for sample in samples])


def _first_items(samples: Sequence[Any]) -> list[int]:
    """Where each sample starts in the batch, then the batch size. Empty samples count too."""
    return list(itertools.accumulate((max(sample.batch_size, 1) for sample in samples), initial=0))


def _join_tensors(samples: Sequence[SparseTensor]) -> SparseTensor:
    features, starts = _joined_features(samples), _first_items(samples)
    grids = [x._sites.live().grid for x in samples]
    for grid in grids:
        check_same_grid(Grid(grids[0].stride, 0), grid)
    sizes, origins = {grid.voxel_size for grid in grids}, {grid.origin for grid in grids}
    rows = [
        x._sites.coordinates() + x._sites.coordinates().new_tensor([start] + [0] * x.ndim)
        for x, start in zip(samples, starts, strict=False)
    ]
    placed = len(sizes) == len(origins) == 1
    if not placed:
        warnings.warn(
            "the samples differ in voxel_size or origin, so the batch has neither, and at() and "
            "centers() will count in voxels; shift or scale each sample's points instead",
            stacklevel=2,
        )
    grid = Grid(
        grids[0].stride,
        starts[-1],
        hull(grids),
        *((sizes.pop(), origins.pop()) if placed else ()),
    )
    return SparseTensor(features, key_of(insert(CoordinateManager(), torch.cat(rows), grid).sites))


def _join_rows(samples: Sequence[torch.Tensor]) -> torch.Tensor:
    first = samples[0]
    for sample in samples:
        if sample.ndim != first.ndim or sample.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"cannot concatenate samples of shapes {list(first.shape)} and {list(sample.shape)}"
            )
    return torch.cat(list(samples))


def _join_fields(samples: Sequence[TensorField]) -> TensorField:
    features, starts = _joined_features(samples), _first_items(samples)
    batch = torch.cat([field.batch + start for field, start in zip(samples, starts, strict=False)])
    return TensorField(
        features, torch.cat([field.points for field in samples]), batch, batch_size=starts[-1]
    )


@untraced
def collate(samples: Sequence[Any]) -> Any:
    """Join samples into a batch: the `collate_fn` for a `DataLoader` of sparse data.

    Args:
        samples: One or more samples of the same structure. Each is a sparse tensor or a field with
            features [N_i, C], a tensor or array [N_i, ...], anything else that torch can collate,
            or a tuple, list or dict of these.

    Returns:
        One value with the structure of a sample.
        - Sparse tensors and fields become the items of one batch, with features [sum of N_i, C]. A
          batch has one voxel size and origin: if the samples differ in either, both are dropped,
          with a warning.
        - Tensors and arrays with at least one axis are taken to be per row, like labels, and are
          concatenated into a tensor [sum of N_i, ...].
        - The rest goes through torch's `default_collate`.

    >>> sample = TensorField(torch.ones(5, 1), torch.rand(5, 3)), torch.zeros(5), 7
    >>> field, labels, classes = collate([sample, sample])
    >>> field.batch_size, labels.shape, classes.tolist()
    (2, torch.Size([10]), [7, 7])
    """
    if len(samples) == 0:
        raise ValueError("collate needs at least one sample")
    first = samples[0]
    for kind, join in ((SparseTensor, _join_tensors), (TensorField, _join_fields)):
        matches = [isinstance(sample, kind) for sample in samples]
        if all(matches):
            return join(samples)
        if any(matches):
            raise TypeError(
                f"cannot batch a {kind.__name__} with a "
                f"{type(samples[matches.index(False)]).__name__}"
            )
    if isinstance(first, torch.Tensor | np.ndarray) and first.ndim:
        return _join_rows([as_tensor(sample, "a sample") for sample in samples])
    if isinstance(first, Mapping):
        if any(sample.keys() != first.keys() for sample in samples):
            raise ValueError(f"every sample must have the keys {list(first)}")
        return {name: collate([sample[name] for sample in samples]) for name in first}
    if isinstance(first, tuple | list):
        if any(len(sample) != len(first) for sample in samples):
            raise ValueError(f"every sample must have {len(first)} parts")
        parts = [collate(part) for part in zip(*samples, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    return torch.utils.data.default_collate(list(samples))
