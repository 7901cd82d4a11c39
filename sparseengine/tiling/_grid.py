"""Square tiles in x and y, on the voxel grid that starts at the coordinates' zero."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator

import numpy as np

__all__ = ["TileGrid", "TileKey"]

TileKey = tuple[int, int]


class TileGrid:
    """Tile size and halo are in voxels, rounded up so that no cell of `stride` voxels is split."""

    def __init__(self, voxel_size: float, stride: int, halo: int, tile_size: int) -> None:
        if not (np.ndim(voxel_size) == 0 and 0 < voxel_size < math.inf):
            raise ValueError(f"voxel_size must be a positive number, got {voxel_size!r}")
        limits = {"stride": (stride, 1), "halo": (halo, 0), "tile_size": (tile_size, 1)}
        for name, (value, least) in limits.items():
            if not isinstance(value, numbers.Integral) or value < least:
                raise ValueError(f"{name} is a whole number of voxels from {least}, got {value!r}")
        self.voxel_size, self._stride = voxel_size, stride
        self.halo = -(-halo // stride) * stride
        self.size = -(-tile_size // stride) * stride

    def halved(self) -> TileGrid | None:
        """The grid of tiles half as wide, unless they would be nearly all halo."""
        finer = TileGrid(self.voxel_size, self._stride, self.halo, -(-self.size // 2))
        return finer if 2 * self.halo <= finer.size < self.size else None

    def split(self, xyz: np.ndarray) -> Iterator[tuple[TileKey, np.ndarray, np.ndarray]]:
        """Each tile that sees a point: its rows in order, and which are its own, not its halo."""
        voxels = np.floor(xyz[:, :2] / self.voxel_size)
        if not np.all(np.abs(voxels) < 2**53):
            raise ValueError("tiling needs finite coordinates within 2^53 voxels of zero")
        voxels = voxels.astype(np.int64)
        for x, column in self._strips(voxels[:, 0]):
            for y, within in self._strips(voxels[column, 1]):
                rows = column[within]
                tiles = voxels[rows] // self.size
                yield (x, y), rows, (tiles[:, 0] == x) & (tiles[:, 1] == y)

    def _strips(self, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Along one axis, each strip that sees a position, and the rows that it sees."""
        order = np.argsort(positions, kind="stable")
        ordered = positions[order]
        owners = np.unique(ordered // self.size).tolist()
        reach = -(-self.halo // self.size)
        near = (range(owner - reach, owner + reach + 1) for owner in owners)
        for strip in sorted(set(itertools.chain.from_iterable(near))):
            bounds = (strip * self.size - self.halo, (strip + 1) * self.size + self.halo)
            start, stop = np.searchsorted(ordered, bounds)
            if start < stop:
                yield strip, np.sort(order[start:stop])
