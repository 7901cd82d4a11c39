"""Hard and dynamic voxelization, and dynamic scatter."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..amp import float_function
from ._arguments import Shapes, choice, integer, integers, numbers, result_dtype, widened
from ._library import (
    counted,
    differentiate,
    empty,
    is_fake,
    kernels_for,
    launch,
    operator,
    waiting_operator,
)
from ._module import OpModule

_Voxels = tuple[Tensor, Tensor, Tensor]


@operator
def _dynamic_voxelize(points: Tensor, size: Sequence[float], bounds: Sequence[float]) -> Tensor:
    coors = empty(points, (points.shape[0], 3), torch.int32)
    launch("locate_points", points, size, bounds, coors)
    return coors


@waiting_operator
def _hard_voxelize(
    points: Tensor, size: Sequence[float], bounds: Sequence[float], max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    runs = [empty(points, points.shape[:1], t) for t in (torch.int64, torch.int32, torch.int32)]
    found = launch("find_voxels", points, size, bounds, *runs)
    count = counted(found and min(found, max_voxels))
    voxels = empty(points, (count, max_points, points.shape[1]))
    coors, used = empty(points, (count, 3), torch.int32), empty(points, (count,), torch.int32)
    launch("fill_voxels", points, size, bounds, *runs, voxels, coors, used)
    return voxels, coors, used


@float_function
def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Tensor | _Voxels:
    """Group points into voxels, at floor((point - min) / `voxel_size`). No gradient.

    Voxels come in the order of their first points, and each keeps its earliest points. If
    `max_points` or `max_voxels` is -1, the voxelization is dynamic: it only locates each point.

    Args:
        points: Float [P, F], starting with x, y and z.
        voxel_size: The size of a voxel along x, y and z.
        coors_range: (xmin, ymin, zmin, xmax, ymax, zmax). Each axis has `round((max - min) / size)`
            voxels.
        max_points: The largest number of points to keep in a voxel, or -1.
        max_voxels: The largest number of voxels to keep, or -1.
        deterministic: Accepted as in mmcv. The result is deterministic either way.

    Returns:
        The points of each voxel [M, max_points, F], padded with zeros and in the dtype of `points`;
        the voxels' int32 coordinates [M, 3] in (z, y, x) order; and their int32 point counts [M].
        If dynamic, only the int32 coordinates of each point's voxel [P, 3], also as (z, y, x). They
        are (-1, -1, -1) for a point that is out of range or not finite.

    >>> points = torch.tensor([[2.5, 0.5, 0.5], [0.5, 0.5, 0.5], [2.6, 0.5, 0.5]])
    >>> voxels, cells, counts = voxelization(points, [1, 1, 1], [0, 0, 0, 4, 4, 4])
    >>> cells.tolist(), counts.tolist()
    ([[0, 0, 2], [0, 0, 0]], [2, 1])
    """
    Shapes("voxelization").check_points("points", points, "P")
    size, bounds = numbers("voxel_size", voxel_size, 3), numbers("coors_range", coors_range, 6)
    max_points = integer("max_points", max_points, -1)
    max_voxels = integer("max_voxels", max_voxels, -1, 2**63 - 1)
    (cloud,) = widened(points.detach())
    if max_points == -1 or max_voxels == -1:
        return _dynamic_voxelize(cloud, size, bounds)
    voxels, coors, used = _hard_voxelize(cloud, size, bounds, max_points, max_voxels)
    return voxels.to(result_dtype(points)), coors, used


@waiting_operator
def _dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Also returns each point's voxel, and each voxel's winning points (max) or size."""
    points = coors.shape[0]
    rows, starts = empty(coors, (points,), torch.int32), empty(coors, (points + 1,))
    inverse = empty(coors, (points,))
    count = counted(launch("group_coors", coors, rows, starts, inverse))
    out, cells = empty(feats, (count, feats.shape[1])), empty(coors, (count, coors.shape[1]))
    shares = empty(feats, out.shape if reduce == "max" else (count, 1), torch.int32)
    if not is_fake(feats):
        kernels, starts = kernels_for(feats), starts[: count + 1]
        groups = feats.contiguous(), None, starts, rows, points, points
        if reduce == "max":
            kernels.gather_max(*groups, out, shares, False)
        else:
            kernels.gather_sum(*groups, None, None, reduce == "mean", out)
            shares[:, 0] = starts.diff()
        torch.index_select(coors, 0, rows[starts[:-1]], out=cells)
    return out, cells, inverse, shares


def _scatter_gradient(grad: Tensor, inverse: Tensor, shares: Tensor, reduce: str) -> list[Tensor]:
    def per_point(per_voxel: Tensor) -> Tensor:
        # Dropped points read the added row of zeros.
        return torch.cat([per_voxel, per_voxel.new_zeros(1, per_voxel.shape[1])])[inverse]

    if reduce != "max":
        return [per_point(grad / shares if reduce == "mean" else grad)]
    rows = torch.arange(inverse.shape[0], device=grad.device)
    return [per_point(grad).where(per_point(shares) == rows[:, None], 0)]


