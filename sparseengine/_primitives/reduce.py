"""Gather-reduce as operators. `sources` and `targets` are those of a `RowMap`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import MAX_ROWS
from .._backends.dispatch import row_backend
from .._backends.layout import accumulator
from .._backends.maps import RowMap
from .checks import check, check_features, check_range
from .library import Gradient, differentiate, is_fake, register, register_backward


def checked_rows(
    features: Tensor, sources: Tensor | None, targets: Tensor | None, rows: int, lowest: int = -1
) -> RowMap:
    check_features(features, "features")
    check(targets, "targets", [None], features, torch.int32)
    pairs = rows if targets is None else targets.shape[0]
    check(sources, "sources", [pairs], features, torch.int32)
    if sources is None and features.shape[0] != pairs:
        raise ValueError(f"got {features.shape[0]} rows of features for {pairs} pairs")
    if not is_fake(features):
        if not 0 <= rows <= MAX_ROWS:
            raise ValueError(f"the number of rows must be from 0 to {MAX_ROWS}, got {rows}")
        if sources is not None:
            check_range(sources := sources.contiguous(), "sources", lowest, features.shape[0])
        if targets is not None:
            check_range(targets := targets.contiguous(), "targets", lowest, rows)
    return RowMap(sources, targets, features.shape[0], rows)


def _check_heads(heads: int, features: Tensor) -> None:
    if heads < 1 or features.shape[1] % heads != 0:
        raise ValueError(f"{heads} heads do not divide {features.shape[1]} channels")


def _gather_sum(
    features: Tensor,
    weights: Tensor | None,
    sources: Tensor | None,
    targets: Tensor | None,
    rows: int,
    mean: bool,
) -> Tensor:
    row_map = checked_rows(features, sources, targets, rows)
    if weights is not None:
        check(weights, "weights", [row_map.pairs, None], features, accumulator(features.dtype))
        _check_heads(weights.shape[1], features)
    if is_fake(features):
        return features.new_empty(rows, features.shape[1])
    return row_backend(features).gather_sum(features, row_map, weights, None, mean)


def _pair_dot(
    left: Tensor, right: Tensor, sources: Tensor | None, targets: Tensor | None, heads: int
) -> Tensor:
    check_features(left, "left")
    check(right, "right", [None, left.shape[1]], left)
    row_map = checked_rows(left, sources, targets, right.shape[0])
    _check_heads(heads, left)
    if is_fake(left):
        return left.new_empty(row_map.pairs, heads, dtype=accumulator(left.dtype))
    return row_backend(left).pair_dot(left, right, row_map, heads)


def _gather_max(
    features: Tensor, sources: Tensor | None, targets: Tensor | None, rows: int
) -> tuple[Tensor, Tensor]:
    row_map = checked_rows(features, sources, targets, rows)
    if is_fake(features):
        shape = rows, features.shape[1]
        return features.new_empty(shape), features.new_empty(shape, dtype=torch.int32)
    return row_backend(features).gather_max(features, row_map)


def _gather_max_backward(
    grad: Tensor, winners: Tensor, sources: Tensor | None, targets: Tensor | None, rows: int
) -> Tensor:
    reverse = checked_rows(grad, targets, sources, rows)
    check(winners, "winners", grad.shape, grad, torch.int32)
    if is_fake(grad):
        return grad.new_empty(rows, grad.shape[1])
    return row_backend(grad).gather_sum(grad, reverse, None, winners.contiguous())


gather_sum = register(_gather_sum)
pair_dot = register(_pair_dot)
gather_max = register(_gather_max)
gather_max_backward = register_backward(_gather_max_backward)


def pair_counts(targets: Tensor, rows: int) -> Tensor:
    """int64 [rows, 1]: how many pairs each target has."""
    places = targets.long() + 1  # Dropped pairs count in a spare first row.
    return places.new_zeros(rows + 1).index_add(0, places, torch.ones_like(places))[1:, None]


def _sum_backward(
    grad: Tensor, features: Any, weights: Any, sources: Any, targets: Any, rows: int, mean: bool
) -> Sequence[Gradient]:
    if mean and targets is not None:
        counts = pair_counts(targets, grad.shape[0]).clamp(min=1).to(accumulator(grad.dtype))
        grad = (grad / counts).to(grad.dtype)
    return (
        lambda: gather_sum(grad, weights, targets, sources, rows, False),
        lambda: pair_dot(features, grad, sources, targets, weights.shape[1]),
    )


differentiate(
    gather_sum,
    lambda _, features, weights, sources, targets, rows, mean: (
        None if weights is None else features,
        weights,
        sources,
        targets,
        features.shape[0],
        mean,
    ),
    _sum_backward,
)
differentiate(
    pair_dot,
    lambda _, *arguments: arguments[:4],
    lambda weights, left, right, sources, targets: (
        lambda: gather_sum(right, weights, targets, sources, left.shape[0], False),
        lambda: gather_sum(left, weights, sources, targets, right.shape[0], False),
    ),
)
differentiate(
    gather_max,
    lambda out, features, sources, targets, _: (out[1], sources, targets, features.shape[0]),
    lambda *arguments: (gather_max_backward(*arguments),),
)


def reduce_rows(features: Tensor, rows: RowMap, reduce: str, weights: Tensor | None) -> Tensor:
    if reduce == "max":
        return gather_max(features, rows.sources, rows.targets, rows.target_rows)[0]
    return gather_sum(
        features, weights, rows.sources, rows.targets, rows.target_rows, reduce == "mean"
    )
