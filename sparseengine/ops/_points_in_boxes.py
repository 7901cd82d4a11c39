"""Points in 3D boxes, and pooling over a grid inside each box."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..amp import float_function
from ._arguments import Shapes, choice, integer, integers, is_bottom, result_dtype, widened
from ._library import backward_operator, differentiate, empty, launch, operator
from ._module import OpModule


@operator
def _points_in_boxes(points: Tensor, boxes: Tensor, bottom: bool, as_mask: bool) -> Tensor:
    shape = (*points.shape[:2], boxes.shape[1]) if as_mask else points.shape[:2]
    out = empty(points, shape, torch.int32)
    launch("points_in_boxes", points, boxes, bottom, out)
    return out


def _assign(op: str, points: Tensor, boxes: Tensor, z_origin: str, as_mask: bool) -> Tensor:
    shapes = Shapes(op)
    shapes.check_points("points", points, "B", "P")
    shapes.check("boxes", boxes, "B", "T", 7)
    xyz, boxes = widened(points.detach()[..., :3], boxes.detach())
    return _points_in_boxes(xyz, boxes, is_bottom(z_origin), as_mask)


@float_function
def points_in_boxes_all(points: Tensor, boxes: Tensor, z_origin: str = "bottom") -> Tensor:
    """An int32 mask [B, P, T] of which `points` [B, P, 3 or more] lie in which `boxes` [B, T, 7].

    The top and bottom faces are inside, the side faces outside. NaN is inside nothing.

    >>> boxes = torch.tensor([[[0.0, 0, 0, 2, 2, 1, 0], [0, 0, 0, 2, 2, 3, 0]]])
    >>> points_in_boxes_all(torch.tensor([[[0.0, 0, 2]]]), boxes).tolist()
    [[[0, 1]]]
    """
    return _assign("points_in_boxes_all", points, boxes, z_origin, as_mask=True)


points_in_boxes_cpu = points_in_boxes_all


@float_function
def points_in_boxes_part(points: Tensor, boxes: Tensor, z_origin: str = "bottom") -> Tensor:
    """As `points_in_boxes_all`, but gives the first box that holds each point, or -1: [B, P].

    >>> boxes = torch.tensor([[[0.0, 0, 0, 2, 2, 1, 0], [0, 0, 0, 2, 2, 3, 0]]])
    >>> points_in_boxes_part(torch.tensor([[[0.0, 0, 2], [0, 0, 4]]]), boxes).tolist()
    [[1, -1]]
    """
    return _assign("points_in_boxes_part", points, boxes, z_origin, as_mask=False)


@operator
def _roiaware_pool(
    features: Tensor,
    rois: Tensor,
    points: Tensor,
    size: Sequence[int],
    max_points: int,
    use_max: bool,
    bottom: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    cells = (rois.shape[0], *size)
    out, usage = empty(rois, (*cells, features.shape[1])), empty(rois, (*cells, 2), torch.int32)
    winners = empty(rois, out.shape if use_max else (0,), torch.int32)
    recorded = winners if use_max else None
    launch("roiaware_pool", rois, points, features, bottom, max_points, out, usage, recorded)
    return out, usage, winners


@backward_operator
def _roiaware_pool_backward(
    grad: Tensor, rois: Tensor, points: Tensor, usage: Tensor, winners: Tensor | None, bottom: bool
) -> Tensor:
    out = empty(grad, (points.shape[0], grad.shape[4]))
    launch("roiaware_pool_backward", grad, rois, points, usage, winners, bottom, out)
    return out


differentiate(
    _roiaware_pool,
    lambda result, features, rois, points, size, max_points, use_max, bottom: (
        (rois, points, result[1], result[2] if use_max else None, bottom)
    ),
    lambda *saved: [_roiaware_pool_backward(*saved)],
)


@float_function
def roiaware_pool3d(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    out_size: int | Sequence[int],
    max_pts_per_voxel: int = 128,
    mode: str = "max",
    z_origin: str = "bottom",
) -> Tensor:
    """Pool `pts_feature` [P, C] at `pts` [P, 3] into a grid in each of `rois` [K, 7].

    The result is [K, ox, oy, oz, C], along the roi's own axes. A cell takes the "max" or "avg" of
    its first `max_pts_per_voxel - 1` points, and is 0 if it has none. Only `pts_feature` gets a
    gradient.

    >>> roi, pts = torch.tensor([[0.0, 0, 0, 4, 2, 2, 0]]), torch.tensor([[1.0, 0, 1], [1.5, 0, 1]])
    >>> roiaware_pool3d(roi, pts, torch.tensor([[3.0], [5.0]]), (2, 1, 1)).flatten()
    tensor([0., 5.])
    """
    shapes = Shapes("roiaware_pool3d")
    shapes.check("rois", rois, "K", 7)
    shapes.check_points("pts", pts, "P")
    shapes.check("pts_feature", pts_feature, "P", "C")
    features, boxes, xyz = widened(pts_feature, rois.detach(), pts.detach()[:, :3])
    pooled, _, _ = _roiaware_pool(
        features,
        boxes,
        xyz,
        integers("out_size", out_size, 3, 1, 256),
        integer("max_pts_per_voxel", max_pts_per_voxel, 1) - 1,
        choice("mode", mode, ("avg", "max")) == 1,
        is_bottom(z_origin),
    )
    return pooled.to(result_dtype(pts_feature))


class RoIAwarePool3d(OpModule):
    """`roiaware_pool3d` as a module.

    >>> RoIAwarePool3d(4)(torch.ones(2, 7), torch.ones(9, 3), torch.ones(9, 16)).shape
    torch.Size([2, 4, 4, 4, 16])
    """

    _settings = ("out_size", "max_pts_per_voxel", "mode", "z_origin")

    def __init__(
        self,
        out_size: int | Sequence[int],
        max_pts_per_voxel: int = 128,
        mode: str = "max",
        z_origin: str = "bottom",
    ) -> None:
        super().__init__()
        self.out_size = out_size
        self.max_pts_per_voxel = max_pts_per_voxel
        self.mode = mode
        self.z_origin = z_origin

    def forward(self, rois: Tensor, pts: Tensor, pts_feature: Tensor) -> Tensor:
        return roiaware_pool3d(rois, pts, pts_feature, *self._values())
