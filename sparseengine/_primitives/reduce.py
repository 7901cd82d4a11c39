"""Gather-reduce, the primitive behind pooling, broadcast, union, voxelization and interpolation.

out[t] = the sum, mean or maximum over the pairs (s, t) of features[s]; 0 without pairs
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import check_features, check_tensor
from .._backends.dispatch import row_backend
from .._backends.layout import accumulator
from .._coords.row_map import RowMap
from .define import GradientKernel, Gradients, Primitive, define

REDUCTIONS = ("sum", "mean", "max")
MERGES = ("first", *REDUCTIONS)


def given_rows(
    features: Tensor, sources: Tensor | None, targets: Tensor | None, rows: int
) -> RowMap:
    """The map that an operator's arguments describe."""
    count, _ = check_features(features, "a sparse operator")
    check_tensor(targets, "targets", [None], features, torch.int32)
    pairs = rows if targets is None else targets.shape[0]
    check_tensor(sources, "sources", [pairs], features, torch.int32)
    if sources is None and count != pairs:
        raise ValueError(f"got {count} rows of features for {pairs} pairs")
    sources, targets = (side if side is None else side.contiguous() for side in (sources, targets))
    return RowMap(sources, targets, count, rows)


def _check_source(features: Tensor, rows: RowMap, heads: int = 1) -> None:
    count, channels = check_features(features, "a reduction")
    if count != rows.source_rows:
        raise ValueError(f"got {count} rows of features for a map from {rows.source_rows} rows")
    if heads < 1 or channels % heads != 0:
        raise ValueError(f"{heads} heads do not divide {channels} channels")


class GatherSum(Primitive):
    name = "gather_sum"

    @staticmethod
    def run(
        features: Tensor,  # [source rows, C]
        weights: Tensor | None,  # [pairs, heads]: one factor for each run of C / heads channels.
        rows: RowMap,
        mean: bool,
    ) -> Tensor:
        return row_backend(features).gather_sum(features, rows, weights, None, mean)

    @staticmethod
    def check(features: Tensor, weights: Tensor | None, rows: RowMap, _: bool) -> None:
        check_tensor(weights, "weights", [rows.pairs, None], features, accumulator(features.dtype))
        _check_source(features, rows, 1 if weights is None else weights.shape[1])

    @staticmethod
    def fake(features: Tensor, _: Any, rows: RowMap, __: bool) -> Tensor:
        return features.new_empty(rows.target_rows, features.shape[1])

    @staticmethod
    def flops(features: Tensor, weights: Tensor | None, rows: RowMap, _: bool) -> int:
        return 0 if weights is None else 2 * rows.pairs * features.shape[1]

    @staticmethod
    def save(
        _: Tensor, features: Tensor, weights: Tensor | None, rows: RowMap, mean: bool
    ) -> Sequence[Any]:
        wanted = weights is not None and weights.requires_grad
        return features if wanted else None, weights, rows, mean

    @staticmethod
    def backward(
        grad: Tensor, features: Tensor, weights: Any, rows: RowMap, mean: bool
    ) -> Gradients:
        if mean and rows.targets is not None:
            counts = rows.counts(grad.device).clamp(min=1).to(accumulator(grad.dtype))
            grad = (grad / counts).to(grad.dtype)
        return {
            "features": lambda: gather_sum(grad, weights, rows.reverse(), False),
            "weights": lambda: pair_dot(features, grad, rows, weights.shape[1]),
        }

    @staticmethod
    def to_operator(features: Tensor, weights: Any, rows: RowMap, mean: bool) -> Sequence[Any]:
        return features, weights, rows.sources, rows.targets, rows.target_rows, mean

    @staticmethod
    def from_operator(
        features: Tensor,
        weights: Tensor | None,
        sources: Tensor | None,
        targets: Tensor | None,
        rows: int,
        mean: bool,
    ) -> Sequence[Any]:
        return features, weights, given_rows(features, sources, targets, rows), mean


class PairDot(Primitive):
    """[pairs, heads]: for each pair (s, t), the dot products of left[s] and right[t]."""

    name = "pair_dot"

    @staticmethod
    def run(left: Tensor, right: Tensor, rows: RowMap, heads: int) -> Tensor:
        return row_backend(left).pair_dot(left, right, rows, heads)

    @staticmethod
    def check(left: Tensor, right: Tensor, rows: RowMap, heads: int) -> None:
        _check_source(left, rows, heads)
        check_tensor(right, "right", [rows.target_rows, left.shape[1]], left)

    @staticmethod
    def fake(left: Tensor, _: Tensor, rows: RowMap, heads: int) -> Tensor:
        return left.new_empty(rows.pairs, heads, dtype=accumulator(left.dtype))

    @staticmethod
    def flops(left: Tensor, _: Tensor, rows: RowMap, __: int) -> int:
        return 2 * rows.pairs * left.shape[1]

    @staticmethod
    def save(_: Tensor, *arguments: Any) -> Sequence[Any]:
        return arguments[:3]

    @staticmethod
    def backward(weights: Tensor, left: Tensor, right: Tensor, rows: RowMap) -> Gradients:
        return {
            "left": lambda: gather_sum(right, weights, rows.reverse(), False),
            "right": lambda: gather_sum(left, weights, rows, False),
        }

    @staticmethod
    def to_operator(left: Tensor, right: Tensor, rows: RowMap, heads: int) -> Sequence[Any]:
        return left, right, rows.sources, rows.targets, heads

    @staticmethod
    def from_operator(
        left: Tensor, right: Tensor, sources: Tensor | None, targets: Tensor | None, heads: int
    ) -> Sequence[Any]:
        count, _ = check_features(right, "a sparse operator")
        return left, right, given_rows(left, sources, targets, count), heads


