"""Joins samples into a batch."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ._arguments import as_tensor, check_same_channels
from ._coords.grid import Grid, Origin, check_same_grid, hull, merged_origins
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


def _placement(grids: Sequence[Grid]) -> tuple[tuple[float, ...] | None, Origin | None]:
    """The voxel size and origin of a batch."""
    if len({grid.voxel_size for grid in grids}) > 1:
        warnings.warn(
            "the samples differ in voxel_size, so the batch has no voxel_size or origin, and at() "
            "and centers() will count in voxels; scale each sample's points instead",
            stacklevel=3,
        )
        return None, None
    if all(grid.origin is None for grid in grids):
        return grids[0].voxel_size, None
    origins = [
        origin
        for grid in grids
        for origin in grid.origins() * (1 if grid.origin_count else max(grid.batch_size, 1))
    ]
    return grids[0].voxel_size, merged_origins(origins)


def _join_tensors(samples: Sequence[SparseTensor]) -> SparseTensor:
    features, starts = _joined_features(samples), _first_items(samples)
    grids = [x._sites.live().grid for x in samples]
    for grid in grids:
        check_same_grid(Grid(grids[0].stride, 0), grid)
    rows = [
        x._sites.coordinates() + x._sites.coordinates().new_tensor([start] + [0] * x.ndim)
        for x, start in zip(samples, starts, strict=False)
    ]
    grid = Grid(grids[0].stride, starts[-1], hull(grids), *_placement(grids))
    return SparseTensor(features, key_of(insert(CoordinateManager(), torch.cat(rows), grid).sites))


def _join_plain(samples: Sequence[torch.Tensor], stacked: bool) -> torch.Tensor:
    first, axis = samples[0], 0 if stacked else 1
    for sample in samples:
        if sample.ndim != first.ndim or sample.shape[axis:] != first.shape[axis:]:
            raise ValueError(
                f"cannot {'stack' if stacked else 'concatenate'} samples of shapes "
                f"{list(first.shape)} and {list(sample.shape)}"
            )
    return torch.stack(list(samples)) if stacked else torch.cat(list(samples))


def _join_fields(samples: Sequence[TensorField]) -> TensorField:
    features, starts = _joined_features(samples), _first_items(samples)
    batch = torch.cat([field.batch + start for field, start in zip(samples, starts, strict=False)])
    return TensorField(
        features, torch.cat([field.points for field in samples]), batch, batch_size=starts[-1]
    )


def _join(samples: Sequence[Any], stacked: bool, stacked_parts: Collection[object] = ()) -> Any:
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
        return _join_plain([as_tensor(sample, "a sample") for sample in samples], stacked)
    if isinstance(first, Mapping):
        if any(sample.keys() != first.keys() for sample in samples):
            raise ValueError(f"every sample must have the keys {list(first)}")
        return {
            name: _join([sample[name] for sample in samples], stacked or name in stacked_parts)
            for name in first
        }
    if isinstance(first, tuple | list):
        if any(len(sample) != len(first) for sample in samples):
            raise ValueError(f"every sample must have {len(first)} parts")
        parts = [
            _join(part, stacked or name in stacked_parts)
            for name, part in zip(_part_names(first), zip(*samples, strict=True), strict=True)
        ]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    return torch.utils.data.default_collate(list(samples))


def _part_names(sample: Any) -> list[object]:
    if isinstance(sample, tuple | list):
        return list(getattr(sample, "_fields", range(len(sample))))
    return list(sample) if isinstance(sample, Mapping) else []


@untraced
def collate(samples: Sequence[Any], *, stack: Collection[str | int] = ()) -> Any:
    """Join samples into a batch: the `collate_fn` for a `DataLoader` of sparse data.

    Args:
        samples: One or more samples of the same structure. Each is a sparse tensor or a field with
            features [N_i, C], a tensor or array [N_i, ...], anything else that torch can collate,
            or a tuple, list or dict of these.
        stack: The parts of a sample whose tensors belong to the whole sample, like a pose or an
            image: keys of a dict, fields of a named tuple, or positions in another tuple or a list.
            Give it to a `DataLoader` with `functools.partial`.

    Returns:
        One value with the structure of a sample.
        - Sparse tensors and fields become the items of one batch, with features [sum of N_i, C].
          Each item keeps its origin. A batch has one voxel size: if the samples differ in that, it
          and the origins are dropped, with a warning.
        - Tensors and arrays in the parts that `stack` names become [len(samples), ...].
        - Other tensors and arrays with at least one axis are taken to be per row, like labels, and
          are concatenated into a tensor [sum of N_i, ...].
        - The rest goes through torch's `default_collate`.

    >>> sample = TensorField(torch.ones(5, 1), torch.rand(5, 3)), torch.zeros(5), torch.eye(4), 7
    >>> field, labels, poses, classes = collate([sample, sample], stack=[2])
    >>> field.batch_size, labels.shape, poses.shape, classes.tolist()
    (2, torch.Size([10]), torch.Size([2, 4, 4]), [7, 7])
    """
    if len(samples) == 0:
        raise ValueError("collate needs at least one sample")
    if isinstance(stack, str) or not isinstance(stack, Collection):
        raise TypeError(f"stack must be a list of keys or positions, got {stack!r}")
    names = _part_names(samples[0])
    if unknown := [name for name in stack if name not in names]:
        raise ValueError(f"stack names {unknown}, but a sample has the parts {names}")
    return _join(samples, False, stack)
