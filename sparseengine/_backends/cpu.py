"""Gather-GEMM on the host. Weights are [volume, in / groups, groups, out / groups]."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from . import native
from .layout import prepared

if TYPE_CHECKING:
    from .._coords.offset_map import OffsetMap


def gather_gemm(
    features: torch.Tensor,
    weight: torch.Tensor,
    offsets: OffsetMap,
    bias: torch.Tensor | None,
    norm: torch.Tensor | None,
    eps: float,
    residual: torch.Tensor | None,
    negative_slope: float | None,
) -> torch.Tensor:
    channels = weight.shape[2] * weight.shape[3]
    axes = [0, 1, 2, 3]
    if not weight.is_contiguous():
        # A permuted view, as the input gradient passes, is read in place while it is packed.
        axes.sort(key=weight.stride, reverse=True)
        weight = weight.permute(axes)
    values = prepared(features)
    out = native.empty((offsets.output_rows, channels), values.dtype, values.device)
    native.host.gather_gemm(
        values,
        prepared(weight),
        axes,
        *offsets.lists(),
        prepared(bias),
        None if norm is None else prepared(norm.double()),
        eps,
        prepared(residual),
        negative_slope,
        out,
    )
    return out.to(features.dtype)


def weight_gradient(
    features: torch.Tensor, grad: torch.Tensor, offsets: OffsetMap, groups: int
) -> torch.Tensor:
    values = prepared(features)
    shape = offsets.volume, features.shape[1] // groups, groups, grad.shape[1] // groups
    out = native.empty(shape, values.dtype, values.device)
    native.host.weight_gradient(values, prepared(grad), *offsets.lists(), out)
    return out.to(features.dtype)
