"""Sums runs of rows into the cells of a dense grid, as BEVFusion does with its camera features."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ... import functional
from ..._compat_api import checks
from ._tensors import expect, expect_indices
from ._uncovered import uncovered_in

__all__ = ["bev_pool_backward", "bev_pool_forward"]
__getattr__ = uncovered_in(__name__)


def _cells(places: Tensor, lengths: Tensor, starts: Tensor, grid: tuple[int, ...]) -> Tensor:
    """The cell of each row, which is that of the first row of its run."""
    expect_indices("geom_feats", places, None, 4)
    expect_indices("interval_lengths", lengths, None)
    expect_indices("interval_starts", starts, len(lengths))
    checks.check_range(lengths, "interval_lengths", 1, len(places) + 1)
    if lengths.sum() != len(places) or (lengths.cumsum(0) - lengths != starts).any():
        raise ValueError(f"the intervals must follow each other and cover the {len(places)} rows")
    places, cells = places[starts.long()], torch.zeros_like(starts, dtype=torch.int64)
    for column, size in zip((3, 2, 0, 1), grid, strict=True):
        checks.check_range(places[:, column], f"column {column} of geom_feats", 0, size)
        cells = cells * size + places[:, column]
    return cells.repeat_interleave(lengths.long())


def bev_pool_forward(
    x: Tensor,
    geom_feats: Tensor,
    interval_lengths: Tensor,
    interval_starts: Tensor,
    b: int,
    d: int,
    h: int,
    w: int,
) -> Tensor:
    """[b, d, h, w, C] from [N, C]. The columns of `geom_feats` run along h, w, d and b."""
    grid = _sizes(b, d, h, w)
    cells = _cells(geom_feats, interval_lengths, interval_starts, grid)
    expect("x", x, len(cells), None)
    sums = functional.segment_reduce(x.detach(), cells, num_segments=math.prod(grid))
    return sums.unflatten(0, grid)


def bev_pool_backward(
    out_grad: Tensor,
    geom_feats: Tensor,
    interval_lengths: Tensor,
    interval_starts: Tensor,
    b: int,
    d: int,
    h: int,
    w: int,
) -> Tensor:
    """The gradient of `bev_pool_forward`, [N, C]."""
    grid = _sizes(b, d, h, w)
    expect("out_grad", out_grad, *grid, None)
    cells = _cells(geom_feats, interval_lengths, interval_starts, grid)
    return out_grad.detach().flatten(0, 3)[cells]


def _sizes(*sizes: int) -> tuple[int, ...]:
    """BEVFusion passes tensors for these."""
    return checks.per_axis(sizes, 4, "b, d, h and w")
