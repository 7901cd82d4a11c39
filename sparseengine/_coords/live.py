"""Coordinate sets that the native manager holds."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._arguments import (
    INT32_MAX,
    MAX_AXES,
    MAX_BATCH_SIZE,
    check_device,
    checked_mask,
    int32_coordinates,
)
from .._backends import native, streams
from .._recording import is_recording, recorded_insert
from .geometry import Geometry, footprint, tiles
from .grid import Bounds, Cells, Grid, divided, joined, scaled
from .offset_map import OffsetMap, RowOrder
from .row_map import RowMap
from .sites import Sites
from .views import cached

if TYPE_CHECKING:
    from .. import _C
    from ..key import CoordinateKey
    from ..manager import CoordinateManager


@dataclass(eq=False)
class SetState:
    """Attached to the native set. It must hold no key, or the set could never be freed."""

    manager: CoordinateManager
    grid: Grid
    coordinates: Tensor
    order: RowOrder
    views: dict[Any, Any] = field(default_factory=dict)
    # By output set and layer. Only a shortcut to the maps that the native manager caches.
    maps: weakref.WeakKeyDictionary[SetState, dict[Geometry, OffsetMap]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    key: weakref.ref[CoordinateKey] | None = None


def _attached(
    key: _C.Key, manager: CoordinateManager, grid: Grid, device: torch.device
) -> LiveSites:
    with torch.inference_mode(False):
        coordinates = key.coordinates().view(-1, 1 + len(grid.stride)).to(device)
        order = key.order()
        rows = RowOrder(coordinates.shape[0], None if order is None else order.to(device))
    return LiveSites(key, key.attach(SetState(manager, grid, coordinates, rows)))


class LiveSites:
    """Implements `Sites`, and has the operations that no plan can build beforehand."""

    __slots__ = ("bounds", "device", "grid", "manager", "native", "rows", "state", "stride")
    is_live = True

    def __init__(self, key: _C.Key, state: SetState) -> None:
        self.native, self.state, self.manager, self.grid = key, state, state.manager, state.grid
        self.stride, self.bounds = state.grid.stride, state.grid.bounds
        self.rows, self.device = state.order.rows, state.coordinates.device

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LiveSites) and self.state is other.state

    def __hash__(self) -> int:
        return id(self.state)

    @property
    def batch_size(self) -> int:
        return self.grid.batch_size

    @property
    def is_sorted(self) -> bool:
        return self.state.order.order is None

    def coordinates(self) -> Tensor:
        if not is_compiling():
            streams.share(self.state.coordinates)
        return self.state.coordinates

    def items(self) -> RowMap:
        def build() -> RowMap:
            return RowMap(None, self.coordinates()[:, 0].contiguous(), self.rows, self.batch_size)

        return cached(self.state.views, "items", build)

    def output(self, layer: Geometry) -> LiveSites:
        if layer.rule in ("same", "strided", "parent") and layer.stride == (1,) * len(self.stride):
            return self
        offsets, slack, _ = footprint(layer)
        key = self.native.output_sites(
            offsets._bytes, layer.stride, slack, layer.rule, layer.transposed
        )
        return self._derived(key, layer.rule == "parent")

    def offset_map(self, output: Sites, layer: Geometry) -> OffsetMap:
        target = output.live()
        known = self.state.maps.get(target.state)
        if known is not None and (found := known.get(layer)) is not None:
            return found
        fine, coarse = (target, self) if layer.transposed else (self, target)
        check_device(coarse.state.coordinates, "output sites", fine.device, "the input is")
        offsets = footprint(layer).offsets
        found = fine.wrap_map(
            fine.native.layer_map(coarse.native, offsets._bytes), coarse, offsets.volume
        )
        found = found.reverse() if layer.transposed else found
        self.state.maps.setdefault(target.state, {})[layer] = found
        return found

    def row_map(self, output: Sites, layer: Geometry) -> RowMap:
        if not tiles(layer):
            return self.offset_map(output, layer).row_map()
        if layer.transposed:
            return output.live().cell_map(self).reverse()
        return self.cell_map(output.live())

    def respaced(self, stride: Cells) -> LiveSites:
        bounds: Any = self.bounds and tuple(
            scaled(divided(side, self.stride), stride) for side in self.bounds
        )
        if bounds and max(bounds[1]) > INT32_MAX + 1:
            raise ValueError(f"a spatial shape of {list(bounds[1])} exceeds the int32 range")
        rows = self.coordinates()
        rows = rows // rows.new_tensor((1, *self.stride)) * rows.new_tensor((1, *stride))
        return insert(
            self.manager, rows, Grid(stride, self.batch_size, bounds), distinct=True
        ).sites

    def item_origins(self) -> LiveSites:
        return item_origins(self.manager, len(self.stride), self.batch_size, self.device)

    def live(self) -> LiveSites:
        return self

    def parent(self) -> LiveSites | None:
        """The nearest finer set that this one comes from."""
        key = self.native.parent()
        return None if key is None else LiveSites(key, key.attach(None))

    def floor(self, stride: Cells) -> LiveSites:
        return self._derived(self.native.floor(stride))

    def expand(self, offsets: bytes, stride: Cells, bounds: Bounds | None) -> LiveSites:
        return self._derived(self.native.expand(offsets, stride, bounds))

    def select(self, mask: Tensor, bounds: Bounds | None = None) -> tuple[LiveSites, RowMap]:
        """The kept sites, in narrower bounds if given, and the map that carries the rows there."""
        mask = checked_mask(mask, self.rows)
        check_device(mask, "mask", self.device, "the sites are")
        key, kept, _ = self.native.select(self._at_home(mask), bounds or self.bounds)
        sites = self._derived(key)
        return sites, RowMap(kept.to(self.device), None, self.rows, sites.rows, (1, 1))

    def locate(self, queries: Tensor) -> Tensor:
        """int32 [N]: for each int32 [N, 1 + D] coordinate the row whose cell holds it, or -1."""
        return self.native.locate(self._at_home(queries)).to(self.device)

    def cell_map(self, coarse: LiveSites) -> RowMap:
        """Carries each row to the row of `coarse` whose cell holds it, if any."""
        check_device(coarse.state.coordinates, "output sites", self.device, "the input is")
        # Kept with the map of the zero offset, so that it goes when either set does.
        views = self.native.layer_map(coarse.native, bytes(8 * len(self.stride))).attach({})

        def build() -> RowMap:
            steps = zip(coarse.stride, self.stride, strict=True)
            most = 1, min(math.prod(-(-cell // step) for cell, step in steps), self.rows)
            return RowMap(None, coarse.locate(self.coordinates()), self.rows, coarse.rows, most)

        return cached(views, "cells", build)

    def wrap_map(self, found: _C.KernelMap, output: LiveSites, volume: int) -> OffsetMap:
        sides = self.state.order, output.state.order
        return OffsetMap(found, found.attach({}), volume, *sides, self.device)

    def to(self, device: torch.device) -> LiveSites:
        """The same sites, with their ancestors, on another device."""
        parent = self.parent()
        if parent is not None and parent.device != device:
            parent = parent.to(device)
        return insert(self.manager, self.coordinates().to(device), self.grid, False, parent).sites

    def _at_home(self, tensor: Tensor) -> Tensor:
        return tensor.to(native.home_of(self.device)[1]).contiguous()

    def _derived(self, key: _C.Key, from_parent: bool = False) -> LiveSites:
        if (state := key.attach(None)) is not None:
            return LiveSites(key, state)
        source = self.state
        if from_parent and (parent := key.parent()) is not None:
            source = parent.attach(None)
        bounds: Any = key.bounds()
        grid = source.grid._replace(
            stride=tuple(key.stride()), bounds=bounds and tuple(map(tuple, bounds))
        )
        return _attached(key, source.manager, grid, self.device)


class Insertion(NamedTuple):
    """Both tensors are int32, or None if the sites are exactly the given rows."""

    sites: LiveSites
    first: Tensor | None  # For each site, the first given row on it.
    inverse: Tensor | None  # For each given row, its site.


def insert(
    manager: CoordinateManager,
    rows: Tensor,
    grid: Grid,
    sort: bool = False,
    relative: LiveSites | None = None,
    distinct: bool = False,
) -> Insertion:
    """The distinct rows of int32 [N, 1 + D], sorted or in order of first occurrence. Their parent
    is the nearest finer set among `relative` and its ancestors.

    A recording cannot know whether rows repeat, and so gives `first` and `inverse` in any case.
    With `distinct` it gives neither, and repeated rows are an error when the file runs.
    """
    if is_recording():
        return recorded_insert(manager, rows, grid, sort, relative, distinct)
    native_manager, home = manager._native_for(rows.device)
    key, first, inverse = native_manager.insert(
        rows.to(home).contiguous(),
        grid.stride,
        grid.bounds,
        sort,
        None if relative is None else relative.native,
    )
    sites = _attached(key, manager, _fitted(grid, key, rows.shape[0]), rows.device)
    if first is None or inverse is None:
        return Insertion(sites, None, None)
    return Insertion(sites, first.to(sites.device), inverse.to(sites.device))


def _fitted(grid: Grid, key: _C.Key, rows: int) -> Grid:
    """The grid with its batch size settled, once the sites are known to lie inside it."""
    (first, *low), (last, *high) = key.box()
    if rows and not 0 <= first <= last < MAX_BATCH_SIZE:
        raise ValueError(
            f"batch indices (column 0 of the coordinates) must be from 0 to {MAX_BATCH_SIZE - 1}, "
            f"got {first if first < 0 else last}"
        )
    if grid.batch_size < 0:
        grid = grid._replace(batch_size=last + 1 if rows else 0)
    if rows and last >= grid.batch_size:
        raise ValueError(f"batch index {last} is too large for batch_size={grid.batch_size}")
    if grid.origin_count not in (None, grid.batch_size):
        raise ValueError(f"got {grid.origin_count} origins for {grid.batch_size} batch items")
    if rows and grid.bounds is not None:
        lower, upper = grid.bounds
        if any(map(operator.lt, low, lower)) or any(map(operator.ge, high, upper)):
            raise ValueError(
                f"coordinates from {tuple(low)} to {tuple(high)} lie outside the bounds "
                f"{grid.bounds}"
            )
    return grid


def distinct_rows(manager: CoordinateManager, values: Tensor) -> tuple[Tensor, Tensor]:
    """`first` and `inverse` as int64, for integer [N, any columns] without a batch index."""
    if values.shape[1] > MAX_AXES:  # Two columns at a time become one that numbers their pairs.
        leading = distinct_rows(manager, values[:, :2])[1].to(values.dtype)
        return distinct_rows(manager, torch.cat([leading[:, None], values[:, 2:]], 1))
    rows = int32_coordinates(torch.nn.functional.pad(values, (1, 0)))
    sites, first, inverse = insert(manager, rows, Grid((1,) * values.shape[1], 1))
    if first is None or inverse is None:
        first, inverse = (torch.arange(sites.rows, device=sites.device) for _ in range(2))
    return first.long(), inverse.long()


def item_origins(
    manager: CoordinateManager, ndim: int, batch_size: int, device: torch.device
) -> LiveSites:
    items = torch.arange(batch_size, dtype=torch.int32, device=device)
    rows = torch.nn.functional.pad(items[:, None], (0, ndim))
    return insert(manager, rows, Grid((1,) * ndim, batch_size), distinct=True).sites


def unite_rows(
    manager: CoordinateManager,
    lists: Sequence[Tensor],
    grid: Grid,
    relative: LiveSites | None = None,
) -> tuple[LiveSites, list[RowMap]]:
    """The sorted union of lists of coordinates, and the map from each list to it."""
    united, _, inverse = insert(manager, torch.cat(list(lists)), grid, True, relative)
    if inverse is None:
        inverse = torch.arange(united.rows, dtype=torch.int32, device=united.device)
    parts = inverse.split([rows.shape[0] for rows in lists])
    return united, [RowMap(None, part, part.shape[0], united.rows) for part in parts]


def unite(manager: CoordinateManager, sets: Sequence[LiveSites]) -> tuple[LiveSites, list[RowMap]]:
    """As `unite_rows`, for sets on one grid."""
    if not sets:
        raise ValueError("a union needs at least one operand")
    grid = joined([sites.grid for sites in sets])
    for sites in sets:
        check_device(sites.state.coordinates, "an operand", sets[0].device, "the first is")
    relative = next((sites for sites in sets if sites.parent() is not None), None)
    united, maps = unite_rows(manager, [sites.coordinates() for sites in sets], grid, relative)
    for rows in maps:
        rows.most_pairs = 1, 1
    return united, maps
