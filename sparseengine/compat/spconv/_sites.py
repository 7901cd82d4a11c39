"""Keeps an `indices` tensor, which programs may change, in step with a native coordinate set.

A strided layer's set stays in units of the finest grid, where the native manager caches it. Its
renumbered indices are computed only if someone reads them.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch

from ..._arguments import INT32_MAX, MAX_BATCH_SIZE, int32_coordinates, integer, per_axis
from ..._backends.maps import RowMap
from ..._frame import Cells, Frame
from ..._traced.breaks import untraced
from ...functional._reduce import move_rows
from ...functional._voxelization import merge_rows
from ...key import CoordinateKey
from ...manager import CoordinateManager, scaled


class Grid(NamedTuple):
    """Distinct sites bounded by `shape`. With repeated indices, also the maps from insertion."""

    key: CoordinateKey
    shape: Cells
    first: torch.Tensor | None = None
    inverse: torch.Tensor | None = None

    @property
    def rows(self) -> int:
        return len(self.key if self.inverse is None else self.inverse)

    def cells(self) -> torch.Tensor:
        """int32 [sites, 1 + D], a new tensor."""
        sites, stride = self.key._coordinates, self.key.stride
        return sites.clone() if max(stride) == 1 else sites // sites.new_tensor((1, *stride))

    def indices(self) -> torch.Tensor:
        return self.cells() if self.inverse is None else self.cells()[self.inverse]

    def merge(self, features: torch.Tensor, reduce: str) -> torch.Tensor:
        """From one row per index to one per site."""
        return merge_rows(features, self.first, self.inverse, reduce)

    def spread(self, features: torch.Tensor) -> torch.Tensor:
        """From one row per site to one per index."""
        if self.inverse is None:
            return features
        return move_rows(features, RowMap(self.inverse, None, len(self.key), self.rows))

    def at_stride(self, stride: Cells) -> Grid:
        """The same cells in the same order, `stride` apart."""
        upper = scaled(self.shape, stride)
        if max(upper) > INT32_MAX + 1:
            raise ValueError(f"a spatial shape of {list(upper)} exceeds the int32 range")
        cells = self.cells()
        frame = Frame(stride, self.key.batch_size, ((0,) * len(stride), upper))
        key = self.key.manager._insert(cells * cells.new_tensor((1, *stride)), frame)[0]
        return self._replace(key=key)


def new_grid(indices: torch.Tensor, shape: Any, batch_size: int) -> Grid:
    rows = int32_coordinates(indices)
    ndim = rows.shape[1] - 1
    upper = per_axis(shape, ndim, "spatial_shape", 0, INT32_MAX)
    size = integer(batch_size, "batch_size", 0, MAX_BATCH_SIZE)
    try:
        key, *maps = CoordinateManager()._insert(
            rows, Frame((1,) * ndim, size, ((0,) * ndim, upper))
        )
    except ValueError as error:
        raise ValueError(
            f"indices must lie inside batch_size={size} and spatial_shape={list(upper)}: {error}"
        ) from None
    return Grid(key, upper, *maps)


# By id(indices), for programs that build a second tensor on the indices of the first.
_owners: weakref.WeakValueDictionary[int, Sites] = weakref.WeakValueDictionary()


class Sites:
    """The `indices` of every tensor that shares them."""

    def __init__(self, indices: torch.Tensor | None = None, grid: Grid | None = None) -> None:
        self._indices, self._grid = indices, grid
        self._seen: int | torch.Tensor = -1  # The version of `indices` that `grid` stands for.

    @property
    def indices(self) -> torch.Tensor:
        return self._first_indices() if self._indices is None else self._indices

    @untraced
    def _first_indices(self) -> torch.Tensor:
        assert self._grid is not None
        with torch.inference_mode(False):
            self._indices = self._grid.indices()
        self._remember(self._indices)
        return self._indices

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
        wanted = tuple(shape), batch_size
        grid = self._grid
        if grid and (grid.shape, grid.key.batch_size) == wanted and self.holds(grid):
            return grid
        indices = self.indices
        owner = _owners.get(id(indices))
        grid = None if owner is None or owner is self else owner._grid
        if not (
            grid
            and (grid.shape, grid.key.batch_size) == wanted
            and grid.key.device == indices.device
            and torch.equal(grid.indices().to(indices.dtype), indices)
        ):
            with torch.inference_mode(False):
                grid = new_grid(indices, shape, batch_size)
        self._grid = grid
        self._remember(indices)
        return grid

    def __reduce__(self) -> tuple[Any, ...]:
        return Sites, (self.indices,)
