"""From one row per batch item back to every row."""

from __future__ import annotations

import torch

from ..._compat_api import RowMap, checks, move_rows, tracing
from ._common import MinkowskiModuleBase
from ._enums import BroadcastMode
from ._key import CoordinateMapKey
from ._manager import CoordinateManager
from ._tensor_base import Tensor, check_rows
from ._tensors import SparseTensor, check_sparse, tensor_of


@tracing.untraced_if_live
def _spread(x: Tensor, pooled: SparseTensor, layer: object) -> torch.Tensor:
    """[rows of x, C]: for each row, the row of `pooled` that has its batch index."""
    rows, sites = check_rows(x, layer)._key._set, check_sparse(pooled, layer)._key._set
    values = pooled._rows()
    # In a plan, only global pooling makes a tensor of stride 0, and row b then belongs to item b.
    if any(pooled._key._stride) or (
        sites.is_live and (sites.rows != rows.batch_size or not sites.is_sorted)
    ):
        sites = sites.live()
        items = RowMap(
            None, sites.items().targets, sites.rows, max(sites.batch_size, rows.batch_size)
        )
        counts = items.counts(values.device)
        needed = rows.items().counts(values.device) > 0
        if bool((counts > 1).any()) or bool((needed & (counts[: len(needed)] == 0)).any()):
            raise ValueError("the second operand of a broadcast must have one row per batch item")
        values = move_rows(values, items)[: rows.batch_size]
    return move_rows(values, rows.items().reverse())


def _combined(x: Tensor, pooled: SparseTensor, mode: BroadcastMode, layer: object) -> torch.Tensor:
    spread = _spread(x, pooled, layer)
    checks.check_same_channels(x._F, spread, single_ok=True)
    adding = BroadcastMode(mode) == BroadcastMode.ELEMENTWISE_ADDITON
    return x._rows() + spread if adding else x._kept_rows() * spread


class MinkowskiBroadcastFunction:
    """`apply` adds or multiplies bare features by those of their batch items."""

    @staticmethod
    def apply(
        input_features: torch.Tensor,
        input_features_global: torch.Tensor,
        operation_type: BroadcastMode,
        in_coords_key: CoordinateMapKey,
        glob_coords_key: CoordinateMapKey,
        coords_manager: CoordinateManager,
    ) -> torch.Tensor:
        pooled = SparseTensor(input_features_global, None, 1, glob_coords_key, coords_manager)
        x = tensor_of(input_features, in_coords_key, coords_manager)
        return _combined(x, pooled, operation_type, "broadcast")


class MinkowskiBroadcastBase(MinkowskiModuleBase):
    def __init__(self, operation_type: BroadcastMode) -> None:
        super().__init__()
        self.operation_type = BroadcastMode(operation_type)
        self.broadcast = MinkowskiBroadcastFunction()

    def forward(self, input: Tensor, input_glob: SparseTensor) -> Tensor:
        features = _combined(input, input_glob, self.operation_type, self)
        return input._like(features)


class MinkowskiBroadcastAddition(MinkowskiBroadcastBase):
    """Adds to each row the row of its batch item in a globally pooled tensor."""

    def __init__(self, dimension: int | None = None) -> None:
        super().__init__(BroadcastMode.ELEMENTWISE_ADDITON)


class MinkowskiBroadcastMultiplication(MinkowskiBroadcastBase):
    """Multiplies each row by the row of its batch item in a globally pooled tensor."""

    def __init__(self, dimension: int | None = None) -> None:
        super().__init__(BroadcastMode.ELEMENTWISE_MULTIPLICATION)


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Replaces each row by the row of its batch item in a globally pooled tensor."""

    def __init__(self, dimension: int | None = None) -> None:
        super().__init__()

    def forward(self, input: Tensor, input_glob: SparseTensor) -> Tensor:
        spread = _spread(input, input_glob, self)
        return input._like(spread)


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    """Appends to each row the row of its batch item in a globally pooled tensor."""

    def forward(self, input: Tensor, input_glob: SparseTensor) -> Tensor:
        spread = _spread(input, input_glob, self)
        return input._like(torch.cat([input._F, spread], 1))
