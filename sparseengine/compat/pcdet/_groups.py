"""Lists of (group, member) pairs, sorted by group, in the forms that the originals give them."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import ops
from ._tensors import expect

GPU_MARGIN, CPU_MARGIN = 1e-5, 1e-2


def grown(boxes: Tensor, margin: float) -> Tensor:
    """The originals count a point as inside up to `margin` beyond the side faces."""
    boxes = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32), copy=True)
    boxes[..., 3:5] += 2 * margin
    return boxes


def points_by_box(boxes: Tensor, points: Tensor, margin: float = GPU_MARGIN) -> Tensor:
    """int32 [B, boxes, points]: 1 where the box holds the point."""
    expect("boxes", boxes, None, None, 7)
    return ops.points_in_boxes_all(points, grown(boxes, margin), z_origin="center").mT


def ranks(groups: Tensor) -> Tensor:
    """The place of each pair within its group."""
    groups = groups.contiguous()
    return torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)


def first_members(groups: Tensor, members: Tensor, count: int, width: int) -> Tensor:
    """[count, width]: each group's first members, then -1."""
    table = members.new_full((count, width + 1), -1)
    table[groups, ranks(groups).clamp_(max=width)] = members  # The last column takes the rest.
    return table[:, :width]
