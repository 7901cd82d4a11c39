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
    """The sum of the rows under the kernel. Offsets and `sites` are as in `conv`.

    The stride defaults to the kernel size, or to 1 for a `KernelShape`.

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
    """As `sum_pool`, divided by the number of rows that are present."""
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
    """As `sum_pool`, with the largest of the rows that are present; 0 where there is none."""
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
    """Copies each row to the finer sites under its kernel; `reduce` combines overlapping copies.

    Offsets and `sites` are as in `conv_transpose`.

    >>> x = se.SparseTensor(torch.tensor([[1.0], [3.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> unpool(avg_pool(x, 2), 2).features.tolist()
    [[2.0], [2.0]]
    """
    return _pool(
        x, choice(reduce, "reduce", REDUCTIONS), kernel_size, stride, padding, dilation, sites, True
    )
