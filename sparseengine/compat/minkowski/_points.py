"""The real-valued points of a field, and how they lie among sites."""

from __future__ import annotations

from typing import Any

import torch

from ..._arguments import as_tensor, check_device, describe
from ..._backends.maps import RowMap
from ..._frame import Cells
from ...field import TensorField
from ...functional._interpolation import corners_around
from ...functional._voxelization import point_map
from ...key import CoordinateKey
from ._common import floored


def native_points(coordinates: object) -> TensorField:
    """A native field without channels, from [N, 1 + D] with the batch index first."""
    rows = as_tensor(coordinates, "coordinates")
    if rows.ndim != 2 or rows.shape[1] < 2:
        raise ValueError(f"coordinates must be [N, 1 + D], batch index first; got {describe(rows)}")
    batch = floored(rows[:, 0].round()) if rows.is_floating_point() else rows[:, 0]
    return TensorField(torch.empty(len(rows), 0, device=rows.device), rows[:, 1:], batch)


class Points:
    """What the key of a field is bound to."""

    def __init__(self, field: TensorField) -> None:
        self.field = field
        # For each tensor stride: the key of the occupied cells, and the maps that insertion gave.
        self.voxels: dict[Cells, tuple[Any, torch.Tensor | None, torch.Tensor | None]] = {}

    def __len__(self) -> int:
        return len(self.field)

    @property
    def device(self) -> torch.device:
        return self.field.device

    @property
    def batch_size(self) -> int:
        return self.field.batch_size

    def _items(self) -> RowMap:
        return self.field._items()

    def coordinates(self) -> torch.Tensor:
        points = self.field.points
        points = points if points.is_floating_point() else points.float()
        return torch.cat([self.field.batch[:, None].to(points.dtype), points], 1)

    def cells(self, sites: CoordinateKey) -> RowMap:
        """Carries each point to the row whose cell holds it, if there is one."""
        for key, _, inverse in self.voxels.values():
            if inverse is not None and key._sites == sites:
                return RowMap(None, inverse, len(self), len(sites))
        return point_map(self.field, sites)


def interpolation_map(
    sites: CoordinateKey, field: TensorField, dtype: torch.dtype
) -> tuple[RowMap, torch.Tensor]:
    """From the 2^D sites around each point to the point, and the weights [pairs, 1]."""
    check_device(field.points, "coordinates", sites.device, "the sites are")
    frame = sites._frame._replace(voxel_size=None, origin=None)
    cells, weights, points = corners_around(field, frame, "corner", dtype)
    return RowMap(sites.manager._locate(sites, cells), points, len(sites), len(field)), weights


def present_pairs(rows: RowMap, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The sites, the points and the weights of an interpolation, without the absent corners."""
    assert rows.sources is not None and rows.targets is not None
    found = rows.sources >= 0
    return rows.sources[found], rows.targets[found], weights.detach()[found, 0]
