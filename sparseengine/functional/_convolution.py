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
    """Sparse convolution.

    y[p] = bias + the sum over k of x[p + offset[k] * dilation * x.stride] @ weight[k]. `sites`
    chooses the output sites p:

    - "strided" (the default): the input sites floored to the new stride. At stride 1 these are the
      input sites themselves.
    - "same": the input sites. The stride must be 1.
    - "window": as a dense convolution with `padding`, wherever its window touches an input. Offsets
      start at -padding, and `bounds` shrink as the dense shape does.
    - "generative": every site whose kernel touches an input, inside `bounds` if there are any.

    Args:
        x: A sparse tensor with float features [rows, in].
        weight: [volume, in / groups, out], with the last axis of the kernel fastest. In the dtype
            of the features, unless autocast is on.
        bias: [out] in the dtype of `weight`, or None.
        kernel_size: One size, one per axis, or a `KernelShape`. An odd size is centred; an even
            size, or one equal to the stride, covers 0..size-1.
        stride: The factor by which the tensor's stride grows, for all axes or per axis.
        padding: As in a dense convolution, for all axes or per axis. Only with sites="window".
        dilation: The spacing of the kernel's offsets, for all axes or per axis.
        groups: The number of channel groups. It must divide both channel counts.
        sites: One of the rules above, or the exact output sites: a sparse tensor, a key or distinct
            integer coordinates [output rows, 1 + D], at the output's stride.

    Returns:
        A sparse tensor of stride `x.stride * stride`, with features [output rows, out] in the dtype
        of `x`, or in that of autocast.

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
    """Sparse transposed convolution.

    Each x[p] @ weight[k] is added to y[p + offset[k] * dilation * y.stride].

    Args:
        x: A sparse tensor with float features [rows, in].
        weight: [volume, in / groups, out], with the last axis of the kernel fastest. In the dtype
            of the features, unless autocast is on.
        bias: [out] in the dtype of `weight`, or None.
        kernel_size: One size, one per axis, or a `KernelShape`. The offsets are as in `conv`.
        stride: The factor by which the tensor's stride shrinks, for all axes or per axis. It must
            divide `x.stride`.
        padding: As in a dense transposed convolution, for all axes or per axis. Only with
            sites="window".
        output_padding: Cells added at the upper end of the output's bounds. Only with
            sites="window".
        dilation: The spacing of the kernel's offsets, for all axes or per axis.
        groups: The number of channel groups. It must divide both channel counts.
        sites: As in `conv`, except that "parent" replaces "strided" and is the default: the finer
            sites that `x` came from.

    Returns:
        A sparse tensor of stride `x.stride / stride`, with features [output rows, out] in the dtype
        of `x`, or in that of autocast.

    >>> x = se.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 4]]), stride=2)
    >>> y = conv_transpose(x, torch.ones(2, 1, 1), kernel_size=2, stride=2, sites="generative")
    >>> y.coordinates.tolist()
    [[0, 4], [0, 5]]
    """
    check_sparse(x, "conv_transpose")
    layer = geometry(x.ndim, kernel_size, stride, padding, dilation, sites, True, output_padding)
    return apply_conv(x, layer, sites, *checked_parameters(weight, bias, groups))
