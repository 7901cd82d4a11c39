"""Farthest point sampling that breaks ties as the original does, which matters on a lattice."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import ops

# Point k belongs to thread k % 1024. The threads' reduction prefers the lowest with reversed bits.
_THREAD_RANKS = [int(f"{thread:010b}"[::-1], 2) for thread in range(1024)]


def sample(points: Tensor, count: int) -> Tensor:
    """int64 [B, count] from [B, N, 3], starting at point 0."""
    rows = torch.arange(points.shape[1], device=points.device)
    order = rows.new_tensor(_THREAD_RANKS)[rows % len(_THREAD_RANKS)].argsort(stable=True)
    return order[ops.furthest_point_sample(points.detach()[:, order], count).long()]