class GatherMax(Primitive):
    """The maxima, or with `smallest` the minima, and the int32 pair that gave each."""

    name = "gather_max"

    @staticmethod
    def run(features: Tensor, rows: RowMap, smallest: bool) -> tuple[Tensor, Tensor]:
        return row_backend(features).gather_max(features, rows, smallest)

    @staticmethod
    def check(features: Tensor, rows: RowMap, _: bool) -> None:
        _check_source(features, rows)

    @staticmethod
    def fake(features: Tensor, rows: RowMap, _: bool) -> tuple[Tensor, Tensor]:
        shape = rows.target_rows, features.shape[1]
        return features.new_empty(shape), features.new_empty(shape, dtype=torch.int32)

    @staticmethod
    def save(result: Sequence[Tensor], _: Tensor, rows: RowMap, __: bool) -> Sequence[Any]:
        return result[1], rows

    @staticmethod
    def backward(grad: Tensor, winners: Tensor, rows: RowMap) -> Gradients:
        return {"features": lambda: gather_max_backward(grad, winners, rows.reverse())}

    @staticmethod
    def to_operator(features: Tensor, rows: RowMap, smallest: bool) -> Sequence[Any]:
        return features, rows.sources, rows.targets, rows.target_rows, smallest

    @staticmethod
    def from_operator(
        features: Tensor,
        sources: Tensor | None,
        targets: Tensor | None,
        rows: int,
        smallest: bool = False,
    ) -> Sequence[Any]:
        return features, given_rows(features, sources, targets, rows), smallest


class GatherMaxBackward(GradientKernel):
    """Carries each gradient back along the pair that won. `reverse` is the reversed map."""

    name, operation = "gather_max_backward", "a max reduction"

    @staticmethod
    def run(grad: Tensor, winners: Tensor, reverse: RowMap) -> Tensor:
        return row_backend(grad).gather_sum(grad, reverse, None, winners.contiguous(), False)

    @staticmethod
    def check(grad: Tensor, winners: Tensor, reverse: RowMap) -> None:
        _check_source(grad, reverse)
        check_tensor(winners, "winners", grad.shape, grad, torch.int32)

    @staticmethod
    def fake(grad: Tensor, _: Tensor, reverse: RowMap) -> Tensor:
        return grad.new_empty(reverse.target_rows, grad.shape[1])

    @staticmethod
    def to_operator(grad: Tensor, winners: Tensor, reverse: RowMap) -> Sequence[Any]:
        return grad, winners, reverse.targets, reverse.sources, reverse.target_rows

    @staticmethod
    def from_operator(
        grad: Tensor, winners: Tensor, sources: Tensor | None, targets: Tensor | None, rows: int
    ) -> Sequence[Any]:
        return grad, winners, given_rows(grad, targets, sources, rows)


gather_sum = define(GatherSum)
pair_dot = define(PairDot)
gather_max = define(GatherMax)
gather_max_backward = define(GatherMaxBackward)


def reduce_rows(
    features: Tensor, rows: RowMap, reduce: str = "sum", weights: Tensor | None = None
) -> Tensor:
    """`reduce` is one of REDUCTIONS or "min", and `weights` is [pairs, heads]."""
    if reduce in ("max", "min"):
        return gather_max(features, rows, reduce == "min")[0]
    if weights is not None:
        weights = weights.to(accumulator(features.dtype))
    return gather_sum(features, weights, rows, reduce == "mean")


def move_rows(features: Tensor, rows: RowMap) -> Tensor:
    """For a map with at most one pair per target. Integer features, such as labels, move too."""
    if features.is_floating_point():
        return reduce_rows(features, rows)
    if rows.sources is not None:
        features = torch.cat([features, features.new_zeros(1, features.shape[1])])[rows.sources]
    if rows.targets is None:
        return features
    # Dropped pairs have target -1, and so land in a spare last row.
    out = features.new_zeros(rows.target_rows + 1, features.shape[1])
    return out.index_put_((rows.targets,), features)[:-1]


def merge_rows(
    features: Tensor, first: Tensor | None, inverse: Tensor | None, reduce: str
) -> Tensor:
    """The features of the sites that an insertion made; `reduce` is one of MERGES."""
    if first is None or inverse is None:
        return features
    rows = inverse.shape[0], first.shape[0]
    if reduce == "first":
        return move_rows(features, RowMap(first, None, *rows, (1, 1)))
    return reduce_rows(features, RowMap(None, inverse, *rows), reduce)


def column_sums(features: Tensor) -> Tensor:
    """`features.sum(0)`, but the same for any number of threads."""
    if not features.is_cpu:
        return features.sum(0)
    targets = torch.zeros(features.shape[0], dtype=torch.int32, device=features.device)
    return reduce_rows(features, RowMap(None, targets, features.shape[0], 1))[0]
