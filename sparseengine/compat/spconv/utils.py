"""Voxelizers for numpy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..._compat_api import checks
from .pytorch.utils import PointToVoxel

__all__ = ["Point2VoxelCPU3d", "PointToVoxel", "VoxelGenerator", "VoxelGeneratorV2"]


class _Generator:
    def __init__(
        self,
        voxel_size: Any,
        point_cloud_range: Any,
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
        block_filtering: bool = False,
        **filter_settings: Any,
    ) -> None:
        known = {"block_factor", "block_size", "height_threshold", "height_high_threshold"}
        if unknown := filter_settings.keys() - known:
            raise TypeError(f"{type(self).__name__} has no argument {min(unknown)!r}")
        if block_filtering:
            raise ValueError("block_filtering is not supported")
        self.voxel_size = np.array(voxel_size, np.float32)
        self.point_cloud_range = np.array(point_cloud_range, np.float32)
        self.max_num_points_per_voxel = max_num_points
        self._max_voxels, self._full_mean = max_voxels, full_mean
        self.grid_size = np.array(self._voxelizer(len(voxel_size), max_voxels).grid_size[::-1])

    def _voxelizer(self, features: int, max_voxels: int) -> PointToVoxel:
        size, limits = self.voxel_size.tolist(), self.point_cloud_range.tolist()
        return PointToVoxel(size, limits, features, max_voxels, self.max_num_points_per_voxel)

    def _generate(self, points: np.ndarray, max_voxels: int | None) -> tuple[np.ndarray, ...]:
        cloud, ndim = checks.as_tensor(points, "the points"), len(self.voxel_size)
        if cloud.ndim != 2 or cloud.shape[1] < ndim:
            raise ValueError(
                f"the points must be [N, {ndim} or more], got {checks.describe(cloud)}"
            )
        voxelizer = self._voxelizer(cloud.shape[1], max_voxels or self._max_voxels)
        return tuple(part.cpu().numpy() for part in voxelizer(cloud, True, self._full_mean))


class VoxelGenerator(_Generator):
    """`PointToVoxel` for arrays; `generate` returns (voxels, indices, counts)."""

    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> tuple[np.ndarray, ...]:
        return self._generate(points, max_voxels)


class VoxelGeneratorV2(_Generator):
    """`PointToVoxel` for arrays; `generate` returns a dict.

    >>> generator = VoxelGeneratorV2([1, 1, 1], [0, 0, 0, 4, 4, 4], max_num_points=5)
    >>> generator.generate(np.array([[2.5, 0.5, 1.5]]))["coordinates"].tolist()
    [[1, 0, 2]]
    """

    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> dict[str, Any]:
        voxels, indices, counts = self._generate(points, max_voxels)
        used = np.arange(voxels.shape[1]) < counts[:, None]
        return {
            "voxels": voxels,
            "coordinates": indices,
            "num_points_per_voxel": counts,
            "voxel_point_mask": used[..., None].astype(voxels.dtype),
            "voxel_num": len(voxels),
        }


class Point2VoxelCPU3d(PointToVoxel):
    """`PointToVoxel` for anything that has `numpy()`, as the results do."""

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[torch.Tensor, ...]:
        array = points if isinstance(points, np.ndarray) else points.numpy()
        return self(checks.as_tensor(array, "the points"))
