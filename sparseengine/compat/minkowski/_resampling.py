"""Pruning, union and interpolation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._compat_api import checks, move_rows, reduce_rows, tracing
from ._common import MinkowskiModuleBase
from ._key import CoordinateMapKey, fill
from ._manager import CoordinateManager
from ._points import corner_map, native_points, present_pairs
from ._tensors import SparseTensor, check_sparse, sparse_on


@tracing.untraced
def _pruned(x: SparseTensor, mask: torch.Tensor) -> SparseTensor:
    key, rows = x._manager._pruned(x._key, mask)
    return sparse_on(key, x._manager, move_rows(x._rows(), rows))


class MinkowskiPruningFunction:
    """`apply` prunes bare features, and fills in the output key."""

    @staticmethod
    def apply(
        in_feat: torch.Tensor,
        mask: torch.Tensor,
        in_coords_key: CoordinateMapKey,
        out_coords_key: CoordinateMapKey | None = None,
        coords_manager: CoordinateManager | None = None,
    ) -> torch.Tensor:
        y = _pruned(SparseTensor(in_feat, None, 1, in_coords_key, coords_manager), mask)
        fill(out_coords_key, y._key)
        return y._F


class MinkowskiPruning(MinkowskiModuleBase):
    """Keeps the rows where a bool [rows] mask is true, in their order.

    >>> x = SparseTensor(torch.ones(2, 1), torch.tensor([[0, 9], [0, 4]]))
    >>> MinkowskiPruning()(x, torch.tensor([False, True])).C.tolist()
    [[0, 4]]
    """

    def __init__(self, dimension: int | None = None) -> None:
        super().__init__()
        self.pruning = MinkowskiPruningFunction()

    def forward(self, input: SparseTensor, mask: torch.Tensor) -> SparseTensor:
        return _pruned(check_sparse(input, self), mask)


@tracing.untraced
def _summed(tensors: Sequence[SparseTensor]) -> SparseTensor:
    if not tensors:
        raise ValueError("a union needs at least one tensor")
    first = tensors[0]
    for x in tensors:
        checks.check_same_channels(first._F, x._F)
    key, maps = first._manager._united([x._key for x in tensors])
    parts = (move_rows(x._rows(), rows) for x, rows in zip(tensors, maps, strict=True))
    return sparse_on(key, first._manager, functools.reduce(torch.add, parts))


class MinkowskiUnionFunction:
    """`apply` sums bare features over the union of their sites, and fills in the output key."""

    @staticmethod
    def apply(
        in_coords_keys: Sequence[CoordinateMapKey],
        out_coords_key: CoordinateMapKey,
        coordinate_manager: CoordinateManager,
        *in_feats: torch.Tensor,
    ) -> torch.Tensor:
        if len(in_feats) != len(in_coords_keys):
            raise ValueError(f"got {len(in_feats)} feature tensors for {len(in_coords_keys)} keys")
        operands = zip(in_feats, in_coords_keys, strict=True)
        y = _summed([SparseTensor(f, None, 1, key, coordinate_manager) for f, key in operands])
        fill(out_coords_key, y._key)
        return y._F


class MinkowskiUnion(MinkowskiModuleBase):
    """The sum of its arguments, on every site that any of them has."""

    def __init__(self) -> None:
        super().__init__()
        self.union = MinkowskiUnionFunction()

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        return _summed([check_sparse(x, self) for x in inputs])


class MinkowskiInterpolationFunction:
    """`apply` gives (features at the points, site rows, point rows, weights)."""

    @staticmethod
    @tracing.untraced
    def apply(
        input_features: torch.Tensor,
        tfield: torch.Tensor,
        in_coordinate_map_key: CoordinateMapKey,
        coordinate_manager: CoordinateManager | None = None,
    ) -> tuple[torch.Tensor, ...]:
        x = SparseTensor(input_features, None, 1, in_coordinate_map_key, coordinate_manager)
        rows, weights = corner_map(x._key._sites, native_points(tfield), x.dtype)
        return reduce_rows(x._F, rows, "sum", weights), *present_pairs(rows, weights)


class MinkowskiInterpolation(MinkowskiModuleBase):
    """`SparseTensor.features_at_coordinates`, plus (site rows, point rows) or weights."""

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights
        self.interp = MinkowskiInterpolationFunction()

    def forward(self, input: SparseTensor, tfield: torch.Tensor) -> Any:
        x = check_sparse(input, self)
        if not (self.return_kernel_map or self.return_weights):
            return x.features_at_coordinates(tfield)
        features, sites, points, weights = self.interp.apply(x._F, tfield, x._key, x._manager)
        return (
            features,
            *[(sites, points)] * self.return_kernel_map,
            *[weights] * self.return_weights,
        )
