"""Gather-GEMM on 8-bit integers, for inference.

    q      = clamp(round_half_even(features * input_factor) + zero_point, 0, 255)
    sum[o] = the exact sum over the pairs (k, i, o) of (q[i] - zero_point) @ weight[k]
    out    = float32(sum) * scale

The bias, norm, residual and activation follow as in `gemm.py`. A NaN or infinite feature makes NaN
of every output that reads it.

The weights of one output channel for input channels 2j and 2j + 1 of a group must not exceed
`MAX_PAIR` in absolute sum, because AVX2 adds their two products in 16 bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._arguments import check_like, check_tensor
from .._backends.dispatch import gemm_backend
from .._backends.layout import stacked
from .._backends.protocol import Norm
from .._coords.offset_map import AnyOffsetMap, checked
from .define import Gradients, Primitive, define
from .gemm import GatherGemm, _check_epilogue, _check_input, _given_pairs

MAX_PAIR = 128
MAX_TERMS = 100_000  # In one sum, which int32 must hold.


def largest_pairs(weight: Tensor) -> Tensor:
    """[groups, out / groups]: for each output channel, the sum that `MAX_PAIR` limits."""
    padded = F.pad(weight.abs(), (0, 0, 0, 0, 0, weight.shape[1] % 2))
    return padded.unflatten(1, (-1, 2)).sum(2).amax((0, 1))


def _check_vector(vector: Tensor, name: str, size: int, like: Tensor, dtype: torch.dtype) -> None:
    if vector.shape != (size,) or vector.dtype != dtype or vector.device != like.device:
        check_tensor(vector, name, [size], like, dtype)


class QuantizedGemm(Primitive):
    name = "quantized_gemm"

    @staticmethod
    def run(
        features: Tensor,  # [input rows, in]
        weight: Tensor,  # int8 [volume, in / groups, groups, out / groups]
        offsets: AnyOffsetMap,
        input_factor: Tensor,  # float32 [in]
        zero_point: int,
        scale: Tensor,  # float32 [out]
        bias: Tensor | None,
        norm: Norm | None,
        eps: float,
        residual: Tensor | None,
        negative_slope: float | None,
    ) -> Tensor:
        return gemm_backend(features).quantized_gemm(
            features, weight, checked(offsets), input_factor, zero_point, scale,
            bias, norm, eps, residual, negative_slope,
        )  # fmt: skip

    @staticmethod
    def check(
        features: Tensor,
        weight: Tensor,
        offsets: AnyOffsetMap,
        input_factor: Tensor,
        zero_point: int,
        scale: Tensor,
        bias: Tensor | None,
        norm: Norm | None,
        eps: float,
        residual: Tensor | None,
        negative_slope: float | None,
    ) -> None:
        channels, shape = _check_input(features, offsets), weight.shape
        if features.dtype == torch.float64:
            raise TypeError(
                "an int8 convolution takes float32, float16 or bfloat16 features, got float64; "
                "convert the model and its input with .float()"
            )
        if len(shape) != 4 or shape[0] != offsets.volume or 0 in shape:
            raise ValueError(
                f"a weight of shape {list(shape)} does not fit a kernel of {offsets.volume} offsets"
            )
        volume, depth, groups, width = shape
        out = groups * width
        if channels != depth * groups:
            raise ValueError(
                f"Conv({depth * groups} -> {out}) in int8 got features with {channels} channels"
            )
        if volume * depth > MAX_TERMS:
            raise ValueError(f"an int8 sum takes up to {MAX_TERMS} terms, got {volume} x {depth}")
        if weight.dtype != torch.int8 or weight.device != features.device:
            check_tensor(weight, "weight", shape, features, torch.int8)
        if not 0 <= zero_point <= 255:
            raise ValueError(f"zero_point must be from 0 to 255, got {zero_point}")
        _check_vector(input_factor, "input_factor", channels, features, torch.float32)
        _check_vector(scale, "scale", out, features, torch.float32)
        if bias is not None:
            check_like(bias, "bias", features)
            _check_vector(bias, "bias", out, features, features.dtype)
        _check_epilogue(features, offsets.output_rows, out, norm, residual, negative_slope)

    fake = staticmethod(GatherGemm.fake)
    flops = staticmethod(GatherGemm.flops)

    @staticmethod
    def save(*_: Any) -> Sequence[Any]:
        return ()

    @staticmethod
    def backward(_: Tensor) -> Gradients:
        raise NotImplementedError(
            "an int8 convolution has no gradient; differentiate the model that was given to "
            "quantize, or run this one under torch.no_grad()"
        )

    @staticmethod
    def to_operator(
        features: Tensor,
        weight: Tensor,
        offsets: AnyOffsetMap,
        input_factor: Tensor,
        zero_point: int,
        scale: Tensor,
        bias: Tensor | None,
        norm: Norm | None,
        eps: float,
        residual: Tensor | None,
        negative_slope: float | None,
    ) -> Sequence[Any]:
        norm = stacked(norm) if isinstance(norm, tuple) else norm
        epilogue = bias, norm, eps, residual, negative_slope
        pairs = offsets.pairs().tensors()
        return features, weight, input_factor, zero_point, scale, *epilogue, *pairs

    @staticmethod
    def from_operator(
        features: Tensor,
        weight: Tensor,
        input_factor: Tensor,
        zero_point: int,
        scale: Tensor,
        bias: Tensor | None,
        norm: Tensor | None,
        eps: float,
        residual: Tensor | None,
        negative_slope: float | None,
        inputs: Tensor,
        outputs: Tensor,
        starts: Tensor,
        input_order: Tensor,
        output_order: Tensor,
    ) -> Sequence[Any]:
        pairs = _given_pairs(features, inputs, outputs, starts, input_order, output_order)
        epilogue = bias, norm, eps, residual, negative_slope
        return features, weight, pairs, input_factor, zero_point, scale, *epilogue


quantized_gemm = define(QuantizedGemm)
