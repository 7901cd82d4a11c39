"""Reductions between the offsets along the last axis of `indptr`. They overwrite `out`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._compat_api import checks
from ._groups import Groups, check_out, last_axis, mean, written

__all__ = [
    "gather_csr", "segment_add_csr", "segment_csr", "segment_max_csr", "segment_mean_csr",
    "segment_min_csr", "segment_sum_csr",
]  # fmt: skip


def _between(src: Tensor, indptr: Tensor) -> Groups:
    """Entries before the first offset and from the last one are in no group."""
    dim = last_axis(src, indptr, "indptr")
    length, count = src.shape[dim], max(indptr.shape[dim] - 1, 0)
    checks.check_range(indptr, "indptr", 0, length + 1)
    if count and (indptr[..., 1:] < indptr[..., :-1]).any():
        raise ValueError("indptr must not fall along its last axis; pass offsets, not counts")
    starts = torch.zeros(*indptr.shape[:-1], length + 1, dtype=torch.int64, device=src.device)
    starts.scatter_add_(-1, indptr.long(), torch.ones_like(indptr, dtype=torch.int64))
    index = starts[..., :-1].cumsum(-1) - 1
    return Groups(src, index.where(index < count, -1), dim, count, partial=True)


def _checked_groups(src: Tensor, indptr: Tensor, out: Tensor | None) -> Groups:
    groups = _between(src, indptr)
    if out is not None:
        check_out(out, groups.shape, src)
    return groups


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    checks.choice(reduce, "reduce", ["sum", "add", "mean", "min", "max"])
    groups = _checked_groups(src, indptr, out)
    if reduce == "mean":
        return written(mean(groups, src, None, "trunc"), out)
    return written(groups.reduce(src, "sum" if reduce == "add" else reduce), out)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "sum")


segment_add_csr = segment_sum_csr


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "mean")


def _extreme(src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str) -> tuple[Tensor, Tensor]:
    extreme, places = _checked_groups(src, indptr, out).extreme(src, reduce)
    return written(extreme, out), places


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _extreme(src, indptr, out, "min")


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _extreme(src, indptr, out, "max")


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    dim, shape = last_axis(src, indptr, "indptr"), list(src.shape)
    if shape[dim] != max(indptr.shape[dim] - 1, 0):
        raise ValueError(
            f"src has {shape[dim]} segments along axis {dim}, which need {shape[dim] + 1} offsets; "
            f"indptr has {indptr.shape[dim]}"
        )
    if out is None:
        shape[dim] = max(int(indptr.max()), 0) if indptr.numel() else 0
        return _between(src.new_empty(()).expand(shape), indptr).spread(src)
    shape[dim] = out.size(dim)
    check_out(out, shape, src)
    groups = _between(out, indptr)
    is_covered = groups.spread(torch.ones_like(src, dtype=torch.bool))
    return out.copy_(groups.spread(src).where(is_covered, out))
