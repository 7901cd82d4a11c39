"""Pooling layers. They take their number of axes from the input."""

from __future__ import annotations

import torch
from torch import nn

from .._arguments import Ints, choice
from .._coords.geometry import Geometry
from .._primitives.reduce import REDUCTIONS
from .._torch.tracing import untraced_if_live
from ..field import TensorField
from ..functional._global_pooling import BROADCAST_MODES, broadcast, global_pool
from ..functional._operands import Batched, check_sparse
from ..functional._pooling import apply_pool, pool_geometry
from ..functional._sites import GivenSites
from ..kernel_shape import KernelSize
from ..tensor import SparseTensor
from ._geometry import SpatialLayer, check_given, check_rule


class _Pool(SpatialLayer):
    reduce: str
    _transposed = False

    def __init__(
        self,
        kernel_size: KernelSize,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        *,
        sites: str | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding, self.dilation = (
            kernel_size,
            stride,
            padding,
            dilation,
        )
        self.sites = check_rule(sites)

    def _work_out_geometry(self, ndim: int) -> Geometry:
        settings = self.kernel_size, self.stride, self.padding, self.dilation, self.sites
        return pool_geometry(ndim, *settings, self._transposed)

    @untraced_if_live
    def forward(self, x: SparseTensor, sites: GivenSites | None = None) -> SparseTensor:
        """Pool or unpool `x`.

        Args:
            x: A sparse tensor with float features [rows, C].
            sites: A sparse tensor, a key or distinct integer coordinates [output rows, 1 + D], at
                the output's stride. They replace the sites that the layer's rule would give; the
                kernel's offsets stay the same.

        Returns:
            A sparse tensor with features [output rows, C] in the dtype of `x`.
        """
        check_sparse(x, type(self).__name__)
        check_given(sites)
        return apply_pool(x, self._geometry(x.ndim), self.reduce, sites)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "sites"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class SumPool(_Pool):
    """See `functional.sum_pool`."""

    reduce = "sum"


class AvgPool(_Pool):
    """See `functional.avg_pool`."""

    reduce = "mean"


class MaxPool(_Pool):
    """See `functional.max_pool`."""

    reduce = "max"


class Unpool(_Pool):
    """See `functional.unpool`."""

    _transposed = True

    def __init__(
        self,
        kernel_size: KernelSize,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        *,
        sites: str | None = None,
        reduce: str = "sum",
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, sites=sites)
        self.reduce = choice(reduce, "reduce", REDUCTIONS)


class _GlobalPool(nn.Module):
    reduce: str

    def forward(self, x: SparseTensor | TensorField) -> torch.Tensor:
        return global_pool(x, self.reduce)


class GlobalSumPool(_GlobalPool):
    """A plain [batch_size, C] tensor; see `functional.global_sum_pool`."""

    reduce = "sum"


class GlobalAvgPool(_GlobalPool):
    """A plain [batch_size, C] tensor; see `functional.global_avg_pool`."""

    reduce = "mean"


class GlobalMaxPool(_GlobalPool):
    """A plain [batch_size, C] tensor; see `functional.global_max_pool`."""

    reduce = "max"


class Broadcast(nn.Module):
    """See `functional.broadcast`."""

    def __init__(self, mode: str = "add") -> None:
        super().__init__()
        self.mode = choice(mode, "mode", BROADCAST_MODES)

    def forward(self, x: Batched, values: torch.Tensor) -> Batched:
        return broadcast(x, values, self.mode)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"
