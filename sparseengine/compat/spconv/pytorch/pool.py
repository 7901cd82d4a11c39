"""Pooling layers."""

from __future__ import annotations

from typing import Any

import torch

from ...._compat_api import RowMap, reduce_rows, sites_of, tracing
from .._windows import IndiceData
from ..core import ConvAlgo
from ._layer import WindowLayer
from .core import SparseConvTensor, _check_sparse
from .modules import SparseModule

__all__ = [
    "SparseAvgPool", "SparseAvgPool1d", "SparseAvgPool2d", "SparseAvgPool3d", "SparseAvgPool4d",
    "SparseGlobalAvgPool", "SparseGlobalMaxPool", "SparseMaxPool", "SparseMaxPool1d",
    "SparseMaxPool2d", "SparseMaxPool3d", "SparseMaxPool4d",
]  # fmt: skip


class _Pool(WindowLayer):
    _reduce: str

    def __init__(
        self,
        ndim: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        stride = kernel_size if stride is None else stride
        self._set_window(ndim, kernel_size, stride, padding, dilation, 0, subm)
        self._set_options(indice_key, algo, record_voxel_count)

    @tracing.untraced_if_live
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        grid = self._input_grid(input)
        joint = IndiceData(input._sites, grid, self._window())
        features = grid.merge(input.features, self._reduce)
        pooled = reduce_rows(features, joint._offsets().row_map(), self._reduce)
        return self._output(input, joint._target.spread(pooled), joint)


class SparseMaxPool(_Pool):
    """The maximum of the rows present in each window; the sites are those of a regular layer.

    >>> x = SparseConvTensor(-torch.ones(1, 1), torch.tensor([[0, 1]]).int(), [4], batch_size=1)
    >>> SparseMaxPool1d(2)(x).features.tolist()
    [[-1.0]]
    """

    _reduce = "max"


class SparseAvgPool(_Pool):
    """The mean of the rows present in each window; the sites are those of a regular layer."""

    _reduce = "mean"


class _FixedAxes(_Pool):
    """The stride defaults to the kernel size."""

    _ndim: int

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
        *,
        subm: bool = False,
    ) -> None:
        super().__init__(
            self._ndim, kernel_size, stride, padding, dilation, indice_key, subm, algo,
            record_voxel_count, name,
        )  # fmt: skip


class SparseMaxPool1d(_FixedAxes, SparseMaxPool):
    _ndim = 1


class SparseMaxPool2d(_FixedAxes, SparseMaxPool):
    _ndim = 2


class SparseMaxPool3d(_FixedAxes, SparseMaxPool):
    _ndim = 3


class SparseMaxPool4d(_FixedAxes, SparseMaxPool):
    _ndim = 4


class SparseAvgPool1d(_FixedAxes, SparseAvgPool):
    _ndim = 1


class SparseAvgPool2d(_FixedAxes, SparseAvgPool):
    _ndim = 2


class SparseAvgPool3d(_FixedAxes, SparseAvgPool):
    _ndim = 3


class SparseAvgPool4d(_FixedAxes, SparseAvgPool):
    _ndim = 4


class _GlobalPool(SparseModule):
    _reduce: str

    @tracing.untraced_if_live
    def forward(self, input: SparseConvTensor) -> torch.Tensor:
        grid = _check_sparse(input, self)._grid()
        items = sites_of(grid.key).items()
        if grid.inverse is not None:
            items = RowMap(None, grid.indices()[:, 0].contiguous(), grid.rows, items.target_rows)
        return reduce_rows(input.features, items, self._reduce)


class SparseGlobalMaxPool(_GlobalPool):
    """[batch_size, C]: the maximum of each batch item's rows. An empty item gives zeros."""

    _reduce = "max"


class SparseGlobalAvgPool(_GlobalPool):
    """[batch_size, C]: the mean of each batch item's rows. An empty item gives zeros."""

    _reduce = "mean"
