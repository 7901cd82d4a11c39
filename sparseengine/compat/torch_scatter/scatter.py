"""Reductions by an index in any order. What `out` holds takes part in them."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._compat_api import checks
from ._groups import grouped, mean, written
from .utils import broadcast

__all__ = [
    "scatter", "scatter_add", "scatter_max", "scatter_mean", "scatter_min", "scatter_mul",
    "scatter_sum",
]  # fmt: skip


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    total = grouped(src, index, dim, out, dim_size).reduce(src, "sum")
    return total if out is None else out.add_(total)


scatter_add = scatter_sum


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    shape = grouped(src, index, dim, out, dim_size).shape
    start = src.new_ones(shape) if out is None else out.clone()
    return written(start.scatter_reduce(dim, broadcast(index.long(), src, dim), src, "prod"), out)


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    return written(mean(grouped(src, index, dim, out, dim_size), src, out, "floor"), out)


def _is_masked(extreme: Tensor, reduce: str) -> Tensor:
    """The original takes a group that does not beat the type's finite limit as empty."""
    if extreme.dtype == torch.bool:
        return torch.zeros_like(extreme)
    limits = (torch.finfo if extreme.is_floating_point() else torch.iinfo)(extreme.dtype)
    return extreme <= limits.min if reduce == "max" else extreme >= limits.max


def _extreme(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    groups = grouped(src, index, dim, out, dim_size)
    extreme, places = groups.extreme(src, reduce)
    if out is None:
        is_masked = _is_masked(extreme, reduce)
        return extreme.masked_fill(is_masked, 0), places.masked_fill_(is_masked, groups.length)
    beats = (torch.gt if reduce == "max" else torch.lt)(extreme, out) | extreme.isnan()
    beats &= places < groups.length
    return out.copy_(extreme.where(beats, out)), places.where(beats, groups.length)


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _extreme(src, index, dim, out, dim_size, "min")


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _extreme(src, index, dim, out, dim_size, "max")


_PLAIN = {"sum": scatter_sum, "add": scatter_sum, "mul": scatter_mul, "mean": scatter_mean}


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    if checks.choice(reduce, "reduce", [*_PLAIN, "min", "max"]) in _PLAIN:
        return _PLAIN[reduce](src, index, dim, out, dim_size)
    return _extreme(src, index, dim, out, dim_size, reduce)[0]
