"""From points to voxels with a fixed number of slots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...._compat_api import RowMap, checks, tracing
from .._sites import new_grid

__all__ = ["PointToVoxel", "gather_features_by_pc_voxel_id"]


class PointToVoxel:
    """Sorts points [N, F] into cells floor((xyz - lower) / vsize_xyz), in float32.

    `coors_range_xyz` lists the lower bounds and then the upper ones, which are excluded. Voxels
    come in the order of their first points and keep their earliest ones. Results never share
    memory with those of another call, and are on the device of the points.

    >>> voxelizer = PointToVoxel([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 100, 5)
    >>> voxels, indices, counts = voxelizer(torch.tensor([[2.5, 0.5, 1.5]]))
    >>> voxels.shape, indices.tolist(), counts.tolist()
    (torch.Size([1, 5, 3]), [[1, 0, 2]], [1])
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self.ndim, self.device = (
            checks.integer(len(vsize_xyz), "len(vsize_xyz)", 1, checks.MAX_AXES),
            torch.device(device),
        )
        size = np.array(
            checks.floats_per_axis(vsize_xyz, self.ndim, "vsize_xyz", True), np.float32
        )[::-1]
        limits = checks.floats_per_axis(coors_range_xyz, 2 * self.ndim, "coors_range_xyz")
        lower, upper = np.array(limits, np.float32).reshape(2, -1)[:, ::-1]
        # As in the original, these attributes list the axes in reverse: z, y, x.
        self.vsize, self.coors_range = size.tolist(), [*lower.tolist(), *upper.tolist()]
        self.grid_size = [
            checks.integer(int(cells), "the number of cells in coors_range_xyz")
            for cells in np.floor((upper - lower) / size + np.float32(0.5))
        ]
        self.num_point_features = checks.integer(
            num_point_features, "num_point_features", self.ndim
        )
        self.max_num_voxels = checks.integer(max_num_voxels, "max_num_voxels", 1, checks.MAX_ROWS)
        self.max_num_points_per_voxel = checks.integer(
            max_num_points_per_voxel, "max_num_points_per_voxel"
        )

    def __call__(
        self, pc: torch.Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[torch.Tensor, ...]:
        """Voxels [M, slots, F], their int32 (z, y, x) indices [M, D] and their int32 counts [M].

        Unused slots hold zeros, or with `empty_mean` the mean of the used ones.
        """
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    @tracing.untraced
    def generate_voxel_with_id(
        self, pc: torch.Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[torch.Tensor, ...]:
        """As a call, followed by each point's voxel: int64 [N], or -1 if it has none."""
        points = checks.as_tensor(pc, "the points").detach()
        if points.ndim != 2 or points.shape[1] != self.num_point_features:
            raise ValueError(
                f"the points must be [N, {self.num_point_features}], got {checks.describe(points)}"
            )
        points = points if points.dtype == torch.float64 else points.float()
        lower, size = points.new_tensor([self.coors_range[: self.ndim], self.vsize])
        cells = ((points[:, : self.ndim].flip(1) - lower) / size).floor()
        inside = ((cells >= 0) & (cells < cells.new_tensor(self.grid_size))).all(1)
        grid = new_grid(torch.nn.functional.pad(cells[inside].int(), (1, 0)), self.grid_size, 1)
        count, slots = min(len(grid.key), self.max_num_voxels), self.max_num_points_per_voxel

        owners = torch.full((len(points),), -1, dtype=torch.int32, device=points.device)
        owners[inside] = (
            torch.arange(grid.rows, dtype=torch.int32, device=points.device)
            if grid.inverse is None
            else grid.inverse
        )
        owners[owners >= count] = -1
        members = RowMap(None, owners, len(points), count).earliest(slots)
        used = members >= 0
        counts = used.sum(1)
        voxels = points.new_zeros(count, slots, points.shape[1], dtype=torch.float32)
        voxels[used] = points[members[used]].float()
        if empty_mean:
            means = voxels.sum(1, keepdim=True) / counts[:, None, None]
            voxels = torch.where(used[..., None], voxels, means)
        return voxels, grid.cells()[:count, 1:].contiguous(), counts.int(), owners.long()


def gather_features_by_pc_voxel_id(
    seg_res_features: torch.Tensor, pc_voxel_id: torch.Tensor, invalid_value: Any = 0
) -> torch.Tensor:
    """For each point the row of its voxel, or `invalid_value` if its voxel is -1."""
    spare = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, spare])[pc_voxel_id.to(spare.device)]
