"""Coordinate sets whose rows are values of the recorded graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..._arguments import MAX_BATCH_SIZE, checked_mask
from ..._coords.geometry import Geometry, footprint
from ..._coords.grid import Bounds, Cells, Grid
from ..._coords.live import Insertion, LiveSites, SetState, insert
from ..._coords.offset_map import RowOrder
from ..._coords.pairs import Pairs
from ..._coords.row_map import RowMap
from ..._coords.sites import Sites
from ..._recording import as_scalar, item_count, node, recording, required, with_rows
from ..._torch.private import without_modes
from ...manager import CoordinateManager

_INT = torch.int32
_UNBOUNDED = 2**40


def _unrecorded(function: Callable[..., Any], *arguments: Any) -> Any:
    with without_modes(), recording(None):
        return function(*arguments)


def _checked(rows: Tensor, grid: Grid) -> Tensor:
    """The checks of a live insertion."""
    batch, cells = rows[:, 0], rows[:, 1:].long()
    rows = required(
        rows,
        (batch >= 0) & (batch < MAX_BATCH_SIZE),
        f"batch indices must be from 0 to {MAX_BATCH_SIZE - 1}, and coordinates must fit int32",
    )
    if grid.bounds is not None:
        lower, upper = (cells.new_tensor(side) for side in grid.bounds)
        inside = (cells >= lower) & (cells < upper)
        rows = required(rows, inside, f"coordinates must lie inside the bounds {grid.bounds}")
    if max(grid.stride) > 1:
        aligned = cells % cells.new_tensor(grid.stride) == 0
        rows = required(rows, aligned, f"coordinates must be multiples of the stride {grid.stride}")
    return rows


def insert_node(rows: Tensor, sort: bool) -> Sequence[Tensor]:
    """The distinct sites, their sorted order, the first row of each, and the site of each row."""
    count, columns = rows.shape
    results = (_INT, [None, columns]), (_INT, [None]), (_INT, [None]), (_INT, [count])
    return node("InsertSites", [rows], *results, sort=int(sort))


class Recorder:
    """The sets and maps of one recording.

    Each set has a twin without rows in a real manager. The twins work out strides, bounds and
    ancestors, and which layers share their sites, just as in eager mode.
    """

    def __init__(self) -> None:
        self.sets: dict[LiveSites, RecordedSites] = {}  # By their twins.
        self.maps: dict[Any, Pairs] = {}
        self._inserted: list[Tensor] = []

    def after_checks(self, result: Tensor) -> Tensor:
        """Makes a result depend on the checks of all given coordinates, even if it needs none."""
        for coordinates in self._inserted:
            result = required(result, coordinates[:1, 0] >= 0, "the coordinates must be valid")
        return result

    def insert(
        self,
        manager: CoordinateManager,
        rows: Tensor,
        grid: Grid,
        sort: bool,
        relative: RecordedSites | None,
        distinct: bool,
    ) -> Insertion:
        rows, (count, columns) = _checked(rows, grid), rows.shape
        if isinstance(grid.batch_size, int) and grid.batch_size < 0:
            grid = grid._replace(batch_size=item_count(rows[:, 0]))
        else:
            is_known = rows[:, 0] < as_scalar(grid.batch_size)
            rows = required(rows, is_known, "batch indices must be less than the batch size")
        coordinates, order, *maps = insert_node(rows, sort)
        if distinct:
            coordinates, order = (
                with_rows(part, count, "coordinates must be distinct")
                for part in (coordinates, order)
            )

        self._inserted.append(coordinates)

        def make_twin() -> LiveSites:
            empty, space = torch.empty(0, columns, dtype=_INT), Grid(grid.stride, 0, grid.bounds)
            return insert(manager, empty, space, False, relative and relative.twin).sites

        sites = RecordedSites(self, _unrecorded(make_twin), grid, coordinates, order)
        return Insertion(sites, None, None) if distinct else Insertion(sites, *maps)


class RecordedSites(LiveSites):
    is_live = False

    def __init__(
        self, recorder: Recorder, twin: LiveSites, grid: Grid, coordinates: Tensor, order: Tensor
    ) -> None:
        self._recorder, self.twin, self._parts = recorder, twin, (coordinates, order)
        self.manager, self.stride, self.bounds = twin.manager, twin.stride, twin.bounds
        self.grid = grid._replace(stride=twin.stride, bounds=twin.bounds)
        self.rows, self.device = coordinates.shape[0], coordinates.device
        self.state = SetState(self.manager, self.grid, coordinates, RowOrder(self.rows, order))
        recorder.sets[twin] = self

    @property
    def native(self) -> NoReturn:  # type: ignore[override]
        raise NotImplementedError("this work on coordinates has no ONNX form")

    def output(self, layer: Geometry) -> RecordedSites:
        twin = _unrecorded(self.twin.output, layer)
        if known := self._recorder.sets.get(twin):
            return known
        if layer.rule in ("strided", "parent"):
            return self._recorder.sets[twin.parent()].floor(twin.stride)
        steps = np.array(twin.stride) if layer.transposed else -np.array(self.stride)
        return self._expanded(twin, _offsets(layer) * steps)

    def floor(self, stride: Cells) -> RecordedSites:
        twin = _unrecorded(self.twin.floor, stride)
        return self._recorder.sets.get(twin) or self._made("FloorSites", twin)

    def expand(self, offsets: bytes, stride: Cells, bounds: Bounds | None) -> RecordedSites:
        twin = _unrecorded(self.twin.expand, offsets, stride, bounds)
        known = self._recorder.sets.get(twin)
        return known or self._expanded(twin, np.frombuffer(offsets, np.int64))

    def _expanded(self, twin: LiveSites, offsets: np.ndarray) -> RecordedSites:
        lower, upper = twin.bounds or [
            (end,) * len(self.stride) for end in (-_UNBOUNDED, _UNBOUNDED)
        ]
        return self._made(
            "ExpandSites", twin, offsets=offsets.ravel().tolist(), lower=lower, upper=upper
        )

    def _made(self, name: str, twin: LiveSites, **attributes: Any) -> RecordedSites:
        result = _INT, [None, 1 + len(self.stride)]
        [rows] = node(name, self._parts, result, stride=twin.stride, **attributes)
        order = torch.arange(rows.shape[0], dtype=_INT)
        return RecordedSites(self._recorder, twin, self.grid, rows, order)

    def offset_map(self, output: Sites, layer: Geometry) -> Any:
        target = _recorded(output)
        fine, coarse = (target, self) if layer.transposed else (self, target)
        offsets = _offsets(layer) * fine.stride
        name, maps = (fine, coarse, offsets.tobytes()), self._recorder.maps
        if name not in maps:
            inputs, outputs, starts = node(
                "FindPairs",
                [*fine._parts, *coarse._parts],
                *((_INT, [None]), (_INT, [None]), (torch.int64, [len(offsets) + 1])),
                offsets=offsets.ravel().tolist(),
                stride=fine.stride,
            )
            maps[name] = Pairs(inputs, outputs, starts, fine._parts[1], coarse._parts[1])
        return maps[name].reverse() if layer.transposed else maps[name]

    def parent(self) -> RecordedSites | None:
        twin = self.twin.parent()
        return None if twin is None else self._recorder.sets[twin]

    def select(self, mask: Tensor, bounds: Bounds | None = None) -> tuple[LiveSites, RowMap]:
        kept = checked_mask(mask, self.rows).nonzero()[:, 0]
        grid = self.grid._replace(bounds=bounds or self.bounds)
        sites = insert(self.manager, self.coordinates()[kept], grid, False, self, True).sites
        return sites, RowMap(kept.int(), None, self.rows, sites.rows)

    def locate(self, queries: Tensor) -> Tensor:
        result = _INT, queries.shape[:1]
        return node("LocateSites", [*self._parts, queries], result, stride=self.stride)[0]

    def cell_map(self, coarse: LiveSites) -> RowMap:
        return RowMap(None, _recorded(coarse).locate(self.coordinates()), self.rows, coarse.rows)


def _offsets(layer: Geometry) -> np.ndarray:
    return footprint(layer).offsets._array.astype(np.int64)


def _recorded(sites: Sites) -> RecordedSites:
    if not isinstance(sites, RecordedSites):
        raise NotImplementedError("it uses sites that do not come from the model's input")
    return sites
