"""Gather-reduce, the primitive behind pooling, broadcast, union, voxelization and interpolation."""

from __future__ import annotations

from typing import Any

import torch

from .._arguments import as_tensor, check_device, check_floating, choice
from .._backends.dispatch import row_backend
from .._backends.layout import accumulator
from .._backends.maps import RowMap
from .._traced import rows as traced
from .._traced.breaks import is_traced, untraced
from ..kernel_map import KernelMap
from ._autograd import first_order_only
from ._operands import map_input

REDUCTIONS = ("sum", "mean", "max")


class _GatherSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: torch.Tensor, weights: torch.Tensor | None, rows: RowMap, mean: bool
    ) -> torch.Tensor:
        ctx.save_for_backward(features if ctx.needs_input_grad[1] else None, weights)
        ctx.rows, ctx.mean = rows, mean
        return row_backend(features).gather_sum(features, rows, weights, None, mean)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        features, weights = ctx.saved_tensors
        rows, (wants_features, wants_weights, _, _) = ctx.rows, ctx.needs_input_grad
        shares = rows.shares(accumulator(grad.dtype), grad.device) if ctx.mean else None
        grad_features = grad_weights = None
        if wants_features:
            grad_features = _GatherSum.apply(grad, _product(weights, shares), rows.reverse(), False)
        if wants_weights:
            grad_weights = _product(_PairDot.apply(features, grad, rows, weights.shape[1]), shares)
        return grad_features, grad_weights, None, None


def _product(a: torch.Tensor | None, b: torch.Tensor | None) -> torch.Tensor | None:
    """None stands for 1."""
    return b if a is None else a if b is None else a * b


class _PairDot(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sources: torch.Tensor, targets: torch.Tensor, rows: RowMap, heads: int
    ) -> torch.Tensor:
        ctx.save_for_backward(sources, targets)
        ctx.rows = rows
        return row_backend(sources).pair_dot(sources, targets, rows, heads)

    @staticmethod
    @untraced
    def backward(ctx: Any, weights: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        sources, targets = ctx.saved_tensors
        wants_sources, wants_targets = ctx.needs_input_grad[:2]
        return (
            _GatherSum.apply(targets, weights, ctx.rows.reverse(), False)
            if wants_sources
            else None,
            _GatherSum.apply(sources, weights, ctx.rows, False) if wants_targets else None,
            None,
            None,
        )


class _GatherMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: torch.Tensor, rows: RowMap) -> torch.Tensor:
        out, winners = row_backend(features).gather_max(features, rows)
        ctx.save_for_backward(winners)
        ctx.rows = rows
        return out

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (winners,) = ctx.saved_tensors
        routed = row_backend(grad).gather_sum(grad.detach(), ctx.rows.reverse(), None, winners)
        return first_order_only("a max reduction", (routed, None), (grad,))


def reduce_rows(
    features: torch.Tensor, rows: RowMap, reduce: str = "sum", weights: torch.Tensor | None = None
) -> torch.Tensor:
    """Targets without a pair get 0. Weights are [pairs, heads]."""
    check_floating(features, "a reduction")
    if weights is not None:
        weights = weights.to(accumulator(features.dtype))
    if is_traced(features):
        return traced.reduce_rows(features, rows, reduce, weights)
    if reduce == "max":
        return _GatherMax.apply(features, rows)
    return _GatherSum.apply(features, weights, rows, reduce == "mean")


def move_rows(features: torch.Tensor, rows: RowMap) -> torch.Tensor:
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


def column_sums(features: torch.Tensor) -> torch.Tensor:
    """`features.sum(0)`, but the same for any number of threads."""
    if not features.is_cpu:
        return features.sum(0)
    targets = torch.zeros(features.shape[0], dtype=torch.int32, device=features.device)
    return reduce_rows(features, RowMap(None, targets, features.shape[0], 1))[0]


def gather_reduce(
    features: torch.Tensor,
    kernel_map: KernelMap,
    reduce: str = "sum",
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """out[o] = the "sum", "mean" or "max" over the pairs (i, o) of features[i]; 0 without pairs.

    features [input_rows, C] gives [output_rows, C]. For a sum or a mean, `weights` scales each
    pair of `kernel_map.pairs()`: [pairs], or [pairs, heads] for equal runs of channels. Weights
    get gradients too.

    >>> x = se.SparseTensor(torch.tensor([[1.0], [5.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> gather_reduce(x.features, x.manager.kernel_map(x.key, x.key, 3), "max").tolist()
    [[5.0], [5.0]]
    """
    features = map_input(features, kernel_map)
    choice(reduce, "reduce", REDUCTIONS)
    rows = kernel_map._row_map()
    if weights is None:
        return reduce_rows(features, rows, reduce)
    if reduce == "max":
        raise ValueError("weights apply to 'sum' and 'mean', not to 'max'")
    weights, pairs, channels = (
        as_tensor(weights, "weights"),
        kernel_map._pairs.inputs.shape[0],
        features.shape[1],
    )
    check_device(weights, "weights", features.device, "the features are")
    table = weights[:, None] if weights.ndim == 1 else weights
    if (
        table.ndim != 2
        or table.shape[0] != pairs
        or table.shape[1] == 0
        or channels % table.shape[1]
    ):
        raise ValueError(
            f"weights must be [{pairs}] or [{pairs}, heads], "
            f"with heads dividing {channels} channels; got {list(weights.shape)}"
        )
    if rows.pairs != pairs:
        table = torch.nn.functional.pad(table, (0, 0, 0, rows.pairs - pairs))
    return reduce_rows(features, rows, reduce, table)
