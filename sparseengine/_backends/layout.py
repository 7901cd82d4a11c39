"""Puts tensors into the form that compiled kernels take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

import torch

from . import native

_HALVES = torch.float16, torch.bfloat16


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are formed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


@overload
def prepared(tensor: torch.Tensor) -> torch.Tensor: ...
@overload
def prepared(tensor: None) -> None: ...
def prepared(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Contiguous, and holding its values as they read."""
    if tensor is None or (tensor.is_contiguous() and not tensor.is_neg()):
        return tensor
    return native.empty(tensor.shape, tensor.dtype, tensor.device).copy_(tensor.detach())


def stacked(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """`torch.stack`, which under autocast would refuse the other half type."""
    return torch.stack([part.float() if part.dtype in _HALVES else part for part in parts])
