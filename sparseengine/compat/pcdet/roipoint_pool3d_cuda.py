"""A fixed number of points from each box, as PointRCNN's second stage takes them."""

from __future__ import annotations

import torch
from torch import Tensor

from ._groups import first_members, points_by_box
from ._tensors import expect, fill
from ._uncovered import uncovered_in

__all__ = ["forward"]
__getattr__ = uncovered_in(__name__)


@torch.no_grad()
def forward(
    xyz: Tensor,
    boxes3d: Tensor,
    pts_feature: Tensor,
    pooled_features: Tensor,
    pooled_empty_flag: Tensor,
) -> int:
    """Writes the first S points of each box, with their features, into [B, M, S, 3 + C].

    A box with fewer goes round them again. One with none gets zeros, and 1 in the flags [B, M].
    """
    expect("xyz", xyz, None, None, 3)
    expect("pts_feature", pts_feature, *xyz.shape[:2], None)
    inside = points_by_box(boxes3d, xyz)
    batch, boxes, points = inside.shape
    expect("pooled_features", pooled_features, batch, boxes, None, None)
    samples = pooled_features.shape[2]

    item, box, point = inside.nonzero().unbind(1)
    rows = first_members(item * boxes + box, item * points + point, batch * boxes, samples)
    counts = (rows >= 0).sum(1, keepdim=True)
    rows = rows.gather(1, torch.arange(samples, device=xyz.device) % counts.clamp(min=1))
    # Row -1 is the padding.
    table = torch.nn.functional.pad(torch.cat([xyz, pts_feature], 2).flatten(0, 1), (0, 0, 0, 1))
    fill("pooled_empty_flag", pooled_empty_flag, (counts == 0).view(batch, boxes))
    return fill("pooled_features", pooled_features, table[rows.view(batch, boxes, samples)])
