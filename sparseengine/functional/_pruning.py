"""Dropping rows."""

from __future__ import annotations

from collections.abc import Sized
from typing import TYPE_CHECKING, Any, cast

import torch

from .._arguments import (
    MAX_ROWS,
    Ints,
    as_tensor,
    check_device,
    checked_mask,
    describe,
    has_axes,
    per_axis,
)
from .._primitives.reduce import move_rows
from .._recording import is_recording, with_rows
from .._torch.tracing import untraced_if_live
from ._operands import Batched, check_batched, check_sparse, is_field

if TYPE_CHECKING:
    from ..tensor import SparseTensor


@untraced_if_live
def prune(x: Batched, mask: torch.Tensor) -> Batched:
    """Keep the rows that a mask selects.

    Args:
        x: A sparse tensor or a field, with features [rows, C].
        mask: Bool [rows], true for the rows to keep.

    Returns:
        The same kind of tensor with features [kept rows, C], in their order and dtype, so they line
        up with `labels[mask]`.

    >>> x = se.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 9], [0, 4]]))
    >>> prune(x, torch.tensor([False, True])).coordinates.tolist()
    [[0, 4]]
    """
    check_batched(x, "prune")
    given: Any = x
    if is_field(x):
        return given[checked_mask(mask, x.shape[0])]
    sites, rows = given._sites.live().select(mask)
    return given._on_sites(sites, move_rows(x.features, rows))


@untraced_if_live
def topk_mask(x: SparseTensor, scores: torch.Tensor, k: Ints) -> torch.Tensor:
    """Mark the `k` highest scores in each batch item.

    Args:
        x: The sparse tensor whose rows are scored. Its features are not read.
        scores: Real [rows] or [rows, 1]. Among equal scores the earlier row wins; NaN comes last.
        k: How many rows to keep in each batch item: one number, or one per item.

    Returns:
        Bool [rows], true for the rows to keep. An item with fewer than `k` rows keeps them all.
    """
    check_sparse(x, "top-k pruning")
    scores = as_tensor(scores, "scores").detach()
    count = x.shape[0]
    if is_recording():
        scores = with_rows(scores, count, "scores must have one entry per row")
    if scores.shape[:1] != (count,) or scores.shape[1:] not in ((), (1,)) or scores.is_complex():
        raise ValueError(f"scores must be real [{len(x)}], one per row; got {describe(scores)}")
    check_device(scores, "scores", x.device, "the sites are")
    if has_axes(k) and (entries := len(cast(Sized, k))) != x.batch_size:
        raise ValueError(f"k has {entries} entries for {x.batch_size} batch items")
    limits = torch.tensor(
        per_axis(k, x.batch_size if has_axes(k) else 1, "k", 0, MAX_ROWS),
        dtype=torch.int64,
        device=x.device,
    )
    scores = scores.flatten()
    order = scores.argsort(descending=True, stable=True)
    items, regrouped = (x._sites.coordinates()[order, 0].long() * 2 + scores[order].isnan()).sort(
        stable=True
    )
    items = items // 2
    counts = x._items().counts(x.device)[:, 0]
    ranks = torch.arange(count, device=x.device) - (counts.cumsum(0) - counts)[items]
    mask = torch.empty(count, dtype=torch.bool, device=x.device)
    mask[order[regrouped]] = ranks < (limits[items] if has_axes(k) else limits)
    return mask


@untraced_if_live
def prune_topk(x: SparseTensor, scores: torch.Tensor, k: Ints) -> SparseTensor:
    """Keep the rows with the `k` highest scores in each batch item: `prune` by `topk_mask`.

    Args:
        x: A sparse tensor with features [rows, C].
        scores: Real [rows] or [rows, 1]. Among equal scores the earlier row wins; NaN comes last.
        k: How many rows to keep in each batch item: one number, or one per item.

    Returns:
        A sparse tensor with features [kept rows, C], in their order and dtype.

    >>> x = se.SparseTensor(torch.tensor([[1.0], [5.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> prune_topk(x, x.features, 1).features.tolist()
    [[5.0]]
    """
    return prune(x, topk_mask(x, scores, k))
