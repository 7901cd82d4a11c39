"""Pooling over neighbourhoods and over batch items."""

from __future__ import annotations

from typing import Any

import torch

from ..._compat_api import RowMap, move_rows, reduce_rows, tracing
from ._common import MinkowskiModuleBase, old_spellings
from ._convolution import kernel_or_new
from ._enums import GlobalPoolingMode, PoolingMode, pooling_reduction
from ._key import CoordinateMapKey, fill
from ._manager import CoordinateManager, check_manager
from ._maps import pooling_map
from ._spmm import MinkowskiDirectMaxPoolingFunction
from ._tensor_base import Tensor, check_rows
from ._tensors import SparseTensor, check_sparse, given_sites, sparse_on, tensor_of
from .MinkowskiKernelGenerator import KernelGenerator

__all__ = [
    "MinkowskiAvgPooling", "MinkowskiDirectMaxPoolingFunction", "MinkowskiGlobalAvgPooling",
    "MinkowskiGlobalMaxPooling", "MinkowskiGlobalPooling", "MinkowskiGlobalPoolingFunction",
    "MinkowskiGlobalSumPooling", "MinkowskiLocalPoolingFunction",
    "MinkowskiLocalPoolingTransposeFunction", "MinkowskiMaxPooling", "MinkowskiPoolingBase",
    "MinkowskiPoolingTranspose", "MinkowskiSumPooling", "PoolingMode",
]  # fmt: skip


@tracing.untraced_if_live
def _pooled(
    x: SparseTensor, mode: PoolingMode, kernel: KernelGenerator, transposed: bool, sites: Any
) -> SparseTensor:
    expand = transposed and kernel.expand_coordinates
    key = x._manager._output(x._key, kernel, transposed, expand, sites)
    rows = pooling_map(x._key, key, kernel, transposed)
    reduce = "sum" if transposed else pooling_reduction(mode)
    return sparse_on(key, x._manager, reduce_rows(x._rows(), rows, reduce))


class MinkowskiLocalPoolingFunction:
    """`apply` pools bare features, and fills in a blank output key."""

    _transposed = False

    @classmethod
    def apply(
        cls,
        input_features: torch.Tensor,
        pooling_mode: PoolingMode,
        kernel_generator: KernelGenerator,
        in_coordinate_map_key: CoordinateMapKey,
        out_coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
    ) -> torch.Tensor:
        x = SparseTensor(input_features, None, 1, in_coordinate_map_key, coordinate_manager)
        y = _pooled(x, pooling_mode, kernel_generator, cls._transposed, out_coordinate_map_key)
        fill(out_coordinate_map_key, y._key)
        return y._F


class MinkowskiLocalPoolingTransposeFunction(MinkowskiLocalPoolingFunction):
    """As `MinkowskiLocalPoolingFunction`, transposed. It sums in every mode."""

    _transposed = True


class MinkowskiPoolingBase(MinkowskiModuleBase):
    """Reduces the rows under a kernel; if that equals the stride, the rows in each coarse cell."""

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        pooling_mode: PoolingMode = PoolingMode.LOCAL_AVG_POOLING,
        dimension: int | None = -1,
    ) -> None:
        super().__init__()
        kernel = kernel_or_new(kernel_generator, kernel_size, stride, dilation, dimension)
        self.kernel_generator, self.dimension = kernel, kernel.dimension
        self.is_transpose, self.pooling_mode = is_transpose, PoolingMode(pooling_mode)
        self.pooling = (
            MinkowskiLocalPoolingTransposeFunction
            if is_transpose
            else MinkowskiLocalPoolingFunction
        )()

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """`coordinates` (a tensor, a key or [rows, 1 + D]) fixes the output sites."""
        x, sites = check_sparse(input, self), given_sites(coordinates)
        return _pooled(x, self.pooling_mode, self.kernel_generator, self.is_transpose, sites)

    def extra_repr(self) -> str:
        return self.kernel_generator._summary()


class _LocalPooling(MinkowskiPoolingBase):
    _mode: PoolingMode

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            kernel_size, stride, dilation, kernel_generator, False, self._mode, dimension
        )


class MinkowskiSumPooling(_LocalPooling):
    """The sum of the rows under the kernel.

    >>> x = SparseTensor(torch.tensor([[1.0], [3.0]]), torch.tensor([[0, 0], [0, 1]]))
    >>> MinkowskiSumPooling(2, 2, dimension=1)(x).F.tolist()
    [[4.0]]
    """

    _mode = PoolingMode.LOCAL_SUM_POOLING


class MinkowskiAvgPooling(_LocalPooling):
    """The mean of the rows that are present under the kernel."""

    _mode = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiMaxPooling(_LocalPooling):
    """The maximum of the rows that are present under the kernel."""

    _mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Adds each row, undivided, to the finer sites under its kernel."""

    @old_spellings(generate_new_coords="expand_coordinates")
    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, True, dimension=dimension)
        self.kernel_generator.expand_coordinates |= expand_coordinates


@tracing.untraced_if_live
def _pooled_globally(x: Tensor, mode: PoolingMode, sites: Any) -> SparseTensor:
    rows, manager = x._key._set, x._manager
    pooled = reduce_rows(x._rows(), rows.items(), pooling_reduction(mode))
    if sites is None or (isinstance(sites, CoordinateMapKey) and not sites.is_key_set()):
        return sparse_on(manager._origin(rows), manager, pooled)
    if not isinstance(sites, CoordinateMapKey):
        sites = manager.insert_and_map(sites)[0]
    key = manager._bound(sites)
    items = key._set.items().targets
    wanted = RowMap(items.where(items < pooled.shape[0], -1), None, pooled.shape[0], key._set.rows)
    return sparse_on(key, manager, move_rows(pooled, wanted))


class MinkowskiGlobalPoolingFunction:
    """`apply` pools the bare features of sites or points, and fills in a blank output key."""

    @staticmethod
    def apply(
        input_features: torch.Tensor,
        pooling_mode: PoolingMode,
        in_coordinate_map_key: CoordinateMapKey,
        out_coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
    ) -> torch.Tensor:
        x = tensor_of(input_features, in_coordinate_map_key, check_manager(coordinate_manager))
        y = _pooled_globally(x, pooling_mode, out_coordinate_map_key)
        fill(out_coordinate_map_key, y._key)
        return y._F


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """One row per batch item, at tensor stride 0: the mean, unless `mode` says otherwise.

    Row b belongs to item b, and an empty item gives zeros.
    """

    _mode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(
        self, mode: PoolingMode | GlobalPoolingMode | None = None, dimension: int | None = None
    ) -> None:
        super().__init__()
        if mode is None or isinstance(mode, GlobalPoolingMode):
            mode = self._mode
        if not isinstance(mode, PoolingMode):
            raise TypeError(f"mode must be a PoolingMode, got {mode!r}")
        self.pooling_mode, self.pooling = mode, MinkowskiGlobalPoolingFunction()

    def forward(self, input: Tensor, coordinates: Any = None) -> SparseTensor:
        return _pooled_globally(
            check_rows(input, self), self.pooling_mode, given_sites(coordinates)
        )

    def extra_repr(self) -> str:
        return f"mode={self.pooling_mode.name}"


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    """The sum of each batch item's rows."""

    _mode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """The mean of each batch item's rows."""


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    """The maximum of each batch item's rows."""

    _mode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX
