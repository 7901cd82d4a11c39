"""Convolution and transposed convolution."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .._arguments import Ints
from .._coords.geometry import Geometry, geometry
from .._torch.tracing import untraced_if_live
from ..kernel_shape import KernelSize
from ._gemm import checked_parameters, convolve
from ._operands import check_sparse
from ._sites import RuleOrSites, output_sites

if TYPE_CHECKING:
    from ..tensor import SparseTensor


def apply_conv(
    x: SparseTensor,
    layer: Geometry,
    given: RuleOrSites,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    groups: int,
) -> SparseTensor:
    source = x._key._sites
    target = output_sites(source, layer, given)
    offsets = source.offset_map(target, layer)
    return x._on_sites(target, convolve(x._features, weight, bias, offsets, groups))


@untraced_if_live
def conv(
    x: SparseTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    kernel_size: KernelSize,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    sites: RuleOrSites = None,
) -> SparseTensor:
    """y[p] = bias + the sum over k of x[p + offset[k] * dilation * x.stride] @ weight[k].

    `weight` is [volume, in / groups, out], last axis of the kernel fastest. An odd size is centred;
    an even size, or one equal to the stride, covers 0..size-1. `sites` chooses the outputs:

    - "strided" (the default): the input sites floored to the new stride. At stride 1 these are
      the input sites themselves, which "same" insists on.
    - "window": as a dense convolution with `padding`, wherever its window touches an input.
      Offsets start at -padding, and `bounds` shrink as the dense shape does.
    - "generative": every site whose kernel touches an input, inside `bounds` if there are any.
    - a SparseTensor, a key or integer coordinates: exactly those sites.

    >>> x = se.SparseTensor(torch.ones(3, 1), torch.tensor([[0, 0], [0, 1], [0, 2]]))
    >>> conv(x, torch.ones(3, 1, 1), kernel_size=3, dilation=2).features.tolist()
    [[2.0], [1.0], [2.0]]
    """
    check_sparse(x, "conv")
    layer = geometry(x.ndim, kernel_size, stride, padding, dilation, sites)
    return apply_conv(x, layer, sites, *checked_parameters(weight, bias, groups))


@untraced_if_live
def conv_transpose(
    x: SparseTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    kernel_size: KernelSize,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    sites: RuleOrSites = None,
) -> SparseTensor:
    """Each x[p] @ weight[k] is added to y[p + offset[k] * dilation * y.stride].

    `weight` is [volume, in / groups, out], and y.stride = x.stride / stride. `sites` is as in
    `conv`, except that the default is "parent": the finer sites that `x` came from.

    >>> x = se.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 4]]), stride=2)
    >>> y = conv_transpose(x, torch.ones(2, 1, 1), kernel_size=2, stride=2, sites="generative")
    >>> y.coordinates.tolist()
    [[0, 4], [0, 5]]
    """
    check_sparse(x, "conv_transpose")
    layer = geometry(x.ndim, kernel_size, stride, padding, dilation, sites, True, output_padding)
    return apply_conv(x, layer, sites, *checked_parameters(weight, bias, groups))
