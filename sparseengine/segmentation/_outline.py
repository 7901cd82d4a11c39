"""The outline of a scan: its lowest points on a coarse grid, and its density."""

from __future__ import annotations

import collections
from pathlib import Path

import numpy as np

from ._blocks import Blocks
from ._relief import COARSE_CELL, COARSE_REACH

_LOW = np.dtype([("xyz", "f8", 3), ("count", "i8")])
_CELLS_PER_BLOCK = 256
# Density is counted in the smallest of these squares, in cells, that tends to hold enough points.
DENSITY_SPANS, TELLING_COUNT = (2, 8, 64), 4


def _by_cell(xyz: np.ndarray, cell: float) -> tuple[np.ndarray, np.ndarray]:
    """An order of the points that groups them by cell, and where each group starts."""
    x, y = np.floor(xyz[:, :2] / cell).T
    order = np.lexsort((x, y))
    x, y = x[order], y[order]
    return order, np.flatnonzero(np.r_[True, (x[1:] != x[:-1]) | (y[1:] != y[:-1])])


def _lowest(xyz: np.ndarray, counts: np.ndarray, cell: float) -> np.ndarray:
    order, starts = _by_cell(xyz, cell)
    z = xyz[order, 2]
    least = np.repeat(np.minimum.reduceat(z, starts), np.diff(starts, append=len(z)))
    lowest = np.flatnonzero(z == least)
    records = np.empty(len(starts), _LOW)
    records["xyz"] = xyz[order[lowest[np.searchsorted(lowest, starts)]]]
    records["count"] = np.add.reduceat(counts[order], starts)
    return records


class Outline:
    """Built chunk by chunk, in files named after `stem`; `unit` is the model's smallest voxel.

    It lets a tile see the terrain far beyond its halo, at a small share of the points.
    """

    def __init__(self, stem: Path, unit: float) -> None:
        self._cell, self.reach = unit * COARSE_CELL / 2, unit * COARSE_REACH
        self._pending, self._merged = (
            Blocks(stem.with_suffix(suffix), _LOW, self._cell * _CELLS_PER_BLOCK)
            for suffix in (".chunks", ".lowest")
        )
        self.density = 0.0

    def add(self, xyz: np.ndarray, counted: bool = True) -> None:
        """Points that are not `counted` give context, but have no say in the density."""
        if len(xyz):
            self._pending.add(_lowest(xyz, np.full(len(xyz), int(counted)), self._cell))

    def finish(self) -> None:
        """Merge the chunks, and take the median density of the squares that hold points."""
        tallies = {self._cell * span: collections.Counter[int]() for span in DENSITY_SPANS}
        self._merged.clear()
        for square in self._pending.squares():
            merged = _lowest(square["xyz"], square["count"], self._cell)
            self._merged.add(merged)
            for side, tally in tallies.items():
                order, starts = _by_cell(merged["xyz"], side)
                tally.update(np.add.reduceat(merged["count"][order], starts).tolist())
        for side, tally in tallies.items():
            counts = sorted(tally.keys() - {0}) or [0]
            ranks = np.cumsum([tally[count] for count in counts])
            median = counts[np.searchsorted(ranks, ranks[-1] / 2)]
            self.density = median / side**2
            if median >= TELLING_COUNT:
                break

    @property
    def area(self) -> float:
        """That of the cells with points."""
        return len(self._merged) * self._cell**2

    def around(self, low: np.ndarray, high: np.ndarray, every: int = 1) -> np.ndarray:
        """[M, 3]: the lowest points that bear on the area from `low` to `high`."""
        return self._merged.within(low - self.reach, high + self.reach, every)["xyz"]
