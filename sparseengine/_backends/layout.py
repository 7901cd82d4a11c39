"""Puts tensors into the form that compiled kernels take."""

from __future__ import annotations

from typing import overload

import torch

from . import native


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
