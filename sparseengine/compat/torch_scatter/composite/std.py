"""The standard deviation of each group."""

from __future__ import annotations

import torch
from torch import Tensor

from .._groups import grouped

__all__ = ["scatter_std"]

_STD_COUNT_EPS = 1e-6


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """As in the original, `out` gains the sums of squares, and the result is a new tensor."""
    src = src if src.is_floating_point() else src.to(torch.get_default_dtype())
    groups = grouped(src, index, dim, out, dim_size)
    squares = groups.reduce((src - groups.spread(groups.reduce(src, "mean"))).square(), "sum")
    freedom = (groups.members() - int(unbiased)).clamp(min=1).to(src.dtype)
    return ((squares if out is None else out.add_(squares)) / (freedom + _STD_COUNT_EPS)).sqrt()
