"""Overlap and suppression of the footprints of boxes (x, y, z, dx, dy, dz, heading)."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import ops
from ._tensors import expect, expect_indices, fill
from ._uncovered import uncovered_in

__all__ = [
    "boxes_aligned_iou_bev_cpu",
    "boxes_aligned_overlap_bev_gpu",
    "boxes_iou_bev_cpu",
    "boxes_iou_bev_gpu",
    "boxes_overlap_bev_gpu",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_overlap_bev_gpu",
]
__getattr__ = uncovered_in(__name__)


def _footprints(name: str, boxes: Tensor) -> Tensor:
    expect(name, boxes, None, 7)
    footprints = boxes.detach()[:, [0, 1, 3, 4, 6]].float()
    # In the originals a box that has overflowed overlaps nothing, and training goes on.
    return footprints.where(footprints.isfinite().all(1, keepdim=True), 0)


def _overlap(boxes_a: Tensor, boxes_b: Tensor, out: Tensor, area: bool, aligned: bool) -> int:
    a, b = _footprints("boxes_a", boxes_a), _footprints("boxes_b", boxes_b)
    values = ops.box_iou_rotated(a, b, "iof" if area else "iou", aligned)
    values = values[:, None] if aligned else values
    if area:
        values = values * a[:, 2:3] * a[:, 3:4]
    return fill("the result", out[:, None] if aligned and out.ndim == 1 else out, values)


def boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, ans_overlap: Tensor) -> int:
    """Writes the shared area of each pair of [N, 7] and [M, 7] into [N, M]."""
    return _overlap(boxes_a, boxes_b, ans_overlap, area=True, aligned=False)


def boxes_aligned_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, ans_overlap: Tensor) -> int:
    """Writes the shared area of matching rows into [N, 1] or [N]."""
    return _overlap(boxes_a, boxes_b, ans_overlap, area=True, aligned=True)


def boxes_iou_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, ans_iou: Tensor) -> int:
    """Writes the IoU of each pair of [N, 7] and [M, 7] into [N, M]."""
    return _overlap(boxes_a, boxes_b, ans_iou, area=False, aligned=False)


def boxes_aligned_iou_bev_cpu(boxes_a: Tensor, boxes_b: Tensor, ans_iou: Tensor) -> int:
    """Writes the IoU of matching rows into [N, 1] or [N]."""
    return _overlap(boxes_a, boxes_b, ans_iou, area=False, aligned=True)


boxes_iou_bev_cpu = boxes_iou_bev_gpu
paired_boxes_overlap_bev_gpu = boxes_aligned_overlap_bev_gpu


def _suppress(footprints: Tensor, keep: Tensor, threshold: float) -> int:
    expect_indices("keep", keep, len(footprints))
    # Among equal scores the lower row goes first, which is the order that the caller has made.
    _, kept = ops.nms_rotated(footprints, torch.zeros_like(footprints[:, 0]), threshold)
    fill("keep", keep[: len(kept)], kept)
    return len(kept)


def nms_gpu(boxes: Tensor, keep: Tensor, nms_overlap_thresh: float) -> int:
    """Writes the surviving rows of boxes sorted by score into `keep`, and returns their number."""
    return _suppress(_footprints("boxes", boxes), keep, nms_overlap_thresh)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, nms_overlap_thresh: float) -> int:
    """`nms_gpu` with every heading taken as 0."""
    footprints = _footprints("boxes", boxes)
    footprints[:, 4] = 0
    return _suppress(footprints, keep, nms_overlap_thresh)
