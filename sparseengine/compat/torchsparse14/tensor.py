"""Sparse tensors and point tensors."""

from __future__ import annotations

from typing import Any

from ..torchsparse._tensor_base import Voxels
from ..torchsparse.tensor import PointTensor

__all__ = ["PointTensor", "SparseTensor"]


class SparseTensor(Voxels):
    """`feats` [rows, C] at `coords` [rows, 4], which are (x, y, z, batch) on the finest grid.

    `cmaps` has coords by stride, and `kmaps` a map by (stride, kernel size, the layer's stride,
    dilation). The tensors of one forward pass share both.
    """

    _batch_last = True

    def __init__(self, feats: Any, coords: Any, stride: Any = 1) -> None:
        super().__init__(feats, coords, stride)
        self.cmaps: dict[Any, Any] = {}
        self.kmaps: dict[Any, Any] = {}

    @staticmethod
    def _new(feats: Any, coords: Any, stride: Any) -> SparseTensor:
        return SparseTensor(feats, coords, stride)

    def _with_feats(self, feats: Any) -> SparseTensor:
        result = SparseTensor(feats, self.coords, self.stride)
        result.cmaps, result.kmaps = self.cmaps, self.kmaps
        return result
