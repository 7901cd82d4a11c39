"""Voxelizers for numpy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._compat_api import checks
from ..cumm.tensorview import Tensor
from .pytorch.utils import PointToVoxel

__all__ = [
    "Point2VoxelCPU1d", "Point2VoxelCPU2d", "Point2VoxelCPU3d", "Point2VoxelCPU4d",
    "Point2VoxelGPU1d", "Point2VoxelGPU2d", "Point2VoxelGPU3d", "Point2VoxelGPU4d", "PointToVoxel",
    "VoxelGenerator", "VoxelGeneratorV2",
]  # fmt: skip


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


class _Point2Voxel(PointToVoxel):
    """`PointToVoxel` for the tensors of `cumm.tensorview`, or for anything that has `numpy()`.

    An array or a torch tensor, which the original does not take, gives torch tensors.
    """

    _ndim: int

    def __init__(self, vsize_xyz: Sequence[float], *args: Any, **kwargs: Any) -> None:
        super().__init__(vsize_xyz, *args, **kwargs)
        if self.ndim != self._ndim:
            raise ValueError(f"{type(self).__name__} needs {self._ndim} sizes, got {vsize_xyz}")

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[Any, ...]:
        return self.point_to_voxel_hash(points)

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> tuple[Any, ...]:
        return self.point_to_voxel_hash(points, empty_mean=True)

    def point_to_voxel_hash(
        self, points: Any, clear_voxels: bool = True, empty_mean: bool = False, stream_int: int = 0
    ) -> tuple[Any, ...]:
        if isinstance(points, torch.Tensor) or not hasattr(points, "numpy"):
            return self(points, True, empty_mean)
        points = points._data if isinstance(points, Tensor) else points.numpy()
        return tuple(Tensor(part) for part in self(points, True, empty_mean))


class Point2VoxelCPU1d(_Point2Voxel):
    _ndim = 1


class Point2VoxelCPU2d(_Point2Voxel):
    _ndim = 2


class Point2VoxelCPU3d(_Point2Voxel):
    _ndim = 3


class Point2VoxelCPU4d(_Point2Voxel):
    _ndim = 4


# A voxelizer works where its points are.
Point2VoxelGPU1d, Point2VoxelGPU2d = Point2VoxelCPU1d, Point2VoxelCPU2d
Point2VoxelGPU3d, Point2VoxelGPU4d = Point2VoxelCPU3d, Point2VoxelCPU4d
