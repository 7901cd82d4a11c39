"""A norm that measures its input, as two native calls each way.

It equals `moments` and `normalize` of norm.py with the arithmetic on their statistics in between,
which as torch operations takes dozens of launches. Tracers and the portable back end use those.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import compiled
from .._backends.dispatch import row_backend
from .._backends.layout import prepared
from .._coords.row_map import RowMap
from .._torch.tracing import is_traced, untraced
from .define import wants_gradient
from .norm import Sharing, check_rows


class Running(NamedTuple):
    """Running statistics [C], to update in place."""

    mean: Tensor
    variance: Tensor
    momentum: float


class Norm(NamedTuple):
    items: RowMap | None
    sharing: Sharing
    eps: float
    relu: bool = False
    running: Running | None = None


def can_standardize(x: Tensor) -> bool:
    return not is_traced(x) and row_backend(x) is compiled


def _forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, norm: Norm
) -> tuple[Tensor, Tensor]:
    items, sharing, eps, relu, running = norm
    moments = sharing.of_all_ranks(compiled.moments(x, items, counts=True))
    return compiled.standardize(
        x, items, moments, sharing.channels, weight, bias, eps, running, residual, relu
    )


class _Standardize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Tensor:
        weight, bias, _, norm = rest
        out, statistics = _forward(x, *rest)
        ctx.save_for_backward(x, out if norm.relu else None, statistics)
        ctx.items, ctx.sharing = norm.items, norm.sharing
        ctx.weight = weight  # Not saved: its values are not read again, and may change.
        is_wide = any(v is not None and v.dtype == torch.float64 for v in (weight, bias))
        ctx.vector_dtype = torch.float64 if is_wide else torch.float32
        return out

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = ctx, grad, *ctx.saved_tensors
        x_grad, weight_grad, bias_grad, gated = (
            _Gradients.apply(ctx.weight, *arguments)
            if torch.is_grad_enabled()
            else _gradients(*arguments)
        )
        residual_grad = (grad if gated is None else gated) if ctx.needs_input_grad[3] else None
        return x_grad, weight_grad, bias_grad, residual_grad, None


def _gradients(
    ctx: Any, grad: Tensor, x: Tensor, gate: Tensor | None, statistics: Tensor
) -> tuple[Tensor | None, ...]:
    of_x, of_weight, of_bias, of_residual, _ = ctx.needs_input_grad
    items, sharing = ctx.items, ctx.sharing
    rows = prepared(grad), prepared(gate), prepared(x)  # Once for both passes.
    sums = sharing.of_all_ranks(compiled.gradient_sums(*rows, items, statistics[0]))
    keep_gated = of_residual and gate is not None
    x_grad, gated, weight_grad, bias_grad = compiled.standardize_backward(
        *rows,
        items,
        sums,
        sharing.rank,
        sharing.channels,
        statistics,
        ctx.vector_dtype,
        of_x,
        keep_gated,
    )
    return (
        x_grad if of_x else None,
        compiled.column_sums(weight_grad) if of_weight else None,
        compiled.column_sums(bias_grad) if of_bias else None,
        gated,
    )


class _Gradients(torch.autograd.Function):
    """Makes differentiating them an error, never a zero.

    They depend on the weight through the statistics, which autograd cannot see, so it is an input.
    """

    @staticmethod
    def forward(_: Any, _weight: Tensor | None, *arguments: Any) -> tuple[Tensor | None, ...]:
        return _gradients(*arguments)

    @staticmethod
    def backward(*_: Any) -> Any:
        raise NotImplementedError(
            "normalization has no second derivative; convolution and the linear operations do"
        )


def standardize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, norm: Norm
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias + residual, then ReLU if asked."""
    check_rows(x, norm.items, like_x=[residual])
    arguments = x, weight, bias, residual, norm
    return _Standardize.apply(*arguments) if wants_gradient(arguments) else _forward(*arguments)[0]
