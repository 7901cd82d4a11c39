"""Gather-GEMM on the host. Weights are [volume, in / groups, groups, out / groups]."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from . import native
from .layout import accumulator
from .layout import prepared as contiguous

if TYPE_CHECKING:
    from .._coords.offset_map import OffsetMap
    from .protocol import Norm

_FEW_ELEMENTS = 1 << 16  # Too few for the output cache, so the quickest allocation will do.


def prepared(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, and widened, since these kernels have no half types."""
    return contiguous(tensor.to(accumulator(tensor.dtype)))


def gather_gemm(
    features: torch.Tensor,
    weight: torch.Tensor,
    offsets: OffsetMap,
    bias: torch.Tensor | None,
    norm: Norm | None,
    eps: float,
    residual: torch.Tensor | None,
    negative_slope: float | None,
) -> torch.Tensor:
    values, (_, _, groups, width) = prepared(features), weight.shape
    dtype = values.dtype
    rows, channels = offsets.output_rows, groups * width
    if rows * channels < _FEW_ELEMENTS:
        out = values.new_empty(rows, channels)
    else:
        out = native.empty((rows, channels), dtype, values.device)
    if isinstance(norm, tuple):
        norm = torch.stack(norm)
    native.host.gather_gemm(
        values,
        # Any strides will do, since the weights are packed anyway.
        weight if weight.dtype is dtype and not weight.is_neg() else prepared(weight),
        *offsets.lists(),
        None if bias is None else prepared(bias),
        None if norm is None else prepared(norm.double()),
        eps,
        None if residual is None else prepared(residual),
        negative_slope,
        out,
    )
    return out if values is features else out.to(features.dtype)


def weight_gradient(
    features: torch.Tensor, grad: torch.Tensor, offsets: OffsetMap, groups: int
) -> torch.Tensor:
    values = prepared(features)
    shape = offsets.volume, features.shape[1] // groups, groups, grad.shape[1] // groups
    out = native.empty(shape, values.dtype, values.device)
    native.host.weight_gradient(values, prepared(grad), *offsets.lists(), out)
    return out.to(features.dtype)
