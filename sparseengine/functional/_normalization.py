"""Batch, instance and group norm: one Function, over statistics pooled in different ways."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._arguments import FEATURE_DTYPES, check_device, check_floating, describe, integer, real
from .._backends.dispatch import row_backend
from .._backends.layout import accumulator, prepared
from .._backends.maps import RowMap
from .._traced import norm as traced
from .._traced.breaks import is_traced, untraced, untraced_if_live
from ._autograd import first_order_only
from ._global_pooling import Batched
from ._operands import Rows, check_batched, features_of, like
from ._union import check_same_channels, features_on

# Replaces each entry of [..., segments, C] by the sum over the entries that share statistics.
Pool = Callable[[torch.Tensor], torch.Tensor]


class _Statistics(NamedTuple):
    """Tensors are float64 [segments, C]."""

    mean: torch.Tensor
    variance: torch.Tensor
    rows: torch.Tensor | int | None = None  # None if the statistics do not depend on the input.
    items: RowMap | None = None
    pool: Pool | None = None


def _at_least_one(count: torch.Tensor | int) -> torch.Tensor | int:
    return count.clamp(min=1) if isinstance(count, torch.Tensor) else max(count, 1)


def _measure(x: torch.Tensor, items: RowMap | None, pool: Pool | None) -> _Statistics:
    count: torch.Tensor | int
    if is_traced(x):
        segments = (None, 1) if items is None else (items.targets, items.target_rows)
        (mean, variance), count = traced.moments(x, *segments), traced.row_counts(x, *segments)
    else:
        mean, variance = row_backend(x).moments(x.detach(), items)
        count = x.shape[0] if items is None else items.counts(x.device)
    if pool is None:
        return _Statistics(mean, variance, count, items)
    total, pooled_count = pool(torch.stack([mean * count, torch.ones_like(mean) * count]))
    pooled_mean = total / _at_least_one(pooled_count)
    spread = pool((variance + (mean - pooled_mean).square()) * count)
    return _Statistics(pooled_mean, spread / _at_least_one(pooled_count), pooled_count, items, pool)


def _affine(
    statistics: _Statistics, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """One over the deviation, and the scale and the shift of a centred input."""
    mean, inverse = statistics.mean, (statistics.variance + eps).rsqrt_()
    shift = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype).expand_as(mean)
    return inverse, inverse if weight is None else inverse * weight, shift


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        statistics: _Statistics,
        eps: float,
        relu: bool,
    ) -> torch.Tensor:
        mean = statistics.mean
        inverse, scale, shift = _affine(statistics, weight, bias, eps)
        out = row_backend(x).normalize(x, statistics.items, mean, scale, shift, residual, relu)
        ctx.save_for_backward(x, weight, out if relu else None)
        ctx.statistics, ctx.inverse, ctx.scale = statistics, inverse, scale
        return out

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, gate = ctx.saved_tensors
        (mean, _, count, items, pool), inverse = ctx.statistics, ctx.inverse
        _, wants_weight, wants_bias, wants_residual = ctx.needs_input_grad[:4]
        backend = row_backend(x)
        with torch.no_grad():
            g = grad if grad.is_contiguous() else prepared(grad).to(grad.dtype)
            sums = backend.gradient_sums(g, gate, x, items, mean)
            if count is None:
                shift = slope = torch.zeros_like(mean)
            else:
                weighted = sums if weight is None else sums * weight
                shift, slope = (pool(weighted) if pool else weighted) * (
                    inverse / -_at_least_one(count)
                )
                slope = slope * inverse.square()
            keep_gated = wants_residual and gate is not None
            grad_x, gated = backend.normalize_backward(
                g, gate, x, items, mean, ctx.scale, slope, shift, keep_gated
            )
            gradients = (
                grad_x,
                (sums[1] * inverse).sum(0) if wants_weight else None,
                sums[0].sum(0) if wants_bias else None,
                (gated if keep_gated else g) if wants_residual else None,
            )
        return *first_order_only("normalization", gradients, (grad, x, weight)), None, None, None


def _normalize(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    statistics: _Statistics,
    eps: float,
    relu: bool,
) -> torch.Tensor:
    if not is_traced(x):
        return _Normalize.apply(x, weight, bias, residual, statistics, eps, relu)
    _, scale, shift = _affine(statistics, weight, bias, eps)
    items = None if statistics.items is None else statistics.items.targets
    return traced.normalize(x, statistics.mean, scale, shift, residual, items, relu)


def _check(
    features: torch.Tensor, operation: str, eps: float, **vectors: torch.Tensor | None
) -> None:
    check_floating(features, operation)
    real(eps, "eps")
    for name, vector in vectors.items():
        if vector is None:
            continue
        if not isinstance(vector, torch.Tensor) or vector.dtype not in FEATURE_DTYPES:
            raise TypeError(f"{name} must be a floating-point tensor, got {describe(vector)}")
        if vector.shape != features.shape[1:]:
            raise ValueError(
                f"{operation} got features with {features.shape[1]} channels, "
                f"but its {name} has shape {list(vector.shape)}"
            )
        check_device(vector, name, features.device, "the features are")


def _across(process_group: Any) -> Pool:
    def pool(values: torch.Tensor) -> torch.Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=process_group)
        return total

    return pool


def _update(
    running_mean: torch.Tensor, running_var: torch.Tensor, statistics: _Statistics, momentum: float
) -> None:
    """A mean needs one row and a variance two; with fewer, the running value stays."""
    count: Any = statistics.rows
    for running, value, least in (
        (running_mean, statistics.mean, 1),
        (running_var, statistics.variance * (count / _at_least_one(count - 1)), 2),
    ):
        step = momentum * (count >= least)
        running.copy_((running * (1 - step) + value.detach() * step)[0])


def _train(
    pool: Pool | None,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    momentum: float,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    eps: float,
    relu: bool,
) -> torch.Tensor:
    statistics = _measure(x, None, pool)
    if running_mean is not None and running_var is not None:
        _update(running_mean, running_var, statistics, momentum)
    return _normalize(x, weight, bias, residual, statistics, eps, relu)


# A traced sum over ranks would have no gradient.
_train_together = untraced(_train)


def _suits_torch(x: torch.Tensor, *vectors: torch.Tensor | None) -> bool:
    """On a GPU, torch's batch norm takes a few launches where the float64 statistics take dozens.

    It needs two rows, and the weight, the bias and both running statistics in one type.
    """
    if x.is_cpu or is_traced(x) or x.shape[0] < 2 or x.shape[1] == 0:
        return False
    dtypes = {None if vector is None else vector.dtype for vector in vectors}
    return dtypes in ({x.dtype}, {accumulator(x.dtype)})


@untraced_if_live
def batch_norm(
    x: Rows,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Rows | None = None,
    relu: bool = False,
    process_group: Any = None,
) -> Rows:
    """(x - mean) / sqrt(var + eps) * weight + bias over all rows, as `torch.nn.functional` has it.

    The same pass can add `residual` (on the same sites) and then apply ReLU. With a
    `process_group`, training statistics cover the rows of all its ranks. Any row count works.

    >>> batch_norm(torch.tensor([[1.0], [3.0]]), None, None, training=True, eps=0).tolist()
    [[-1.0], [1.0]]
    """
    features = features_of(x)
    _check(
        features,
        "batch norm",
        eps,
        weight=weight,
        bias=bias,
        running_mean=running_mean,
        running_var=running_var,
    )
    added = None
    if residual is not None:
        added = features_on(x, residual).to(features.dtype)
        check_same_channels(features, added)
    vectors = weight, bias, running_mean, running_var
    if process_group is None and _suits_torch(features, *vectors):
        step = real(momentum, "momentum", 0, 1) if training else 0.0
        out = torch.batch_norm(features, *vectors, bool(training), step, eps, False)
        out = out if added is None else out.add_(added)
        return like(x, out.relu_() if relu else out)
    if training:
        pool = None if process_group is None else _across(process_group)
        out = (_train if pool is None else _train_together)(
            pool,
            running_mean,
            running_var,
            real(momentum, "momentum", 0, 1),
            features,
            weight,
            bias,
            added,
            eps,
            bool(relu),
        )
        return like(x, out)
    if running_mean is None or running_var is None:
        raise ValueError("batch norm needs running_mean and running_var unless training=True")
    statistics = _Statistics(*torch.stack([running_mean, running_var]).detach().double()[:, None])
    return like(x, _normalize(features, weight, bias, added, statistics, eps, bool(relu)))


@untraced_if_live
def instance_norm(
    x: Batched,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> Batched:
    """Normalizes each channel over the rows of each batch item; `weight` and `bias` are [C].

    >>> x = se.SparseTensor(torch.tensor([[1.0], [3.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> instance_norm(x, eps=0).features.tolist()
    [[-1.0], [1.0]]
    """
    return _per_item(x, "instance norm", None, weight, bias, eps)


@untraced_if_live
def group_norm(
    x: Batched,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> Batched:
    """Normalizes each run of C / num_groups channels over the rows of each batch item.

    >>> x = se.SparseTensor(torch.tensor([[1.0, 3.0]]), torch.tensor([[0, 0]]))
    >>> group_norm(x, 1, eps=0).features.tolist()
    [[-1.0, 1.0]]
    """
    channels, groups = features_of(x).shape[1], integer(num_groups, "num_groups")
    if channels % groups:
        raise ValueError(f"{groups} groups do not divide {channels} channels")

    def pool(values: torch.Tensor) -> torch.Tensor:
        grouped = values.unflatten(-1, (groups, channels // groups))
        return grouped.sum(-1, keepdim=True).expand_as(grouped).flatten(-2)

    return _per_item(x, "group norm", pool, weight, bias, eps)


def _per_item(
    x: Batched,
    operation: str,
    pool: Pool | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> Batched:
    check_batched(x, operation)
    _check(x.features, operation, eps, weight=weight, bias=bias)
    statistics = _measure(x.features, x._items(), pool)
    return x.with_features(_normalize(x.features, weight, bias, None, statistics, eps, False))


def layer_norm(
    x: Rows, weight: torch.Tensor | None = None, bias: torch.Tensor | None = None, eps: float = 1e-5
) -> Rows:
    """Normalizes each row over its channels; `weight` and `bias` are [C].

    >>> layer_norm(torch.tensor([[1.0, 3.0]]), eps=0).tolist()
    [[-1.0, 1.0]]
    """
    features = features_of(x)
    _check(features, "layer norm", eps, weight=weight, bias=bias)
    return like(x, torch.nn.functional.layer_norm(features, features.shape[1:], weight, bias, eps))
