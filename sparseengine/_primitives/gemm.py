"""Gather-GEMM, the primitive behind every convolution.

    out[o] = bias + the sum over the pairs (k, i, o) of features[i] @ weight[k]

A weight is [volume, in / groups, groups, out / groups]. The two primitives here are each other's
derivatives, so gradients of any order exist.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import check_features, check_like, check_tensor
from .._backends.dispatch import gemm_backend
from .._backends.layout import stacked
from .._backends.protocol import Norm
from .._coords.offset_map import AnyOffsetMap, checked
from .._coords.pairs import Pairs
from .._torch.tracing import is_traced
from .define import Gradients, Primitive, define
from .reduce import column_sums


def _check_input(features: Tensor, offsets: AnyOffsetMap) -> int:
    """Returns the number of channels."""
    rows, channels = check_features(features, "convolution")
    if rows != offsets.input_rows:
        raise ValueError(
            f"got {rows} rows of features for {offsets.input_rows} inputs of the kernel map"
        )
    return channels


def _check_epilogue(
    features: Tensor,
    rows: int,
    channels: int,
    norm: Norm | None,
    residual: Tensor | None,
    negative_slope: float | None,
) -> None:
    if isinstance(norm, tuple):
        wanted, device = (channels,), features.device
        for part in norm:
            if part.shape != wanted or part.device != device:
                check_tensor(part, "norm", wanted, features, part.dtype)
    elif norm is not None:
        check_features(norm, "a norm")
        check_tensor(norm, "norm", [4, channels], features, norm.dtype)
    if residual is not None:
        check_tensor(residual, "residual", [rows, channels], features)
    if negative_slope is not None and not negative_slope >= 0:
        raise ValueError(f"negative_slope must be at least 0, got {negative_slope}")


def _given_pairs(like: Tensor, *tensors: Tensor) -> Pairs:
    pairs = Pairs(*tensors)
    pairs.check_shapes(like)
    return pairs


def _pair_count(pairs: Pairs) -> int:
    """Without the unused entries, if the values can be read."""
    return pairs.count if is_traced(pairs.starts) else int(pairs.starts[-1])


class GatherGemm(Primitive):
    name = "gather_gemm"

    @staticmethod
    def run(
        features: Tensor,  # [input rows, in]
        weight: Tensor,
        offsets: AnyOffsetMap,
        bias: Tensor | None,  # [out]
        norm: Norm | None,  # A tuple only if no gradient is wanted.
        eps: float,  # Of that norm, which follows the bias.
        residual: Tensor | None,  # [output rows, out], added after the norm.
        negative_slope: float | None,  # Of a final leaky ReLU.
    ) -> Tensor:
        return gemm_backend(features).gather_gemm(
            features, weight, checked(offsets), bias, norm, eps, residual, negative_slope
        )

    @staticmethod
    def check(
        features: Tensor,
        weight: Tensor,
        offsets: AnyOffsetMap,
        bias: Tensor | None,
        norm: Norm | None,
        eps: float,
        residual: Tensor | None,
        negative_slope: float | None,
    ) -> None:
        channels, shape = _check_input(features, offsets), weight.shape
        if len(shape) != 4 or shape[0] != offsets.volume or 0 in shape:
            raise ValueError(
                f"a weight of shape {list(shape)} does not fit a kernel of {offsets.volume} offsets"
            )
        _, depth, groups, width = shape
        if channels != depth * groups:
            raise ValueError(
                f"Conv({depth * groups} -> {groups * width}) got features with {channels} "
                f"channels; pass in_channels={channels} or fix the layer before it"
            )
        check_like(weight, "weight", features)
        if bias is not None:
            if bias.shape != (groups * width,):
                raise ValueError(f"the bias must be [{groups * width}], got {list(bias.shape)}")
            check_like(bias, "bias", features)
        _check_epilogue(
            features, offsets.output_rows, groups * width, norm, residual, negative_slope
        )

    @staticmethod
    def fake(features: Tensor, weight: Tensor, offsets: AnyOffsetMap, *_: Any) -> Tensor:
        return features.new_empty(offsets.output_rows, weight.shape[2] * weight.shape[3])

    @staticmethod
    def flops(_: Tensor, weight: Tensor, pairs: Pairs, *__: Any) -> int:
        return 2 * _pair_count(pairs) * weight.shape[1] * weight.shape[2] * weight.shape[3]

    @staticmethod
    def save(
        out: Tensor,
        features: Tensor,
        weight: Tensor,
        offsets: AnyOffsetMap,
        bias: Tensor | None,
        norm: Tensor | None,
        eps: float,
        _: Tensor | None,
        negative_slope: float | None,
    ) -> Sequence[Any]:
        again = norm is not None and norm.requires_grad  # Its gradient repeats the convolution.
        return (
            features if weight.requires_grad or again else None,
            weight if features.requires_grad or again else None,
            offsets,
            weight.shape[2],
            bias if again else None,
            norm,
            eps,
            None if negative_slope is None else out,
            negative_slope,
        )

    @staticmethod
    def backward(
        grad: Tensor,
        features: Tensor,
        weight: Tensor,
        offsets: AnyOffsetMap,
        groups: int,
        bias: Tensor | None,
        norm: Any,
        eps: float,
        out: Tensor | None,
        negative_slope: float,
    ) -> Gradients:
        outer = grad if out is None else torch.where(out > 0, grad, grad * negative_slope)
        inner = outer.contiguous()
        if norm is not None:
            mean, variance, factor, _ = norm
            inverse = (variance + eps).rsqrt()
            inner = (inner * (factor * inverse)).to(grad.dtype)

        def of_norm() -> Tensor:
            centred = _product(features, weight, offsets, bias) - mean
            total, product = column_sums(outer), column_sums(outer * centred)
            by_variance = product * factor * inverse**3 / -2
            return torch.stack([-total * factor * inverse, by_variance, product * inverse, total])

        return {
            "features": lambda: _input_gradient(inner, weight, offsets),
            "weight": lambda: weight_gradient(features, inner, offsets, groups),
            "bias": lambda: column_sums(inner),
            "norm": of_norm,
            "residual": lambda: outer,
        }

    @staticmethod
    def to_operator(
        features: Tensor,
        weight: Tensor,
        offsets: AnyOffsetMap,
        bias: Tensor | None,
        norm: Norm | None,
        eps: float,
        residual: Tensor | None,
        negative_slope: float | None,
    ) -> Sequence[Any]:
        pairs = offsets.pairs().tensors()
        norm = stacked(norm) if isinstance(norm, tuple) else norm
        return features, weight, bias, residual, negative_slope, *pairs, norm, eps

    @staticmethod
    def from_operator(
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        negative_slope: float | None,
        inputs: Tensor,
        outputs: Tensor,
        starts: Tensor,
        input_order: Tensor,
        output_order: Tensor,
        norm: Tensor | None = None,
        eps: float = 0.0,
    ) -> Sequence[Any]:
        pairs = _given_pairs(features, inputs, outputs, starts, input_order, output_order)
        return features, weight, pairs, bias, norm, eps, residual, negative_slope


class WeightGradient(Primitive):
    """out[k] = the sum over the pairs (k, i, o) of the outer product of features[i] and grad[o]."""

    name = "weight_gradient"

    @staticmethod
    def run(features: Tensor, grad: Tensor, offsets: AnyOffsetMap, groups: int) -> Tensor:
        return gemm_backend(features).weight_gradient(features, grad, checked(offsets), groups)

    @staticmethod
    def check(features: Tensor, grad: Tensor, offsets: AnyOffsetMap, groups: int) -> None:
        depth = _check_input(features, offsets)
        check_tensor(grad, "grad", [offsets.output_rows, None], features)
        width = grad.shape[1]
        if groups < 1 or 0 in (depth, width) or depth % groups != 0 or width % groups != 0:
            raise ValueError(f"{groups} groups do not divide {depth} and {width} channels")

    @staticmethod
    def fake(features: Tensor, grad: Tensor, offsets: AnyOffsetMap, groups: int) -> Tensor:
        depth, width = features.shape[1] // groups, grad.shape[1] // groups
        return features.new_empty(offsets.volume, depth, groups, width)

    @staticmethod
    def flops(features: Tensor, grad: Tensor, pairs: Pairs, groups: int) -> int:
        return 2 * _pair_count(pairs) * features.shape[1] * grad.shape[1] // groups

    @staticmethod
    def save(_: Tensor, *arguments: Any) -> Sequence[Any]:
        return arguments[:3]

    @staticmethod
    def backward(
        weight: Tensor, features: Tensor, grad: Tensor, offsets: AnyOffsetMap
    ) -> Gradients:
        return {
            "features": lambda: _input_gradient(grad, weight, offsets),
            "grad": lambda: _product(features, weight, offsets),
        }

    @staticmethod
    def to_operator(
        features: Tensor, grad: Tensor, offsets: AnyOffsetMap, groups: int
    ) -> Sequence[Any]:
        return features, grad, groups, *offsets.pairs().tensors()

    @staticmethod
    def from_operator(
        features: Tensor,
        grad: Tensor,
        groups: int,
        inputs: Tensor,
        outputs: Tensor,
        starts: Tensor,
        input_order: Tensor,
        output_order: Tensor,
    ) -> Sequence[Any]:
        pairs = _given_pairs(features, inputs, outputs, starts, input_order, output_order)
        return features, grad, pairs, groups


gather_gemm = define(GatherGemm)
weight_gradient = define(WeightGradient)


def _product(
    features: Tensor, weight: Tensor, offsets: AnyOffsetMap, bias: Tensor | None = None
) -> Tensor:
    return gather_gemm(features, weight, offsets, bias, None, 0.0, None, None)


def _input_gradient(grad: Tensor, weight: Tensor, offsets: AnyOffsetMap) -> Tensor:
    return _product(grad, weight.transpose(1, 3), offsets.reverse())
