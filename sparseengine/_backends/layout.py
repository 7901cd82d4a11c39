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
    """Contiguous; on the host, whose kernels have no half types, also widened to float32."""
    if tensor is None:
        return None
    widen = tensor.itemsize == 2 and tensor.is_cpu
    if tensor.is_contiguous() and not widen and not tensor.is_neg():
        return tensor
    dtype = torch.float32 if widen else tensor.dtype
    return native.empty(tensor.shape, dtype, tensor.device).copy_(tensor.detach())
