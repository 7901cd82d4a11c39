"""Keeps an `indices` tensor, which programs may change, in step with a native coordinate set.

A strided layer's set stays in units of the finest grid, where the native manager caches it. Its
renumbered indices are computed only if someone reads them.
"""

from __future__ import annotations

import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from ... import _compat_api as core
from ..._compat_api import (
    Cells,
    RowMap,
    checks,
    insert,
    is_unfilled,
    key_of,
    merge_rows,
    move_rows,
    recording,
    sites_of,
    tracing,
)
from ...key import CoordinateKey
from ...manager import CoordinateManager


class Grid(NamedTuple):
    """Distinct sites bounded by `shape`. With repeated indices, also the maps from insertion.

    If indices lie outside `shape`, `overflows` is set and the key has no bounds.
    """

    key: CoordinateKey
    shape: Cells
    first: torch.Tensor | None = None
    inverse: torch.Tensor | None = None
    overflows: bool = False

    @property
    def rows(self) -> int:
        return sites_of(self.key).rows if self.inverse is None else self.inverse.shape[0]

    def cells(self) -> torch.Tensor:
        """int32 [sites, 1 + D], a new tensor."""
        sites, stride = sites_of(self.key).coordinates(), self.key.stride
        if max(stride) == 1:
            return sites.clone()
        # Column by column, since a tuple copied to a GPU would make the host wait.
        return torch.stack([sites[:, axis] // step for axis, step in enumerate((1, *stride))], 1)

    def indices(self) -> torch.Tensor:
        return self.cells() if self.inverse is None else self.cells()[self.inverse]

    def inside(self, operation: str) -> Grid:
        if self.overflows:
            raise ValueError(f"{operation} needs indices inside spatial_shape={list(self.shape)}")
        return self

    def merge(self, features: torch.Tensor, reduce: str) -> torch.Tensor:
        """From one row per index to one per site."""
        return merge_rows(features, self.first, self.inverse, reduce)

    def spread(self, features: torch.Tensor) -> torch.Tensor:
        """From one row per site to one per index."""
        if self.inverse is None:
            return features
        return move_rows(features, RowMap(self.inverse, None, len(self.key), self.rows))


def new_grid(indices: torch.Tensor, shape: Any, batch_size: int) -> Grid:
    rows = checks.int32_coordinates(indices)
    ndim = rows.shape[1] - 1
    upper = checks.per_axis(shape, ndim, "spatial_shape", 0, checks.INT32_MAX)
    size = checks.integer(batch_size, "batch_size", 0, checks.MAX_BATCH_SIZE)

    def within(bounds: tuple[Cells, Cells] | None) -> Grid:
        space = core.Grid((1,) * ndim, size, bounds)
        sites, first, inverse = insert(CoordinateManager(), rows, space, distinct=True)
        return Grid(key_of(sites), upper, first, inverse, bounds is None)

    try:
        return within(((0,) * ndim, upper))
    except ValueError as error:
        if rows[:, 0].min() < 0 or rows[:, 0].max() >= size:
            raise ValueError(
                f"indices must lie inside batch_size={size} and spatial_shape={list(upper)}: "
                f"{error}"
            ) from None
    warnings.warn(
        "some indices lie beyond spatial_shape or below 0. As in spconv, such sites miss "
        "neighbours and may get false ones; the shape should be at least indices.max(0) + 1",
        stacklevel=1,
    )
    return within(None)


# By id(indices), for programs that build a second tensor on the indices of the first.
_owners: weakref.WeakValueDictionary[int, Sites] = weakref.WeakValueDictionary()


class Sites(tracing.HasCoordinates):
    """The `indices` of every tensor that shares them."""

    def __init__(self, indices: torch.Tensor | None = None, grid: Grid | None = None) -> None:
        self._indices, self._grid = indices, grid
        self._seen: int | torch.Tensor = -1  # The version of `indices` that `grid` stands for.
        # Shortcuts for `grid`: its extent, and the window and map of each submanifold layer.
        self._extent: tuple[list[int], int] | None = None
        self.submanifold_maps: dict[Cells, tuple[Any, Any]] = {}

    @property
    def _is_live(self) -> bool:
        return self._grid is None or sites_of(self._grid.key).is_live

    @property
    def indices(self) -> torch.Tensor:
        return self._first_indices() if self._indices is None else self._indices

    @tracing.untraced_if_live
    def _first_indices(self) -> torch.Tensor:
        assert self._grid is not None
        if is_dynamo_compiling():  # Making the plan has shown that nothing writes to them.
            return self._grid.indices()
        with torch.inference_mode(False):
            indices = self._grid.indices()
        if not is_unfilled(indices):
            self._indices = indices
            self._remember(indices)
        return indices

    def _remember(self, indices: torch.Tensor) -> None:
        # An inference tensor does not count its changes, so its values are compared instead.
        self._seen = indices.clone() if indices.is_inference() else indices._version
        _owners[id(indices)] = self

    def holds(self, grid: Grid | None) -> bool:
        """Whether the indices are still those of `grid`."""
        indices, seen = self._indices, self._seen
        if grid is None or grid is not self._grid:
            return False
        if indices is None:
            return True
        return seen == indices._version if isinstance(seen, int) else torch.equal(seen, indices)

    def grid(self, shape: Any, batch_size: int) -> Grid:
        grid = self._grid
        if grid is not None:
            if self._extent is None:
                self._extent = list(grid.shape), grid.key.batch_size
            if self._extent == (list(shape), batch_size) and self.holds(grid):
                return grid
            sites_of(grid.key).live()  # A plan cannot follow a change to its indices or shape.
        return self._new_grid(tuple(shape), batch_size)

    @tracing.untraced
    def _new_grid(self, shape: Cells, batch_size: int) -> Grid:
        indices = self.indices
        owner = _owners.get(id(indices))
        grid = None if owner is None or owner is self else owner._grid
        if not (
            grid
            and not recording.is_recording()
            and (grid.shape, grid.key.batch_size) == (shape, batch_size)
            and grid.key.device == indices.device
            and torch.equal(grid.indices().to(indices.dtype), indices)
        ):
            with torch.inference_mode(False):
                grid = new_grid(indices, shape, batch_size)
        self._grid, self._extent, self.submanifold_maps = grid, None, {}
        self._remember(indices)
        return grid

    def __reduce__(self) -> tuple[Any, ...]:
        return Sites, (self.indices,)


def sites_for(indices: torch.Tensor) -> Sites:
    """Inside a planned model, the indices of one tensor give another the same planned sites."""
    owner = None if is_dynamo_compiling() else _owners.get(id(indices))
    if owner is not None and not owner._is_live and owner._indices is indices:
        return owner
    return Sites(indices)
