"""Numbers the members of each group, as DSVT does for the voxels of a window."""

from __future__ import annotations

import torch
from torch import Tensor

from ._groups import ranks
from ._tensors import expect_indices, fill
from ._uncovered import uncovered_in

__all__ = ["forward"]
__getattr__ = uncovered_in(__name__)


def forward(group_inds: Tensor, out_inds: Tensor) -> None:
    """Writes how many earlier rows have the same group. The original numbers them in any order."""
    expect_indices("group_inds", group_inds, None)
    groups, order = group_inds.sort(stable=True)
    fill("out_inds", out_inds, torch.empty_like(order).scatter_(0, order, ranks(groups)))
