"""Convolution on bare features: the way from a layer's parameters to the gather-GEMM primitive."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._arguments import as_tensor, integer
from .._backends.protocol import Norm
from .._coords.offset_map import AnyOffsetMap
from .._primitives import gemm
from ..kernel_map import KernelMap
from ._operands import map_input

_T = TypeVar("_T")


class Epilogue(NamedTuple):
    """What a convolution does to each row as it writes it, in this order."""

    norm: Norm | None
    eps: float
    residual: Tensor | None  # [output rows, out]
    negative_slope: float | None  # Of a leaky ReLU.


class WeightStandIn:
    """Takes the place of a layer's weight, and knows its own layout. See `nn/_int8.py`."""

    def convolve(self, features: Tensor, offsets: AnyOffsetMap, *rest: Any) -> Tensor:
        """The convolution, after autocast. `rest` is the bias and the fields of an `Epilogue`."""
        raise NotImplementedError

    def centre(self) -> Tensor:
        """Float [in, out]: the middle offset of a layer with one group."""
        raise NotImplementedError

    def as_float(self) -> Tensor:
        """The weight in its layer's own layout, or an error."""
        raise NotImplementedError


def float_weight(weight: _T) -> _T | Tensor:
    """For code that needs the values of a layer's weight."""
    return weight.as_float() if isinstance(weight, WeightStandIn) else weight


def _autocast_dtype(features: Tensor) -> torch.dtype | None:
    """The type in which autocast wants a matrix product of these features done, if it is on."""
    kind = "cpu" if features.is_cpu else features.device.type
    if kind not in ("cpu", "cuda") and not torch.amp.is_autocast_available(kind):
        return None
    if not torch.is_autocast_enabled(kind) or not features.is_floating_point():
        return None
    return None if features.dtype == torch.float64 else torch.get_autocast_dtype(kind)


def checked_parameters(
    weight: object, bias: object, groups: object
) -> tuple[Tensor, Tensor | None, int]:
    """For a function's arguments. A layer has checked its own when it was made."""
    bias = None if bias is None else as_tensor(bias, "bias")
    return as_tensor(float_weight(weight), "weight"), bias, integer(groups, "groups")


def _grouped(weight: Tensor, volume: int, groups: int) -> Tensor:
    """A layer's [volume, in / groups, out] as [volume, in / groups, groups, out / groups]."""
    shape = weight.shape
    if len(shape) != 3 or shape[0] != volume or 0 in shape:
        raise ValueError(
            f"the weight must be [{volume}, in / groups, out] for a kernel of {volume} offsets, "
            f"got {list(shape)}"
        )
    if groups == 1:
        return weight.unsqueeze(2)  # The cheapest view.
    if shape[2] % groups:
        raise ValueError(f"{groups} groups do not divide {shape[2]} output channels")
    return weight.view(volume, shape[1], groups, shape[2] // groups)


def convolve(
    features: Tensor,
    weight: Tensor | WeightStandIn,
    bias: Tensor | None,
    offsets: AnyOffsetMap,
    groups: int | None,
    epilogue: Epilogue | None = None,
) -> Tensor:
    """`weight` is [volume, in / groups, out], or has its groups apart if `groups` is None."""
    if dtype := _autocast_dtype(features):
        features, bias = features.to(dtype), None if bias is None else bias.to(dtype)
    norm, eps, residual, slope = (None, 0.0, None, None) if epilogue is None else epilogue
    if residual is not None:
        residual = residual.to(features.dtype)
    if isinstance(weight, WeightStandIn):
        return weight.convolve(features, offsets, bias, norm, eps, residual, slope)
    if groups is not None:
        weight = _grouped(weight, offsets.volume, groups)
    if dtype:
        weight = weight.to(dtype)
    return gemm.gather_gemm(features, weight, offsets, bias, norm, eps, residual, slope)


def gather_gemm(
    features: torch.Tensor,
    weight: torch.Tensor,
    kernel_map: KernelMap,
    bias: torch.Tensor | None = None,
    groups: int = 1,
) -> torch.Tensor:
    """Convolve plain features along a kernel map.

    out[o] = bias + the sum over the pairs (k, i, o) of features[i] @ weight[k].

    Args:
        features: Float [input_rows, in].
        weight: [volume, in / groups, out]. In the dtype of `features`, unless autocast is on.
        kernel_map: The pairs of input and output rows, from `CoordinateManager.kernel_map`. A map
            of edges or neighbours has no offsets, and is refused.
        bias: [out] in the dtype of `weight`, or None.
        groups: The number of channel groups. It must divide both channel counts.

    Returns:
        [output_rows, out] in the dtype of `features`, or in that of autocast.

    >>> x = se.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0], [0, 1]]))
    >>> gather_gemm(x.features, torch.ones(3, 1, 1), x.manager.kernel_map(x.key, x.key, 3)).tolist()
    [[2.0], [2.0]]
    """
    features = map_input(features, kernel_map)
    weight, bias, groups = checked_parameters(weight, bias, groups)
    return convolve(features, weight, bias, kernel_map._offsets, groups)
