"""Gather-GEMM on the host. Weights are [volume, in / groups, groups, out / groups]."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._torch.private import write_count
from . import native, portable
from .layout import accumulator, prepared, stacked

if TYPE_CHECKING:
    from .._C import KeptWeights
    from .._coords.offset_map import OffsetMap
    from .protocol import Norm

_FEW_ELEMENTS = 1 << 16  # Too few for the output cache, so the quickest allocation will do.
_PACKED = WeakIdKeyDictionary()


def _output(features: torch.Tensor, weight: torch.Tensor, offsets: OffsetMap) -> torch.Tensor:
    _, _, groups, width = weight.shape
    rows, channels = offsets.output_rows, groups * width
    if rows * channels < _FEW_ELEMENTS:
        return features.new_empty(rows, channels)
    return native.empty((rows, channels), features.dtype, features.device)


def _bias(bias: torch.Tensor | None) -> torch.Tensor | None:
    return None if bias is None else prepared(bias.to(accumulator(bias.dtype)))


def _norm(norm: Norm | None) -> torch.Tensor | None:
    if norm is None:
        return None
    return prepared((stacked(norm) if isinstance(norm, tuple) else norm).double())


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
    out = _output(features, weight, offsets)
    native.host.gather_gemm(
        prepared(features),
        prepared(weight) if weight.is_neg() else weight,  # Packing takes any strides.
        *offsets.lists(),
        _bias(bias),
        _norm(norm),
        eps,
        prepared(residual),
        negative_slope,
        out,
    )
    return out


def _kept(weight: torch.Tensor) -> KeptWeights | None:
    """Where an int8 weight stays packed for as long as it is unchanged."""
    if weight.is_inference():  # Torch does not count its changes.
        return None
    state = weight.data_ptr(), write_count(weight), weight.shape, weight.stride()
    known = _PACKED.get(weight)
    if known is None or known[0] != state:
        known = _PACKED[weight] = state, native.host.KeptWeights()
    kept: KeptWeights = known[1]
    return kept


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
    _, depth, groups, _ = weight.shape
    out = _output(features, weight, offsets)
    levels = native.empty((len(features), groups, depth + -depth % 4), torch.uint8, out.device)
    is_finite = native.host.quantized_gemm(
        prepared(features),
        prepared(weight) if weight.is_neg() else weight,
        *offsets.lists(),
        prepared(input_factor),
        zero_point,
        prepared(scale),
        _bias(bias),
        _norm(norm),
        eps,
        prepared(residual),
        negative_slope,
        _kept(weight),
        levels,
        out,
    )
    if is_finite:
        return out
    # Integers cannot carry a NaN. That is rare enough for the slow way of finding where it goes.
    rest = input_factor, zero_point, scale, bias, norm, eps, residual, negative_slope
    return portable.quantized_gemm(features, weight, offsets, *rest)


def weight_gradient(
    features: torch.Tensor, grad: torch.Tensor, offsets: OffsetMap, groups: int
) -> torch.Tensor:
    shape = offsets.volume, features.shape[1] // groups, groups, grad.shape[1] // groups
    out = native.empty(shape, accumulator(features.dtype), features.device)
    native.host.weight_gradient(prepared(features), prepared(grad), *offsets.lists(), out)
    return out.to(features.dtype)
