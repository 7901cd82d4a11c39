"""Batch, instance and group norm: one primitive, over statistics pooled in different ways."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._arguments import (
    FEATURE_DTYPES,
    check_device,
    check_floating,
    check_same_channels,
    describe,
    integer,
    real,
)
from .._backends.layout import accumulator, stacked
from .._coords.row_map import RowMap
from .._primitives.define import wants_gradient
from .._primitives.norm import Measured, Sharing, at_least_one, moments, normalize, row_counts
from .._primitives.standardize import Norm, Running, can_standardize, standardize
from .._torch.tracing import is_traced, untraced, untraced_if_live
from ._operands import Batched, Rows, check_batched, features_of, like
from ._union import features_on


class _Statistics(NamedTuple):
    """Tensors are float64 [segments, C]."""

    mean: torch.Tensor
    variance: torch.Tensor
    counts: torch.Tensor | int | None = None  # None if they do not depend on the input.
    items: RowMap | None = None
    sharing: Sharing = Sharing()


def _measure(x: torch.Tensor, items: RowMap | None, sharing: Sharing) -> _Statistics:
    (mean, variance), counts = moments(x.detach(), items), row_counts(x, items)
    if sharing.channels == 1 and sharing.process_group is None:
        return _Statistics(mean, variance, counts, items, sharing)
    local = torch.stack([mean, variance, torch.ones_like(mean) * counts])
    means, variances, sizes = sharing.of_all_ranks(local).unbind(1)
    shared_counts = sharing.total(sizes)[:, :1].long()
    shared_mean = sharing.total(means * sizes) / at_least_one(shared_counts)
    spread = sharing.total((variances + (means - shared_mean).square()) * sizes)
    return _Statistics(
        shared_mean, spread / at_least_one(shared_counts), shared_counts, items, sharing
    )


def _normalize(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    statistics: _Statistics,
    eps: float,
    relu: bool,
) -> torch.Tensor:
    mean, variance, counts, items, sharing = statistics
    inverse = (variance + eps).rsqrt_()
    scale = inverse if weight is None else inverse * weight
    shift = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype).expand_as(mean)
    measured = None if counts is None else Measured(inverse, counts, sharing)
    return normalize(x, mean, scale, shift, residual, items, relu, measured)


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


def _update(
    running_mean: torch.Tensor, running_var: torch.Tensor, statistics: _Statistics, momentum: float
) -> None:
    """A mean needs one row and a variance two; with fewer, the running value stays."""
    count: Any = statistics.counts
    for running, value, least in (
        (running_mean, statistics.mean, 1),
        (running_var, statistics.variance * count / at_least_one(count - 1), 2),
    ):
        step = momentum * (
            count.ge(least).double() if isinstance(count, torch.Tensor) else count >= least
        )
        running.copy_((running * (1 - step) + value * step)[0])


def _train(
    process_group: Any,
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
    sharing = Sharing(1, process_group)
    if can_standardize(x):
        running = None
        if running_mean is not None and running_var is not None:
            running = Running(running_mean, running_var, momentum)
        return standardize(x, weight, bias, residual, Norm(None, sharing, eps, relu, running))
    statistics = _measure(x, None, sharing)
    if running_mean is not None and running_var is not None:
        _update(running_mean, running_var, statistics, momentum)
    return _normalize(x, weight, bias, residual, statistics, eps, relu)


# An operator cannot take a process group.
_train_together = untraced(_train)


def _suits_torch(x: torch.Tensor, *vectors: torch.Tensor | None) -> bool:
    """Off the CPU, torch's own kernels serve a batch norm that pools no ranks.

    They need two rows, and the weight, the bias and both running statistics in one type.
    """
    if x.is_cpu or is_traced(x) or x.shape[0] < 2 or x.shape[1] == 0:
        return False
    dtypes = {None if vector is None else vector.dtype for vector in vectors}
    return dtypes in ({x.dtype}, {accumulator(x.dtype)})


def _for_torch(running: Any, training: bool, *inputs: torch.Tensor | None) -> Any:
    """torch saves a running statistic for backward, and a later call may update it before that.

    In training the saved values are not read, so an alias that hides the update will do.
    """
    if training:
        return running.data
    return running.clone() if wants_gradient(inputs) else running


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
    """Normalize each channel over all rows, as `torch.nn.functional.batch_norm` does.

    The result is (x - mean) / sqrt(var + eps) * weight + bias. The same pass can add a residual and
    then apply ReLU.

    Args:
        x: A sparse tensor, a field or a plain tensor, with float features [rows, C]. Any number of
            rows works.
        running_mean: Float [C], updated in place in training if `running_var` is given too. May be
            None in training only.
        running_var: Float [C], as `running_mean`. It is updated only from two rows or more.
        weight: Float [C], or None for no scaling.
        bias: Float [C], or None for no shift.
        training: If True, use the statistics of `x` instead of the running ones.
        momentum: The weight of this batch in the running statistics, from 0 to 1.
        eps: Added to the variance.
        residual: Added after the normalization. The same kind of tensor as `x`, with C channels on
            the same sites or points.
        relu: Whether to apply ReLU last.
        process_group: If given, training statistics cover the rows of all its ranks.

    Returns:
        The same kind of tensor as `x`, with features [rows, C] in the same dtype.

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
        mean, var = (_for_torch(v, training, features, weight, bias) for v in vectors[2:])
        out = torch.batch_norm(features, weight, bias, mean, var, bool(training), step, eps, False)
        out = out if added is None else out.add_(added)
        return like(x, out.relu_() if relu else out)
    if training:
        out = (_train if process_group is None else _train_together)(
            process_group,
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
    statistics = _Statistics(*stacked([running_mean, running_var]).detach().double()[:, None])
    return like(x, _normalize(features, weight, bias, added, statistics, eps, bool(relu)))


@untraced_if_live
def instance_norm(
    x: Batched,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> Batched:
    """Normalize each channel over the rows of each batch item.

    Args:
        x: A sparse tensor or a field, with float features [rows, C].
        weight: Float [C], or None for no scaling.
        bias: Float [C], or None for no shift.
        eps: Added to the variance.

    Returns:
        The same kind of tensor as `x`, with features [rows, C] in the same dtype.

    >>> x = se.SparseTensor(torch.tensor([[1.0], [3.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> instance_norm(x, eps=0).features.tolist()
    [[-1.0], [1.0]]
    """
    return _per_item(x, "instance norm", 1, weight, bias, eps)


@untraced_if_live
def group_norm(
    x: Batched,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> Batched:
    """Normalize each group of channels over the rows of each batch item.

    Args:
        x: A sparse tensor or a field, with float features [rows, C].
        num_groups: The number of groups, each of C / num_groups consecutive channels. It must
            divide C.
        weight: Float [C], or None for no scaling.
        bias: Float [C], or None for no shift.
        eps: Added to the variance.

    Returns:
        The same kind of tensor as `x`, with features [rows, C] in the same dtype.

    >>> x = se.SparseTensor(torch.tensor([[1.0, 3.0]]), torch.tensor([[0, 0]]))
    >>> group_norm(x, 1, eps=0).features.tolist()
    [[-1.0, 1.0]]
    """
    channels, groups = features_of(x).shape[1], integer(num_groups, "num_groups")
    if channels % groups:
        raise ValueError(f"{groups} groups do not divide {channels} channels")
    return _per_item(x, "group norm", max(channels // groups, 1), weight, bias, eps)


def _per_item(
    x: Batched,
    operation: str,
    shared_channels: int,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> Batched:
    check_batched(x, operation)
    _check(x.features, operation, eps, weight=weight, bias=bias)
    features, items, sharing = x.features, x._items(), Sharing(shared_channels)
    if can_standardize(features):
        return x.with_features(standardize(features, weight, bias, None, Norm(items, sharing, eps)))
    statistics = _measure(features, items, sharing)
    return x.with_features(_normalize(features, weight, bias, None, statistics, eps, False))


def layer_norm(
    x: Rows, weight: torch.Tensor | None = None, bias: torch.Tensor | None = None, eps: float = 1e-5
) -> Rows:
    """Normalize each row over its channels.

    Args:
        x: A sparse tensor, a field or a plain tensor, with float features [rows, C].
        weight: [C] in a dtype that `torch.nn.functional.layer_norm` takes with these features, such
            as their own, or None for no scaling.
        bias: [C] in the dtype of `weight`, or None for no shift.
        eps: Added to the variance.

    Returns:
        The same kind of tensor as `x`, with features [rows, C] in the same dtype.

    >>> layer_norm(torch.tensor([[1.0, 3.0]]), eps=0).tolist()
    [[-1.0, 1.0]]
    """
    features = features_of(x)
    _check(features, "layer norm", eps, weight=weight, bias=bias)
    return like(x, torch.nn.functional.layer_norm(features, features.shape[1:], weight, bias, eps))
