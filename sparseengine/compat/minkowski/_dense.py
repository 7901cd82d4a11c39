"""The dense and COO forms of a sparse tensor."""

from __future__ import annotations

from typing import Any

import torch

from ..._compat_api import Cells, checks, recording, scatter_dense
from ._common import axis_values
from ._key import CoordinateMapKey

_Result = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _corner(key: CoordinateMapKey, value: Any, name: str) -> torch.Tensor:
    """int64 [1, D]"""
    if isinstance(value, torch.Tensor):
        value = value.flatten() if value.ndim else value
        if recording.is_recording():
            given = value.long().expand(1, len(key._stride))
            aligned = given % given.new_tensor(_steps(key)) == 0
            return recording.required(
                given, aligned, f"{name} must be a multiple of the tensor stride"
            )
    corner = axis_values(value, len(key._stride), name, checks.INT32_MIN)
    if any(at % step for at, step in zip(corner, _steps(key), strict=True)):
        raise ValueError(
            f"{name} {list(corner)} must be a multiple of the tensor stride {list(key._stride)}"
        )
    return torch.tensor([corner], device=key._sites.device)


def _steps(key: CoordinateMapKey) -> Cells:
    return tuple(max(step, 1) for step in key._stride)


def _least(key: CoordinateMapKey) -> torch.Tensor:
    sites = key._set.coordinates()[:, 1:].long()
    if recording.is_recording():  # The first site, or else zeros, stands in for a row.
        spare = torch.cat([sites, sites.new_zeros(1, sites.shape[1])])[:1]
        return torch.cat([sites, spare]).amin(0, keepdim=True)
    return sites.amin(0, keepdim=True) if len(sites) else sites.new_zeros(1, sites.shape[1])


def _indices(
    key: CoordinateMapKey, corner: torch.Tensor | int, contract: bool, shape: Cells | None
) -> tuple[torch.Tensor, Cells]:
    """int64 [1 + D, rows] and (batch size, *size), which is checked to hold them."""
    indices = key._set.coordinates().long()
    indices = torch.cat([indices[:, :1], indices[:, 1:] - corner], 1)
    if contract:
        indices //= indices.new_tensor((1, *_steps(key)))
    if recording.is_recording():  # `scatter_dense` then checks that they fit.
        sizes = [recording.item_count(axis) for axis in indices.unbind(1)[1:]]
        return indices.T, shape or (key._sites.batch_size, *sizes)
    if not len(indices):
        return indices.T, shape or (key._sites.batch_size, *[0] * len(key._stride))
    low, high = (side.tolist() for side in indices.aminmax(dim=0))
    if min(low) < 0:
        raise ValueError(
            f"the least index would be {low[1:]}; pass a minimum coordinate that is not above "
            f"{_least(key)[0].tolist()}"
        )
    if shape is None:
        shape = key._sites.batch_size, *(last + 1 for last in high[1:])
    if any(last >= size for last, size in zip(high, shape, strict=True)):
        raise ValueError(f"indices up to {high} do not fit a batch and grid of {list(shape)}")
    return indices.T, shape


def to_dense(
    key: CoordinateMapKey, features: torch.Tensor, shape: Any, minimum: Any, contract: bool
) -> _Result:
    if shape is not None:
        batch_size, _, *size = checks.per_axis(tuple(shape), 2 + len(key._stride), "shape", -1)
        shape = batch_size, *size
    corner = _least(key) if minimum is None else _corner(key, minimum, "min_coordinate")
    indices, shape = _indices(key, 0 if minimum is None else corner, contract, shape)
    stride = torch.tensor(key._stride, dtype=torch.int32)
    return scatter_dense(features, indices.unbind(), shape, 1), corner.int(), stride


def to_coo(
    key: CoordinateMapKey, features: torch.Tensor, minimum: Any, maximum: Any, contract: bool
) -> _Result:
    corner = _least(key) if minimum is None else _corner(key, minimum, "min_coords")
    unit = corner.new_tensor(_steps(key)) if contract else 1
    shape = None
    if maximum is not None:
        size = (_corner(key, maximum, "max_coords") - corner) // unit + 1
        shape = key._sites.batch_size, *size[0].tolist()
    indices, shape = _indices(key, corner, contract, shape)
    coo = torch.sparse_coo_tensor(
        indices, features, (*shape, features.shape[1]), check_invariants=False
    )
    return coo, (corner // unit).int(), torch.tensor(key._stride, dtype=torch.int32)
