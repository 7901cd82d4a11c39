"""The passes over the features that batch, instance and group norm share.

Rows belong to segments: `items` carries each row to its batch item, or is None for one segment.
Statistics are float64 [segments, C].
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._arguments import check_features, check_tensor
from .._backends.dispatch import row_backend
from .._backends.layout import accumulator, prepared
from .._coords.row_map import RowMap
from .._torch.tracing import is_traced
from .define import GradientKernel, Gradients, Primitive, define
from .reduce import gather_sum, given_rows


class Sharing(NamedTuple):
    """Which values have their statistics in common, beyond those of one channel and segment."""

    channels: int = 1  # Runs of this many.
    process_group: Any = None

    @property
    def rank(self) -> int:
        return 0 if self.process_group is None else dist.get_rank(self.process_group)

    def of_all_ranks(self, values: Tensor) -> Tensor:
        """[ranks, *values.shape]. Each rank then adds the same numbers in the same order."""
        if self.process_group is None:
            return values[None]
        ranks = dist.get_world_size(self.process_group)
        gathered = values.new_empty(ranks, *values.shape)
        # torch 2.13 deprecates the second name, and older versions lack the first.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(gathered.flatten(0, 1), values.detach(), group=self.process_group)
        return gathered

    def total(self, values: Tensor) -> Tensor:
        """From [ranks, ..., C] to [..., C]: each entry's sum with those that share with it."""
        values = values[0] if self.process_group is None else values.sum(0)
        if self.channels == 1:
            return values
        runs = values.unflatten(-1, (values.shape[-1] // self.channels, self.channels))
        return runs.sum(-1, keepdim=True).expand_as(runs).flatten(-2)


class Measured(NamedTuple):
    """Says that a norm's statistics are those of its input, and so part of the gradient."""

    inverse: Tensor  # One over the standard deviation; the scale is this times a weight.
    counts: Tensor | int  # Of the values behind each statistic.
    sharing: Sharing


def at_least_one(count: Tensor | int) -> Tensor | int:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)


def row_counts(x: Tensor, items: RowMap | None) -> Tensor | int:
    """Of each segment. A tensor when traced, so that no graph is tied to a row count."""
    if items is not None:
        return items.counts(x.device)
    return x.new_full((1, 1), x.shape[0], dtype=torch.int64) if is_traced(x) else x.shape[0]


class _Items(RowMap):
    """Segments given to an operator. Every row must have one."""

    __slots__ = ()

    def check_indices(self, lowest: int = 0) -> None:
        super().check_indices(lowest)


def _given_items(x: Tensor, items: Tensor | None, segments: int) -> RowMap | None:
    if items is not None:
        rows = given_rows(x, None, items, segments)
        return _Items(None, rows.targets, rows.source_rows, segments)
    if segments != 1:
        raise ValueError(f"without items there is one segment, got {segments}")
    return None


def _items_like(x: Tensor, items: Tensor | None, statistic: Tensor) -> RowMap | None:
    return _given_items(x, items, check_features(statistic, "a statistic")[0])


def _targets(items: RowMap | None) -> Tensor | None:
    return None if items is None else items.targets


def _segments(items: RowMap | None) -> int:
    return 1 if items is None else items.target_rows


def check_rows(
    x: Tensor, items: RowMap | None, statistics: Sequence[Any] = (), like_x: Sequence[Any] = ()
) -> None:
    rows, channels = check_features(x, "normalization")
    if items is not None and rows != items.source_rows:
        raise ValueError(f"got {rows} rows of features for {items.source_rows} batch indices")
    dtype = torch.float32 if x.is_mps else torch.float64  # Apple's GPUs have no float64.
    for statistic in statistics:
        check_tensor(statistic, "a statistic", [_segments(items), channels], x, dtype)
    for tensor in like_x:
        check_tensor(tensor, "a residual, gradient or gate", [rows, channels], x)


class Moments(Primitive):
    """[2, segments, C]: the mean and the biased variance."""

    name = "moments"

    @staticmethod
    def run(x: Tensor, items: RowMap | None) -> Tensor:
        return row_backend(x).moments(x, items)

    check = staticmethod(check_rows)

    @staticmethod
    def fake(x: Tensor, items: RowMap | None) -> Tensor:
        return x.new_empty(2, _segments(items), x.shape[1], dtype=torch.float64)

    @staticmethod
    def save(*values: Any) -> Sequence[Any]:
        return values

    @staticmethod
    def backward(grad: Tensor, out: Tensor, x: Tensor, items: RowMap | None) -> Gradients:
        shares = grad / at_least_one(row_counts(x, items))
        per_segment = torch.stack([out[0], shares[0], 2 * shares[1]]).to(accumulator(x.dtype))
        mean, shift, slope = per_segment if items is None else per_segment[:, items.targets]
        return {"x": lambda: ((x - mean) * slope + shift).to(x.dtype)}

    @staticmethod
    def to_operator(x: Tensor, items: RowMap | None) -> Sequence[Any]:
        return x, _targets(items), _segments(items)

    @staticmethod
    def from_operator(x: Tensor, items: Tensor | None, segments: int) -> Sequence[Any]:
        return x, _given_items(x, items, segments)


class Normalize(Primitive):
    """(x - mean) * scale + shift + residual, then ReLU if asked."""

    name = "normalize"

    @staticmethod
    def run(
        x: Tensor,
        mean: Tensor,
        scale: Tensor,
        shift: Tensor,
        residual: Tensor | None,
        items: RowMap | None,
        relu: bool,
        measured: Measured | None,  # With it, one pass gives the whole gradient of x.
    ) -> Tensor:
        return row_backend(x).normalize(x, items, mean, scale, shift, residual, relu)

    @staticmethod
    def check(x: Tensor, *rest: Any) -> None:
        mean, scale, shift, residual, items, _, measured = rest
        check_rows(x, items, [mean, scale, shift, measured and measured.inverse], [residual])
        if measured and (measured.sharing.channels < 1 or x.shape[1] % measured.sharing.channels):
            raise ValueError(f"runs of {measured.sharing.channels} do not divide the channels")

    @staticmethod
    def fake(x: Tensor, *_: Any) -> Tensor:
        return x.new_empty(x.shape)

    @staticmethod
    def save(out: Tensor, x: Tensor, *rest: Any) -> Sequence[Any]:
        mean, scale, _, residual, items, relu, measured = rest
        keep_gated = relu and residual is not None and residual.requires_grad
        return out if relu else None, x, mean, scale, items, measured, keep_gated

    @staticmethod
    def backward(
        grad: Tensor,
        gate: Tensor | None,
        x: Tensor,
        mean: Tensor,
        scale: Tensor,
        items: RowMap | None,
        measured: Measured | None,
        keep_gated: bool,
    ) -> Gradients:
        if not (is_traced(grad) or grad.is_contiguous() or grad.requires_grad):
            grad = prepared(grad)  # Once for both passes, in reused memory.
        sums = gradient_sums(grad, gate, x, mean, items)
        if measured is None:
            shift = slope = torch.zeros_like(mean)
        else:
            total = measured.sharing.total(measured.sharing.of_all_ranks(sums) * scale)
            shift, slope = total / -at_least_one(measured.counts)
            slope = slope * measured.inverse.square()

        @functools.cache
        def second_pass() -> tuple[Tensor, Tensor]:
            return input_gradient(grad, gate, x, mean, scale, slope, shift, items, keep_gated)

        return {
            "x": lambda: second_pass()[0],
            "mean": lambda: -scale * sums[0],
            "scale": lambda: sums[1],
            "shift": lambda: sums[0],
            "residual": lambda: second_pass()[1] if keep_gated else grad,
        }

    @staticmethod
    def to_operator(*arguments: Any) -> Sequence[Any]:
        *tensors, items, relu, measured = arguments
        if measured is None:
            return *tensors, _targets(items), relu
        inverse, counts, sharing = measured
        return *tensors, _targets(items), relu, inverse, counts, sharing.channels

    @staticmethod
    def from_operator(
        x: Tensor,
        mean: Tensor,
        scale: Tensor,
        shift: Tensor,
        residual: Tensor | None,
        items: Tensor | None,
        relu: bool,
        inverse: Tensor | None = None,
        counts: Tensor | None = None,
        shared_channels: int = 1,
    ) -> Sequence[Any]:
        rows, measured = _items_like(x, items, mean), None
        if (inverse is None) != (counts is None):
            raise ValueError("inverse and counts must be given together")
        if inverse is not None and counts is not None:
            check_tensor(counts, "counts", [mean.shape[0], 1], x, torch.int64)
            measured = Measured(inverse, counts, Sharing(shared_channels))
        return x, mean, scale, shift, residual, rows, relu, measured


class GradientSums(GradientKernel):
    """[2, segments, C]: the sums of g and of g * (x - mean), with g = grad where gate > 0."""

    name, operation = "normalize_backward", "normalization"

    @staticmethod
    def run(
        grad: Tensor, gate: Tensor | None, x: Tensor, mean: Tensor, items: RowMap | None
    ) -> Tensor:
        return row_backend(x).gradient_sums(grad, gate, x, items, mean)

    @staticmethod
    def check(grad: Tensor, gate: Any, x: Tensor, mean: Tensor, items: RowMap | None) -> None:
        check_rows(x, items, [mean], [grad, gate])

    @staticmethod
    def fake(grad: Tensor, gate: Any, x: Tensor, mean: Tensor, items: Any) -> Tensor:
        return mean.new_empty(2, *mean.shape)

    @staticmethod
    def to_operator(*arguments: Any) -> Sequence[Any]:
        return *arguments[:-1], _targets(arguments[-1])

    @staticmethod
    def from_operator(
        grad: Tensor, gate: Tensor | None, x: Tensor, mean: Tensor, items: Tensor | None
    ) -> Sequence[Any]:
        return grad, gate, x, mean, _items_like(x, items, mean)


class InputGradient(GradientKernel):
    """g * scale + (x - mean) * slope + shift; then g itself if `keep_gated`, or else no rows."""

    name, operation = "normalize_input_backward", "normalization"

    @staticmethod
    def run(
        grad: Tensor,
        gate: Tensor | None,
        x: Tensor,
        mean: Tensor,
        scale: Tensor,
        slope: Tensor,
        shift: Tensor,
        items: RowMap | None,
        keep_gated: bool,
    ) -> tuple[Tensor, Tensor]:
        out, gated = row_backend(x).normalize_backward(
            grad, gate, x, items, mean, scale, slope, shift, keep_gated
        )
        return out, x.new_empty(0, x.shape[1]) if gated is None else gated

    @staticmethod
    def check(grad: Tensor, gate: Any, x: Tensor, *rest: Any) -> None:
        *statistics, items, keep_gated = rest
        check_rows(x, items, statistics, [grad, gate])
        if keep_gated and gate is None:
            raise ValueError("keep_gated needs a gate")

    @staticmethod
    def fake(grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        rows, channels = grad.shape
        return grad.new_empty(rows, channels), grad.new_empty(rows if rest[-1] else 0, channels)

    @staticmethod
    def to_operator(*arguments: Any) -> Sequence[Any]:
        return *arguments[:-2], _targets(arguments[-2]), arguments[-1]

    @staticmethod
    def from_operator(
        grad: Tensor,
        gate: Tensor | None,
        x: Tensor,
        mean: Tensor,
        scale: Tensor,
        slope: Tensor,
        shift: Tensor,
        items: Tensor | None,
        keep_gated: bool,
    ) -> Sequence[Any]:
        return grad, gate, x, mean, scale, slope, shift, _items_like(x, items, mean), keep_gated


class ScaleRows(Primitive):
    """Each row times its segment's row of `factors`. No spread copy of those is made or saved."""

    name = "scale_rows"

    @staticmethod
    def run(x: Tensor, factors: Tensor, items: RowMap) -> Tensor:
        scale = factors.double()
        zero = torch.zeros_like(scale)
        return row_backend(x).normalize(x, items, zero, scale, zero, None, False)

    @staticmethod
    def check(x: Tensor, factors: Tensor, items: RowMap) -> None:
        check_rows(x, items)
        check_tensor(factors, "factors", [items.target_rows, x.shape[1]], x)

    @staticmethod
    def fake(x: Tensor, *_: Any) -> Tensor:
        return x.new_empty(x.shape)

    @staticmethod
    def save(_: Tensor, *arguments: Any) -> Sequence[Any]:
        return arguments

    @staticmethod
    def backward(grad: Tensor, x: Tensor, factors: Tensor, items: RowMap) -> Gradients:
        def of_factors() -> Tensor:
            if torch.is_grad_enabled():  # Slower, but it can be differentiated again.
                return gather_sum(grad * x, None, items, False)
            zero = torch.zeros_like(factors, dtype=torch.float64)
            return gradient_sums(grad, None, x, zero, items)[1].to(factors.dtype)

        return {"x": lambda: scale_rows(grad, factors, items), "factors": of_factors}

    @staticmethod
    def to_operator(x: Tensor, factors: Tensor, items: RowMap) -> Sequence[Any]:
        return x, factors, items.targets

    @staticmethod
    def from_operator(x: Tensor, factors: Tensor, items: Tensor) -> Sequence[Any]:
        return x, factors, _items_like(x, items, factors)


moments = define(Moments)
normalize = define(Normalize)
gradient_sums = define(GradientSums)
input_gradient = define(InputGradient)
scale_rows = define(ScaleRows)
