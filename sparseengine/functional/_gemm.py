"""Gather-GEMM, the primitive behind every convolution.

The two Functions are each other's derivatives, so gradients of any order exist. Inside them a
weight is [volume, in / groups, groups, out / groups].
"""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_compiling

from .._arguments import as_tensor, check_device, check_floating, integer
from .._backends.dispatch import gemm_backend
from .._backends.maps import OffsetMap
from .._traced import gemm as traced
from .._traced.breaks import untraced
from .._traced.pairs import Pairs
from ..kernel_map import KernelMap
from ._autograd import autocast_dtype
from ._operands import map_input
from ._reduce import column_sums


class _GatherGemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        offsets: OffsetMap,
    ) -> torch.Tensor:
        wants_features, wants_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(
            features if wants_weight else None, weight if wants_features else None
        )
        ctx.offsets, ctx.groups = offsets, weight.shape[2]
        return gemm_backend(features).gather_gemm(features, weight, offsets, bias)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        wants_features, wants_weight, wants_bias, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            _input_gradient(grad, weight, ctx.offsets) if wants_features else None,
            _WeightGradient.apply(features, grad, ctx.offsets, ctx.groups)
            if wants_weight
            else None,
            column_sums(grad) if wants_bias else None,
            None,
        )


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: torch.Tensor, grad: torch.Tensor, offsets: OffsetMap, groups: int
    ) -> torch.Tensor:
        ctx.save_for_backward(features, grad)
        ctx.offsets = offsets
        return gemm_backend(features).weight_gradient(features, grad, offsets, groups)

    @staticmethod
    @untraced
    def backward(ctx: Any, weight: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        features, grad = ctx.saved_tensors
        wants_features, wants_grad = ctx.needs_input_grad[:2]
        return (
            _input_gradient(grad, weight, ctx.offsets) if wants_features else None,
            _GatherGemm.apply(features, weight, None, ctx.offsets) if wants_grad else None,
            None,
            None,
        )


def _input_gradient(grad: torch.Tensor, weight: torch.Tensor, offsets: OffsetMap) -> torch.Tensor:
    return _GatherGemm.apply(grad, weight.transpose(1, 3), None, offsets.reverse())


def checked_operands(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    volume: int,
    groups: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The operands in one dtype, with the weight's groups on an axis of their own."""
    weight, groups = as_tensor(weight, "weight"), integer(groups, "groups")
    check_floating(features, "convolution")
    if weight.ndim != 3 or weight.shape[0] != volume or weight.numel() == 0:
        raise ValueError(
            f"the weight must be [{volume}, in / groups, out] for a kernel of {volume} offsets, "
            f"got {list(weight.shape)}"
        )
    _, depth, channels = weight.shape
    if channels % groups:
        raise ValueError(f"{groups} groups do not divide {channels} output channels")
    if features.shape[1] != depth * groups:
        raise ValueError(
            f"Conv({depth * groups} -> {channels}) got features with {features.shape[1]} channels; "
            f"pass in_channels={features.shape[1]} or fix the layer before it"
        )
    if bias is not None and (bias := as_tensor(bias, "bias")).shape != (channels,):
        raise ValueError(f"the bias must be [{channels}], got {list(bias.shape)}")
    if dtype := autocast_dtype(features):
        features, weight = features.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        check_device(tensor, name, features.device, "the features are")
        if tensor.dtype != features.dtype:
            raise TypeError(
                f"the features are {features.dtype} but the {name} is {tensor.dtype}; convert one, "
                "or use torch.autocast"
            )
    return features, weight.view(volume, depth, groups, channels // groups), bias


def convolve(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    offsets: OffsetMap | Pairs,
    groups: int,
) -> torch.Tensor:
    operands = checked_operands(features, weight, bias, offsets.volume, groups)
    if isinstance(offsets, Pairs):
        return traced.gather_gemm(*operands, None, None, *offsets.tensors())
    return _GatherGemm.apply(*operands, offsets)


def convolve_and_activate(
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    offsets: OffsetMap | Pairs,
    groups: int,
    residual: torch.Tensor | None,
    negative_slope: float | None,
) -> torch.Tensor:
    """leaky_relu(convolve(...) + residual), in one pass when no gradient is wanted."""
    if residual is not None and residual.shape[1] != weight.shape[-1]:
        raise ValueError(
            f"cannot add a residual of {residual.shape[1]} channels to {weight.shape[-1]} channels"
        )
    operands = features, weight, bias, residual
    tracked = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)
    if tracked:
        out = convolve(features, weight, bias, offsets, groups)
        out = out if residual is None else out + residual.to(out.dtype)
        if negative_slope is None:
            return out
        return torch.nn.functional.leaky_relu(out, negative_slope) if negative_slope else out.relu()
    features, weight, bias = checked_operands(features, weight, bias, offsets.volume, groups)
    residual = None if residual is None else residual.to(features.dtype)
    if isinstance(offsets, Pairs):
        return traced.gather_gemm(
            features, weight, bias, residual, negative_slope, *offsets.tensors()
        )
    return gemm_backend(features).gather_gemm(
        features, weight, offsets, bias, residual, negative_slope
    )


def gather_gemm(
    features: torch.Tensor,
    weight: torch.Tensor,
    kernel_map: KernelMap,
    bias: torch.Tensor | None = None,
    groups: int = 1,
) -> torch.Tensor:
    """out[o] = bias + the sum over the pairs (k, i, o) of features[i] @ weight[k].

    features [input_rows, in], weight [volume, in / groups, out] and bias [out] give
    [output_rows, out].

    >>> x = se.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0], [0, 1]]))
    >>> gather_gemm(x.features, torch.ones(3, 1, 1), x.manager.kernel_map(x.key, x.key, 3)).tolist()
    [[2.0], [2.0]]
    """
    features = map_input(features, kernel_map)
    offsets = kernel_map._pairs if is_compiling() else kernel_map._offsets
    return convolve(features, weight, bias, offsets, groups)
