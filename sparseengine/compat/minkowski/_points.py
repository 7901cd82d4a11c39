"""The real-valued points of a field, and how they lie among sites."""

from __future__ import annotations

from typing import Any

import torch

from ..._compat_api import (
    Cells,
    Grid,
    RowMap,
    batch_items,
    checks,
    interpolation_map,
    point_map,
    sites_of,
)
from ...field import TensorField
from ...key import CoordinateKey
from ._common import floored


def native_points(coordinates: object) -> TensorField:
    """A native field without channels, from [N, 1 + D] with the batch index first."""
    rows = checks.as_tensor(coordinates, "coordinates")
    if rows.ndim != 2 or rows.shape[1] < 2:
        raise ValueError(
            f"coordinates must be [N, 1 + D], batch index first; got {checks.describe(rows)}"
        )
    batch = floored(rows[:, 0].round()) if rows.is_floating_point() else rows[:, 0]
    return TensorField(torch.empty(rows.shape[0], 0, device=rows.device), rows[:, 1:], batch)


class Points:
    """What the key of a field is bound to. It has what `Sites` has for pooling over batch items."""

    is_live = True

    def __init__(self, field: TensorField) -> None:
        self.field = field
        # For each tensor stride: the key of the occupied cells, and the maps that insertion gave.
        self.voxels: dict[Cells, tuple[Any, torch.Tensor | None, torch.Tensor | None]] = {}

    def __len__(self) -> int:
        return len(self.field)

    @property
    def rows(self) -> int:
        return self.field.shape[0]

    @property
    def device(self) -> torch.device:
        return self.field.device

    @property
    def batch_size(self) -> int:
        return self.field.batch_size

    def items(self) -> RowMap:
        return batch_items(self.field)

    def coordinates(self) -> torch.Tensor:
        points = self.field.points
        points = points if points.is_floating_point() else points.float()
        return torch.cat([self.field.batch[:, None].to(points.dtype), points], 1)

    def cells(self, sites: CoordinateKey) -> RowMap:
        """Carries each point to the row whose cell holds it, if there is one."""
        for key, _, inverse in self.voxels.values():
            if inverse is not None and key._sites == sites:
                return RowMap(None, inverse, self.rows, sites_of(sites).rows)
        return point_map(self.field, sites)


def corner_map(
    key: CoordinateKey, field: TensorField, dtype: torch.dtype
) -> tuple[RowMap, torch.Tensor]:
    """From the 2^D sites around each point to the point, and the weights [pairs, 1]."""
    sites = sites_of(key).live()
    return interpolation_map(sites, field, Grid(sites.stride, sites.batch_size), "corner", dtype)


def present_pairs(rows: RowMap, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The sites, the points and the weights of an interpolation, without the absent corners."""
    assert rows.sources is not None and rows.targets is not None
    found = rows.sources >= 0
    return rows.sources[found], rows.targets[found], weights.detach()[found, 0]
