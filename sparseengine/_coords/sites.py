"""What a layer may ask of a coordinate set, whether it is live or stands in a `MapPlan`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import torch

from .geometry import Geometry
from .grid import Bounds, Cells
from .offset_map import AnyOffsetMap
from .row_map import RowMap

if TYPE_CHECKING:
    from .live import LiveSites


class Sites(Protocol):
    """Distinct sites in a fixed row order. Objects that stand for the same set are equal.

    `LiveSites` asks the native manager. A plan's sites look up tensors that were built beforehand,
    so code that keeps to this interface can be compiled and exported as one graph.
    """

    is_live: bool
    stride: Cells
    bounds: Bounds | None
    rows: int
    device: torch.device

    @property
    def batch_size(self) -> int: ...

    def coordinates(self) -> torch.Tensor:
        """int32 [rows, 1 + D]. The set's own storage, which must never be written or handed out."""

    def items(self) -> RowMap:
        """Carries each row to its batch item."""

    def output(self, layer: Geometry) -> Sites:
        """The sites that the layer's rule makes of these."""

    def offset_map(self, output: Sites, layer: Geometry) -> AnyOffsetMap:
        """The layer's kernel map from these sites to `output`."""

    def row_map(self, output: Sites, layer: Geometry) -> RowMap:
        """As `offset_map`, for a reduction, which need not know the offset of each pair."""

    def respaced(self, stride: Cells) -> Sites:
        """The same cells in the same order, `stride` apart."""

    def item_origins(self) -> Sites:
        """One site at the origin for each batch item, so that row b belongs to item b."""

    def live(self) -> LiveSites:
        """For all other work on coordinates. A plan's sites raise an error."""
