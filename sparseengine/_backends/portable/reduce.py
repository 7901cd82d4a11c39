"""Gather-reduce, as csrc/kernels/reduce.h describes it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from .. import streams
from ..layout import accumulator

if TYPE_CHECKING:
    from ..._coords.row_map import RowMap

_GATHERED_ELEMENTS = 1 << 24  # At a time.
_NO_PAIR = torch.iinfo(torch.int32).max


class _Pairs(NamedTuple):
    """int64. A dropped pair reads row 0, and goes to a spare row after the last."""

    numbers: torch.Tensor
    sources: torch.Tensor
    targets: torch.Tensor


def _in_batches(rows: RowMap, features: torch.Tensor) -> Iterator[_Pairs]:
    if not rows.source_rows or not rows.target_rows:
        return
    streams.share(rows.sources)
    streams.share(rows.targets)
    step = max(_GATHERED_ELEMENTS // max(features.shape[1], 1), 1)
    for start in range(0, rows.pairs, step):
        end = min(start + step, rows.pairs)
        numbers = torch.arange(start, end, device=features.device)
        sources, targets = (
            numbers if side is None else side[start:end].long()
            for side in (rows.sources, rows.targets)
        )
        dropped = (sources < 0) | (targets < 0)
        yield _Pairs(
            numbers, sources.masked_fill(dropped, 0), targets.masked_fill(dropped, rows.target_rows)
        )


def _add_rows(out: torch.Tensor, targets: torch.Tensor, terms: torch.Tensor) -> None:
    """Each device has one of these two calls that adds in a fixed order."""
    if out.is_cuda:
        out.index_put_((targets,), terms, accumulate=True)
    else:
        out.index_add_(0, targets, terms)


def gather_sum(
    features: torch.Tensor,
    rows: RowMap,
    weights: torch.Tensor | None,
    winners: torch.Tensor | None,
    mean: bool,
) -> torch.Tensor:
    # A long sum is dealt into parts, which keeps it both parallel and accurate.
    parts = min(max(rows.pairs // max(rows.target_rows, 1) // 64, 1), 1024)
    channels, dtype = features.shape[1], accumulator(features.dtype)
    sums = features.new_zeros((rows.target_rows + 1) * parts, channels, dtype=dtype)
    for numbers, sources, targets in _in_batches(rows, features):
        terms = features[sources].to(dtype)
        if winners is not None:
            terms.masked_fill_(winners[sources] != numbers[:, None], 0)
        elif weights is not None:
            heads = weights.shape[1]
            terms.view(len(terms), heads, channels // heads).mul_(weights[numbers, :, None])
        _add_rows(sums, targets * parts + numbers % parts, terms)
    out = sums.view(rows.target_rows + 1, parts, channels)[:-1].sum(1)
    if mean:
        out /= rows.counts(features.device).clamp(min=1)
    return out.to(features.dtype)


def gather_max(features: torch.Tensor, rows: RowMap) -> tuple[torch.Tensor, torch.Tensor]:
    shape = rows.target_rows + 1, features.shape[1]
    best = features.new_full(shape, -torch.inf)
    for _, sources, targets in _in_batches(rows, features):
        terms = features[sources]
        best.scatter_reduce_(0, targets[:, None].expand_as(terms), terms, "amax")
    first = features.new_full(shape, _NO_PAIR, dtype=torch.int32)
    for numbers, sources, targets in _in_batches(rows, features):
        terms = features[sources]
        wins = (terms == best[targets]) | terms.isnan()
        claims = torch.where(wins, numbers[:, None].int(), _NO_PAIR)
        first.scatter_reduce_(0, targets[:, None].expand_as(terms), claims, "amin")
    empty = first[:-1] == _NO_PAIR
    return best[:-1].masked_fill(empty, 0), first[:-1].masked_fill(empty, -1)


def pair_dot(
    sources: torch.Tensor, targets: torch.Tensor, rows: RowMap, heads: int
) -> torch.Tensor:
    out = sources.new_zeros(rows.pairs, heads, dtype=accumulator(sources.dtype))
    for pairs in _in_batches(rows, sources):
        dropped = pairs.targets == rows.target_rows
        terms = (
            sources[pairs.sources].to(out.dtype) * targets[pairs.targets.masked_fill(dropped, 0)]
        )
        dots = terms.view(len(terms), heads, sources.shape[1] // heads).sum(2)
        out[pairs.numbers] = dots.masked_fill(dropped[:, None], 0)
    return out
