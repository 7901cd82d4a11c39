"""spconv's sparse tensor."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import torch

from ...._compat_api import checks, dense_rows, features_field, recording, scatter_dense, tracing
from .._sites import Grid, Sites, sites_for
from .._windows import IndiceData
from ..core import ConvAlgo
from ._fx import recorded

__all__ = ["ImplicitGemmIndiceData", "IndiceData", "SparseConvTensor", "expand_nd", "scatter_nd"]

ImplicitGemmIndiceData = IndiceData


def expand_nd(ndim: int, val: Any) -> list[int]:
    """One integer for each axis."""
    return list(checks.per_axis(val, ndim, "the value", 0))


def scatter_nd(indices: torch.Tensor, updates: torch.Tensor, shape: Any) -> torch.Tensor:
    """Zeros of `shape`, with `updates[i]` at `indices[i]`."""
    return updates.new_zeros(tuple(shape)).index_put(tuple(indices.long().unbind(-1)), updates)


@features_field("_features")
class SparseConvTensor(tracing.HasCoordinates):
    """Features [N, C] at integer `indices` [N, 1 + D], batch index first, inside `spatial_shape`.

    `indices` may be assigned or changed in place; the next layer notices. The arguments after
    `batch_size` are carried along and, but for `indice_dict`, have no effect.

    >>> x = SparseConvTensor(torch.ones(1, 1), torch.tensor([[0, 1]]).int(), [3], batch_size=1)
    >>> x.dense().tolist()
    [[[0.0, 1.0, 0.0]]]
    """

    is_quantized = False
    thrust_allocator = _timer = int8_scale = None

    def __init__(
        self,
        features: torch.Tensor,
        indices: torch.Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: torch.Tensor | None = None,
        voxel_num: torch.Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        self.features, self.indices = features, indices
        self.spatial_shape = [int(size) for size in spatial_shape]
        if len(self.spatial_shape) != self.indices.shape[1] - 1:
            raise ValueError(
                f"spatial_shape={self.spatial_shape} needs indices of [N, "
                f"{1 + len(self.spatial_shape)}], batch index first; got {checks.describe(indices)}"
            )
        self.batch_size = batch_size
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.force_algo = grid, voxel_num, force_algo
        self.benchmark = benchmark
        self.benchmark_record: dict[str, Any] = {}

    @functools.wraps(__init__, assigned=())  # type: ignore[misc]  # Keeps the class's signature.
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        node = recorded(cls, *args, **kwargs)
        return object.__new__(cls) if node is None else node

    @classmethod
    @tracing.untraced
    def from_dense(cls, x: torch.Tensor) -> SparseConvTensor:
        """The sites of a channels-last [B, *shape, C] tensor where any channel is non-zero."""
        if (node := recorded(_from_dense, x)) is not None:
            return node  # type: ignore[return-value]
        features, indices, (batch_size, *shape) = dense_rows(x, True, None)
        return cls(features, indices.int().contiguous(), shape, batch_size)

    @property
    def features(self) -> torch.Tensor:
        return self._features

    @features.setter
    def features(self, features: torch.Tensor) -> None:
        self._features = checks.matrix(features, "features")

    @property
    def indices(self) -> torch.Tensor:
        return self._sites.indices

    @indices.setter
    def indices(self, indices: torch.Tensor) -> None:
        indices = checks.as_tensor(indices, "indices")
        if indices.ndim != 2 or indices.dtype not in checks.INDEX_DTYPES:
            raise TypeError(f"indices must be integer [N, 1 + D], got {checks.describe(indices)}")
        self._sites: Sites = sites_for(indices)

    @property
    def _is_live(self) -> bool:
        return self._sites._is_live

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @property
    def sparity(self) -> float:
        """The share of cells that have a row, as spconv 1 spelt it."""
        return len(self._features) / (self.spatial_size * self.batch_size)

    def shadow_copy(self) -> SparseConvTensor:
        """Another tensor with the same attributes."""
        return self._with_features(self._features)

    def _with_features(self, features: torch.Tensor) -> SparseConvTensor:
        other = object.__new__(SparseConvTensor)
        other.__dict__.update(self.__dict__)
        other._features, other.spatial_shape = features, list(self.spatial_shape)
        return other

    __copy__ = shadow_copy

    def replace_feature(self, feature: torch.Tensor) -> SparseConvTensor:
        """The same indices with other features."""
        return self._with_features(checks.matrix(feature, "features"))

    def select_by_index(self, valid_indices: torch.Tensor) -> SparseConvTensor:
        """The rows that a mask or an index picks."""
        other = self.replace_feature(self._features[valid_indices])
        other.indices, other.indice_dict = self.indices[valid_indices], {}
        return other

    def minus(self) -> SparseConvTensor:
        return self.replace_feature(-self._features)

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    @tracing.untraced_if_live
    def dense(self, channels_first: bool = True) -> torch.Tensor:
        """[batch_size, C, *spatial_shape], or with the channels last."""
        grid = self._grid().inside("dense()")
        shape = grid.key.batch_size, *grid.shape
        features = grid.merge(self._features, "first")
        return scatter_dense(
            features, grid.cells().unbind(1), shape, 1 if channels_first else len(shape)
        )

    def _grid(self) -> Grid:
        """The native sites, checked against the features."""
        features, indices = self._features, self._sites._indices
        if indices is not None and indices.device != features.device:
            self.indices = indices.to(features.device)
        grid = self._sites.grid(self.spatial_shape, self.batch_size)
        if recording.is_recording():
            self._features = checks.row_features(features, grid.rows, grid.key.device, "indices")
        elif features.shape[0] != grid.rows or indices is None:
            checks.row_features(features, grid.rows, grid.key.device, "indices")
        return grid

    def _addend(self, other: object) -> Any:
        if not isinstance(other, SparseConvTensor):
            return other if isinstance(other, (torch.Tensor, numbers.Real)) else None
        if recording.is_recording():
            return recording.with_rows(
                other._features, self._features.shape[0], "`+` adds row by row"
            )
        if other._features.shape[0] != self._features.shape[0]:
            raise ValueError(
                f"`+` adds row by row, but got {len(self._features)} and {len(other._features)} "
                "rows; functional.sparse_add takes tensors with different indices"
            )
        return other._features

    def __add__(self, other: object) -> SparseConvTensor:
        addend = self._addend(other)
        return NotImplemented if addend is None else self.replace_feature(self._features + addend)

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"


def _from_dense(x: torch.Tensor) -> SparseConvTensor:
    """A traced graph can name a function, but not a class method."""
    return SparseConvTensor.from_dense(x)


def _check_sparse(x: object, layer: object) -> SparseConvTensor:
    if not isinstance(x, SparseConvTensor):
        name = layer if isinstance(layer, str) else type(layer).__name__
        hint = "; pass it through from_native" if hasattr(x, "with_features") else ""
        raise TypeError(f"{name} takes a SparseConvTensor, got {checks.describe(x)}{hint}")
    return x
