"""Points in boxes (x, y, z, dx, dy, dz, heading), and pooling over a grid inside each box."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ... import functional, ops
from ..._compat_api import checks
from ._groups import CPU_MARGIN, GPU_MARGIN, grown, points_by_box, ranks
from ._tensors import DONE, expect, expect_indices, fill
from ._uncovered import uncovered_in

__all__ = ["backward", "forward", "points_in_boxes_cpu", "points_in_boxes_gpu"]
__getattr__ = uncovered_in(__name__)


def points_in_boxes_gpu(boxes: Tensor, pts: Tensor, box_idx_of_points: Tensor) -> int:
    """Writes the first of [B, T, 7] that holds each of [B, P, 3] into [B, P], or -1."""
    expect("boxes", boxes, None, None, 7)
    first = ops.points_in_boxes_part(pts, grown(boxes, GPU_MARGIN), z_origin="center")
    return fill("box_idx_of_points", box_idx_of_points, first)


def points_in_boxes_cpu(boxes: Tensor, pts: Tensor, pts_indices: Tensor) -> int:
    """Writes whether each of [T, 7] holds each of [P, 3] into [T, P]."""
    expect("boxes", boxes, None, 7)
    expect("pts", pts, None, 3)
    return fill("pts_indices", pts_indices, points_by_box(boxes[None], pts[None], CPU_MARGIN)[0])


def _is_max(pool_method: int) -> bool:
    return checks.integer(pool_method, "pool_method", 0, 1) == 0


def _cells(rois: Tensor, pts: Tensor, size: torch.Size) -> tuple[Tensor, Tensor]:
    """Each pair of a cell, numbered across all RoIs, and a point in it; by cell, then by point."""
    roi, point = points_by_box(rois[None], pts[None])[0].nonzero().unbind(1)
    boxes = rois[roi].float()
    x, y, z = (pts[point] - boxes[:, :3]).unbind(1)
    cos, sin = boxes[:, 6].cos(), boxes[:, 6].sin()
    cell = roi
    for axis, along in enumerate([x * cos + y * sin, y * cos - x * sin, z]):
        side, count = boxes[:, 3 + axis], size[axis]
        cell = cell * count + ((along + side / 2) / (side / count)).long().clamp(0, count - 1)
    cell, order = cell.sort(stable=True)
    return cell, point[order]


@torch.no_grad()
def forward(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    argmax: Tensor,
    pts_idx_of_voxels: Tensor,
    pooled_features: Tensor,
    pool_method: int,
) -> int:
    """Pools [P, C] into [K, X, Y, Z, C], by maximum (method 0) or mean (1).

    For each cell, `pts_idx_of_voxels` gets a count and then the first points that fit. `backward`
    is given nothing but that and `argmax`, and `ops.roiaware_pool3d` does not list its points.
    """
    expect("rois", rois, None, 7)
    expect("pts", pts, None, 3)
    expect("pts_feature", pts_feature, len(pts), None)
    expect_indices("pts_idx_of_voxels", pts_idx_of_voxels, len(rois), None, None, None, None)
    grid, width = pts_idx_of_voxels.shape[:4], pts_idx_of_voxels.shape[4]
    checks.integer(min(*grid[1:], width), "out_size and max_pts_each_voxel")
    is_max, cells, shape = _is_max(pool_method), math.prod(grid), (*grid, pts_feature.shape[1])

    cell, point = _cells(rois, pts, grid[1:])
    place = ranks(cell) + 1
    cell, point, place = (x[place < width] for x in (cell, point, place))
    lists = pts_idx_of_voxels.view(cells, width)
    lists[:, 0] = functional.segment_reduce(place, cell, "max", num_segments=cells)
    lists[cell, place] = point.to(lists.dtype)

    values = pts_feature[point]
    pooled = functional.segment_reduce(
        values, cell, "max" if is_max else "mean", num_segments=cells
    )
    if is_max:
        winners = point.int()[:, None].where(~(values < pooled[cell]), len(pts))
        first = functional.segment_reduce(winners, cell, "min", num_segments=cells)
        fill("argmax", argmax, first.masked_fill_(lists[:, :1] == 0, -1).view(shape))
    return fill("pooled_features", pooled_features, pooled.view(shape))


@torch.no_grad()
def backward(
    pts_idx_of_voxels: Tensor, argmax: Tensor, grad_out: Tensor, grad_in: Tensor, pool_method: int
) -> int:
    """Adds the gradient of `forward` to `grad_in`, [P, C]."""
    expect("grad_in", grad_in, None, None)
    expect_indices("pts_idx_of_voxels", pts_idx_of_voxels, None, None, None, None, None)
    expect("grad_out", grad_out, *pts_idx_of_voxels.shape[:4], grad_in.shape[1])
    lists = pts_idx_of_voxels.flatten(0, 3)
    counts = lists[:, 0].long()
    cell = torch.repeat_interleave(counts)
    point, grads = lists[cell, ranks(cell) + 1], grad_out.flatten(0, 3)[cell]
    if _is_max(pool_method):
        expect_indices("argmax", argmax, *grad_out.shape)
        grads = grads.where(argmax.flatten(0, 3)[cell] == point[:, None], 0)
    else:
        grads = grads / counts[cell, None]
    grad_in.add_(functional.segment_reduce(grads, point, num_segments=len(grad_in)))
    return DONE
