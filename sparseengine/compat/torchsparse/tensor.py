"""Sparse tensors and point tensors."""

from __future__ import annotations

from typing import Any

import torch

from ._tensor_base import Rows, Voxels
from .utils import tensor_cache
from .utils.to_dense import to_dense
from .utils.utils import make_ntuple

__all__ = [
    "PointTensor", "SparseTensor", "get_allow_negative_coordinates",
    "set_allow_negative_coordinates",
]  # fmt: skip

_allow_negative_coordinates = False


def get_allow_negative_coordinates() -> bool:
    return _allow_negative_coordinates


def set_allow_negative_coordinates(allow_negative_coordinates: bool) -> None:
    """Whether the window of a strided layer may make sites below 0."""
    global _allow_negative_coordinates
    _allow_negative_coordinates = bool(allow_negative_coordinates)


class SparseTensor(Voxels):
    """`feats` [rows, C] at `coords` [rows, 4], which are (batch, x, y, z) in cells of `stride`.

    `spatial_range` is the batch size and the three extents.

    >>> x = SparseTensor(torch.ones(1, 1), torch.tensor([[0, 1, 0, 0]]), 1, (1, 2, 1, 1))
    >>> x.dense().flatten().tolist()
    [0.0, 1.0]
    """

    _batch_last = False

    def __init__(self, feats: Any, coords: Any, stride: Any = 1, spatial_range: Any = None) -> None:
        super().__init__(feats, coords, stride)
        self.spatial_range = (
            None if spatial_range is None else make_ntuple(spatial_range, len(spatial_range))
        )
        self._caches = tensor_cache._cache_for_new_tensor()

    def dense(self) -> torch.Tensor:
        """[*spatial_range, C]"""
        return to_dense(self.feats, self.coords, self.spatial_range)

    @staticmethod
    def _new(feats: Any, coords: Any, stride: Any) -> SparseTensor:
        return SparseTensor(feats, coords, stride)

    def _with_feats(self, feats: Any) -> SparseTensor:
        result = SparseTensor(feats, self.coords, self.stride, self.spatial_range)
        result._caches = self._caches
        return result


class PointTensor(Rows):
    """Features `F` on points `C`, and dicts in which a program keeps its maps to the voxels."""

    def __init__(self, feats: Any, coords: Any, idx_query: Any = None, weights: Any = None) -> None:
        self.F, self.C = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def __add__(self, other: PointTensor) -> PointTensor:
        result = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        result.additional_features = self.additional_features
        return result
