"""Pooling over neighbourhoods, and its transpose."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._arguments import Ints, choice
from .._coords.geometry import Geometry, geometry
from .._primitives.reduce import REDUCTIONS, reduce_rows
from .._torch.tracing import untraced_if_live
from ..kernel_shape import KernelShape, KernelSize
from ._operands import check_sparse
from ._sites import RuleOrSites, output_sites

if TYPE_CHECKING:
    from ..tensor import SparseTensor


def pool_geometry(
    ndim: int,
    kernel_size: KernelSize,
    stride: Ints | None,
    padding: Ints,
    dilation: Ints,
    sites: object,
    transposed: bool,
) -> Geometry:
    if stride is None:
        stride = 1 if isinstance(kernel_size, KernelShape) else kernel_size
    return geometry(ndim, kernel_size, stride, padding, dilation, sites, transposed)


def apply_pool(x: SparseTensor, layer: Geometry, reduce: str, sites: RuleOrSites) -> SparseTensor:
    source = x._sites
    target = output_sites(source, layer, sites)
    return x._on_sites(target, reduce_rows(x.features, source.row_map(target, layer), reduce))


@untraced_if_live
def _pool(
    x: SparseTensor,
    reduce: str,
    kernel_size: KernelSize,
    stride: Ints | None,
    padding: Ints,
    dilation: Ints,
    sites: RuleOrSites,
    transposed: bool = False,
) -> SparseTensor:
    check_sparse(x, "pooling")
    layer = pool_geometry(x.ndim, kernel_size, stride, padding, dilation, sites, transposed)
    return apply_pool(x, layer, reduce, sites)


def sum_pool(
    x: SparseTensor,
    kernel_size: KernelSize,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    *,
    sites: RuleOrSites = None,
) -> SparseTensor:
    """Sum the rows under the kernel.

    Args:
        x: A sparse tensor with float features [rows, C].
        kernel_size: One size, one per axis, or a `KernelShape`. The offsets are as in `conv`.
        stride: The factor by which the tensor's stride grows, for all axes or per axis. Defaults to
            the kernel size, or to 1 for a `KernelShape`.
        padding: As in dense pooling, for all axes or per axis. Only with sites="window".
        dilation: The spacing of the kernel's offsets, for all axes or per axis.
        sites: The output sites: a rule or actual sites, as in `conv`.

    Returns:
        A sparse tensor with features [output rows, C] in the dtype of `x`. A site with no input
        under its kernel gets 0.

    >>> x = se.SparseTensor(torch.tensor([[-3.0], [-1.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> [pool(x, 4).features.item() for pool in (sum_pool, avg_pool, max_pool)]
    [-4.0, -2.0, -1.0]
    """
    return _pool(x, "sum", kernel_size, stride, padding, dilation, sites)


def avg_pool(
    x: SparseTensor,
    kernel_size: KernelSize,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    *,
    sites: RuleOrSites = None,
) -> SparseTensor:
    """Average the rows under the kernel. Absent sites are not counted.

    Args:
        x: A sparse tensor with float features [rows, C].
        kernel_size: One size, one per axis, or a `KernelShape`. The offsets are as in `conv`.
        stride: The factor by which the tensor's stride grows, for all axes or per axis. Defaults to
            the kernel size, or to 1 for a `KernelShape`.
        padding: As in dense pooling, for all axes or per axis. Only with sites="window".
        dilation: The spacing of the kernel's offsets, for all axes or per axis.
        sites: The output sites: a rule or actual sites, as in `conv`.

    Returns:
        A sparse tensor with features [output rows, C] in the dtype of `x`. A site with no input
        under its kernel gets 0.
    """
    return _pool(x, "mean", kernel_size, stride, padding, dilation, sites)


def max_pool(
    x: SparseTensor,
    kernel_size: KernelSize,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    *,
    sites: RuleOrSites = None,
) -> SparseTensor:
    """Take each channel's maximum over the rows under the kernel. Absent sites are not counted.

    Args:
        x: A sparse tensor with float features [rows, C].
        kernel_size: One size, one per axis, or a `KernelShape`. The offsets are as in `conv`.
        stride: The factor by which the tensor's stride grows, for all axes or per axis. Defaults to
            the kernel size, or to 1 for a `KernelShape`.
        padding: As in dense pooling, for all axes or per axis. Only with sites="window".
        dilation: The spacing of the kernel's offsets, for all axes or per axis.
        sites: The output sites: a rule or actual sites, as in `conv`.

    Returns:
        A sparse tensor with features [output rows, C] in the dtype of `x`. A site with no input
        under its kernel gets 0.
    """
    return _pool(x, "max", kernel_size, stride, padding, dilation, sites)


def unpool(
    x: SparseTensor,
    kernel_size: KernelSize,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    *,
    sites: RuleOrSites = None,
    reduce: str = "sum",
) -> SparseTensor:
    """Copy each row to the finer sites under its kernel.

    Args:
        x: A sparse tensor with float features [rows, C].
        kernel_size: One size, one per axis, or a `KernelShape`. The offsets are as in
            `conv_transpose`.
        stride: The factor by which the tensor's stride shrinks, for all axes or per axis. It must
            divide `x.stride`. Defaults to the kernel size, or to 1 for a `KernelShape`.
        padding: As in `conv_transpose`, for all axes or per axis. Only with sites="window".
        dilation: The spacing of the kernel's offsets, for all axes or per axis.
        sites: The output sites: a rule or actual sites, as in `conv_transpose`.
        reduce: "sum", "mean" or "max", over the copies that reach one site.

    Returns:
        A sparse tensor with features [output rows, C] in the dtype of `x`. A site that no copy
        reaches gets 0.

    >>> x = se.SparseTensor(torch.tensor([[1.0], [3.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> unpool(avg_pool(x, 2), 2).features.tolist()
    [[2.0], [2.0]]
    """
    return _pool(
        x, choice(reduce, "reduce", REDUCTIONS), kernel_size, stride, padding, dilation, sites, True
    )