differentiate(
    _dynamic_scatter, lambda result, feats, coors, reduce: (*result[2:], reduce), _scatter_gradient
)


@float_function
def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = "max"
) -> tuple[Tensor, Tensor]:
    """Reduce the features of the points that share a voxel. Differentiable in `feats`.

    Args:
        feats: Float [P, C].
        coors: Integer [P, D], the voxel of each point, which may start with a batch index. D is at
            most 64. A point with a negative coordinate is dropped.
        reduce_type: "max", "sum" or "mean". The gradient of a maximum goes to the earliest point
            that reaches it.

    Returns:
        Features [M, C] in the dtype of `feats`, and their sorted, distinct coordinates [M, D] in
        the dtype of `coors`.

    >>> dynamic_scatter(torch.tensor([[1.0], [2], [4]]), torch.tensor([[5], [3], [5]]), "mean")[0]
    tensor([[2.0000],
            [2.5000]])
    """
    shapes = Shapes("dynamic_scatter")
    shapes.check("feats", feats, "P", "C")
    shapes.check("coors", coors, "P", "D", integer=True)
    choice("reduce_type", reduce_type, ("max", "sum", "mean"))
    integer("the number of coordinate columns", coors.shape[1], 1, 64)
    out, cells, _, _ = _dynamic_scatter(widened(feats)[0], coors.long(), reduce_type)
    return out.to(result_dtype(feats)), cells.to(coors.dtype)


class Voxelization(OpModule):
    """`voxelization` as a module, called on the points of one cloud.

    Args:
        voxel_size: The size of a voxel along x, y and z.
        point_cloud_range: (xmin, ymin, zmin, xmax, ymax, zmax). Each axis has
            `round((max - min) / size)` voxels.
        max_num_points: The largest number of points to keep in a voxel. -1 makes the voxelization
            dynamic.
        max_voxels: The largest number of voxels to keep, or a pair of them for training and eval
            mode. -1 makes the voxelization dynamic.
        deterministic: Accepted as in mmcv. The result is deterministic either way.

    >>> Voxelization([1, 1, 1], [0, 0, 0, 4, 4, 4], -1)(torch.tensor([[3.5, 1.5, 0.5]]))
    tensor([[0, 1, 3]], dtype=torch.int32)
    """

    _settings = ("voxel_size", "point_cloud_range", "max_num_points", "max_voxels")

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int | Sequence[int] = 20000,
        deterministic: bool = True,
    ) -> None:
        super().__init__()
        self.voxel_size = numbers("voxel_size", voxel_size, 3)
        self.point_cloud_range = numbers("point_cloud_range", point_cloud_range, 6)
        self.max_num_points = max_num_points
        self.max_voxels = tuple(integers("max_voxels", max_voxels, 2, -1, 2**63 - 1))
        self.deterministic = deterministic

    @property
    def grid_size(self) -> Tensor:
        """The number of cells along x, y and z."""
        low, high = torch.tensor(self.point_cloud_range, dtype=torch.float32).view(2, 3)
        cells = (high - low) / torch.tensor(self.voxel_size, dtype=torch.float32)
        return (cells.double() + 0.5).floor().long()

    def forward(self, input: Tensor) -> Tensor | _Voxels:
        """Group the points into voxels.

        Args:
            input: Float [P, F], starting with x, y and z.

        Returns:
            As `voxelization`: float points [M, max_num_points, F], int32 coordinates [M, 3] in
            (z, y, x) order and int32 counts [M]. If dynamic, only int32 coordinates [P, 3].
        """
        size, bounds, max_points, max_voxels = self._values()
        return voxelization(input, size, bounds, max_points, max_voxels[0 if self.training else 1])


class DynamicScatter(OpModule):
    """`dynamic_scatter` as a module, called as `module(points, coors)`.

    Args:
        voxel_size: Stored as in mmcv, and has no effect.
        point_cloud_range: Stored as in mmcv, and has no effect.
        average_points: True takes the mean of each voxel's points, and False the maximum.

    >>> scatter = DynamicScatter([1, 1, 1], [0, 0, 0, 4, 4, 4], average_points=True)
    >>> scatter(torch.tensor([[1.0], [3.0]]), torch.tensor([[0, 1, 2], [0, 1, 2]]))
    (tensor([[2.]]), tensor([[0, 1, 2]]))
    """

    _settings = ("voxel_size", "point_cloud_range", "average_points")

    def __init__(
        self, voxel_size: Sequence[float], point_cloud_range: Sequence[float], average_points: bool
    ) -> None:
        super().__init__()
        self.voxel_size = voxel_size
        self.point_cloud_range = point_cloud_range
        self.average_points = average_points

    def forward(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        """Reduce the features of the points that share a voxel.

        Args:
            points: Float [P, C], the features.
            coors: Integer [P, D], the voxel of each point, which may start with a batch index. D is
                at most 64. A point with a negative coordinate is dropped.

        Returns:
            Features [M, C] in the dtype of `points`, and their sorted, distinct coordinates [M, D]
            in the dtype of `coors`.
        """
        return dynamic_scatter(points, coors, "mean" if self.average_points else "max")
