"""Gather-GEMM as operators. A weight is [volume, in / groups, groups, out / groups]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.dispatch import gemm_backend
from .checks import check, check_features
from .library import Gradient, differentiate, is_fake, register
from .pairs import Pairs, check_shapes, offset_map_of
from .rows import gather_sum


def _check_input(features: Tensor, pairs: Pairs) -> None:
    check_features(features, "features")
    check_shapes(pairs, features)
    if features.shape[0] != pairs.input_order.shape[0]:
        raise ValueError(
            f"got {features.shape[0]} rows of features for {pairs.input_order.shape[0]} inputs of "
            "the kernel map"
        )


def _gather_gemm(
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
) -> Tensor:
    pairs = Pairs(inputs, outputs, starts, input_order, output_order)
    _check_input(features, pairs)
    check(weight, "weight", [pairs.volume, None, None, None], features)
    _, depth, groups, width = weight.shape
    if weight.numel() == 0 or features.shape[1] != depth * groups:
        raise ValueError(
            f"a weight of shape {list(weight.shape)} does not fit {features.shape[1]} channels"
        )
    shape = output_order.shape[0], groups * width
    check(bias, "bias", shape[1:], features)
    check(residual, "residual", shape, features)
    if negative_slope is not None and not negative_slope >= 0:
        raise ValueError(f"negative_slope must be at least 0, got {negative_slope}")
    if is_fake(features):
        return features.new_empty(shape)
    return gemm_backend(features).gather_gemm(
        features, weight, offset_map_of(pairs), bias, residual, negative_slope
    )


def _weight_gradient(
    features: Tensor,
    grad: Tensor,
    groups: int,
    inputs: Tensor,
    outputs: Tensor,
    starts: Tensor,
    input_order: Tensor,
    output_order: Tensor,
) -> Tensor:
    pairs = Pairs(inputs, outputs, starts, input_order, output_order)
    _check_input(features, pairs)
    check(grad, "grad", [output_order.shape[0], None], features)
    channels = features.shape[1], grad.shape[1]
    if groups < 1 or any(count == 0 or count % groups != 0 for count in channels):
        raise ValueError(f"{groups} groups do not divide {channels[0]} and {channels[1]} channels")
    if is_fake(features):
        return features.new_empty(
            pairs.volume, channels[0] // groups, groups, channels[1] // groups
        )
    return gemm_backend(features).weight_gradient(features, grad, offset_map_of(pairs), groups)


gather_gemm = register(_gather_gemm)
weight_gradient = register(_weight_gradient)


def _input_gradient(grad: Tensor, weight: Tensor, pairs: Sequence[Tensor]) -> Tensor:
    return gather_gemm(
        grad, weight.transpose(1, 3), None, None, None, *Pairs(*pairs).reverse().tensors()
    )


def _save(
    out: Tensor, features: Tensor, weight: Tensor, _: Any, __: Any, slope: Any, *pairs: Tensor
) -> Sequence[Any]:
    return features, weight, None if slope is None else out, slope, *pairs


def _backward(
    grad: Tensor, features: Tensor, weight: Tensor, out: Any, slope: Any, *pairs: Tensor
) -> Sequence[Gradient]:
    if out is not None:
        grad = torch.where(out > 0, grad, grad * slope)
    one_row = grad.new_zeros(grad.shape[0], dtype=torch.int32)
    return (
        lambda: _input_gradient(grad, weight, pairs),
        lambda: weight_gradient(features, grad, weight.shape[2], *pairs),
        lambda: gather_sum(grad, None, None, one_row, 1, False)[0],
        lambda: grad,
    )


differentiate(gather_gemm, _save, _backward)
differentiate(
    weight_gradient,
    lambda _, features, grad, groups, *pairs: (features, grad, *pairs),
    lambda weight, features, grad, *pairs: (
        lambda: _input_gradient(grad, weight, pairs),
        lambda: gather_gemm(features, weight, None, None, None, *pairs),
    ),
)
