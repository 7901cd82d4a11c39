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
_PART = 64  # Longer runs of float32 terms lose more than 1e-6.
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


def _cut(starts: torch.Tensor, entries: int) -> tuple[torch.Tensor, int]:
    """Cuts the groups of a list at each multiple of _PART: group g's entry at place p goes to part
    g + p // _PART. Gives the starts of the groups among the parts, and the number of parts."""
    groups = torch.arange(len(starts), device=starts.device)
    return groups + starts // _PART, len(starts) + entries // _PART


def _join_parts(sums: torch.Tensor, starts: torch.Tensor, longest: int) -> torch.Tensor:
    """Sums each group of rows in a tree. The rows after the last group give a spare last row."""
    sums = sums if sums.is_mps else sums.double()  # Apple's GPUs have no float64.
    while True:
        places = torch.arange(len(sums), device=sums.device)
        targets, count = torch.searchsorted(starts, places, right=True) - 1, len(starts)
        if is_cut := longest > 2 * _PART:
            targets += places // _PART
            starts, count = _cut(starts, len(sums))
        joined = sums.new_zeros(count, sums.shape[1])
        _add_rows(joined, targets, sums)
        if not is_cut:
            return joined
        sums, longest = joined, longest // _PART + 2


def gather_sum(
    features: torch.Tensor,
    rows: RowMap,
    weights: torch.Tensor | None,
    winners: torch.Tensor | None,
    mean: bool,
) -> torch.Tensor:
    channels, dtype = features.shape[1], accumulator(features.dtype)
    longest, count = min(rows.most_pairs[1], rows.pairs), rows.target_rows + 1
    # A long sum is cut into parts, which keeps it both parallel and accurate.
    starts, members = rows.groups() if longest > 2 * _PART else (None, None)
    if starts is not None and members is not None:
        places = torch.arange(rows.pairs, device=features.device)
        parts = torch.empty_like(places).index_put_((members,), places // _PART)
        starts, count = _cut(starts, rows.pairs)
    sums = features.new_zeros(count, channels, dtype=dtype)
    for numbers, sources, targets in _in_batches(rows, features):
        terms = features[sources].to(dtype)
        if winners is not None:
            terms.masked_fill_(winners[sources] != numbers[:, None], 0)
        elif weights is not None:
            heads = weights.shape[1]
            terms.view(len(terms), heads, channels // heads).mul_(weights[numbers, :, None])
        if starts is not None:
            targets = torch.where(targets < rows.target_rows, targets + parts[numbers], count - 1)
        _add_rows(sums, targets, terms)
    out = (sums if starts is None else _join_parts(sums, starts, longest // _PART + 2))[:-1]
    if mean:
        out /= rows.counts(features.device).clamp(min=1)
    return out.to(features.dtype, copy=True)


def gather_max(
    features: torch.Tensor, rows: RowMap, smallest: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = rows.target_rows + 1, features.shape[1]
    best = features.new_full(shape, torch.inf if smallest else -torch.inf)
    for _, sources, targets in _in_batches(rows, features):
        terms = features[sources]
        best.scatter_reduce_(
            0, targets[:, None].expand_as(terms), terms, "amin" if smallest else "amax"
        )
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
