"""What the autograd Functions share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: str, gradient: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        ctx.operation = operation
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise NotImplementedError(
            f"{ctx.operation} has no second derivative; convolution and the linear operations do"
        )


def first_order_only(
    operation: str, gradients: Sequence[torch.Tensor | None], sources: Sequence[torch.Tensor | None]
) -> tuple[torch.Tensor | None, ...]:
    """Gradients that raise when differentiated with respect to anything behind `sources`.

    torch's once_differentiable watches only the incoming gradient, and would let a gradient
    penalty lose terms in silence.
    """
    anchors = [source for source in sources if source is not None and source.requires_grad]
    if not (anchors and torch.is_grad_enabled()):
        return tuple(gradients)
    return tuple(
        g if g is None else _NoSecondDerivative.apply(operation, g, *anchors) for g in gradients
    )


def autocast_dtype(features: torch.Tensor) -> torch.dtype | None:
    """The type in which autocast wants a matrix product of these features done, if it is on."""
    kind = features.device.type
    if features.dtype == torch.float64 or not torch.amp.is_autocast_available(kind):
        return None
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
