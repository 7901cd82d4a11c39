"""Gather-GEMM on 8-bit integers, with exact sums.

Few devices have an integer `mm`, so the products are formed in float32, a slice of the channels at
a time, and added up as int32. The operands are exact in TF32 and bfloat16 too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .gemm import finish, is_identity, pairs_by_offset, product

if TYPE_CHECKING:
    from ..._coords.offset_map import OffsetMap
    from ..protocol import Norm

_EXACT_DEPTH = 512  # 512 * 255 * 128 < 2^24, up to which float32 holds every integer.


def _sums(levels: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """int32 [rows, out], from whole numbers [rows, groups, in / groups] and one offset's weight."""
    slices = zip(levels.split(_EXACT_DEPTH, 2), weight.split(_EXACT_DEPTH), strict=True)
    first, *others = (product(rows.flatten(1), part).int() for rows, part in slices)
    return sum(others, first)


def quantized_gemm(
    features: torch.Tensor,
    weight: torch.Tensor,
    offsets: OffsetMap,
    input_factor: torch.Tensor,
    zero_point: int,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    norm: Norm | None,
    eps: float,
    residual: torch.Tensor | None,
    negative_slope: float | None,
) -> torch.Tensor:
    _, depth, groups, width = weight.shape
    levels = (features.float() * input_factor).round_().clamp_(-zero_point, 255 - zero_point)
    levels = levels.nan_to_num_().unflatten(1, (groups, depth))
    non_finite = (~features.isfinite()).unflatten(1, (groups, depth)).any(2).int()
    if is_identity(offsets):
        sums, spoiled = _sums(levels, weight[0]), non_finite
    else:
        sums = non_finite.new_zeros(offsets.output_rows, groups * width)
        spoiled = non_finite.new_zeros(offsets.output_rows, groups)
        for offset, inputs, outputs in pairs_by_offset(offsets):
            sums.index_add_(0, outputs, _sums(levels.index_select(0, inputs), weight[offset]))
            spoiled.index_add_(0, outputs, non_finite.index_select(0, inputs))
    out = sums.float().contiguous().mul_(scale)
    out.unflatten(1, (groups, width)).masked_fill_(spoiled[:, :, None] > 0, torch.nan)
    return finish(out, bias, norm, eps, residual, negative_slope).to(features.dtype)
