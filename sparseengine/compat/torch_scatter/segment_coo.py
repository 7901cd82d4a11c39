"""Reductions along the last axis of an index. Unlike the original's, it need not be sorted."""

from __future__ import annotations

from torch import Tensor

from ..._compat_api import checks
from ._groups import Groups, check_out, grouped, last_axis, mean, written
from .scatter import scatter, scatter_max, scatter_min, scatter_sum

__all__ = [
    "gather_coo", "segment_add_coo", "segment_coo", "segment_max_coo", "segment_mean_coo",
    "segment_min_coo", "segment_sum_coo",
]  # fmt: skip


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scatter_sum(src, index, index.ndim - 1, out, dim_size)


segment_add_coo = segment_sum_coo


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return written(mean(grouped(src, index, index.ndim - 1, out, dim_size), src, out, "trunc"), out)


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatter_min(src, index, index.ndim - 1, out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatter_max(src, index, index.ndim - 1, out, dim_size)


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    if checks.choice(reduce, "reduce", ["sum", "add", "mean", "min", "max"]) == "mean":
        return segment_mean_coo(src, index, out, dim_size)
    return scatter(src, index, index.ndim - 1, out, dim_size, reduce)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    dim = last_axis(src, index, "index")
    shape = [*src.shape[:dim], index.shape[dim], *src.shape[dim + 1 :]]
    if out is not None:
        check_out(out, shape, src)
    return written(
        Groups(src.new_empty(()).expand(shape), index, dim, src.shape[dim]).spread(src), out
    )
