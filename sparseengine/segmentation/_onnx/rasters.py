"""Points on a grid, and the morphology of `_relief.py`. Empty cells are infinite."""

from __future__ import annotations

import numpy as np

from ...deploy._onnx.graph import INT64, Graph, Value

MAX_CELLS = 2**24


class Raster:
    """Points at whole float64 `cells` [2, N], on a grid of `sizes` [2] that starts at cell 0."""

    def __init__(self, g: Graph, cells: Value, sizes: Value, limit: int = MAX_CELLS) -> None:
        message = f"one run covers at most {MAX_CELLS:,} voxels seen from above; cut the scan up"
        self.shape = g.require(sizes, sizes[0] * sizes[1] <= limit, message).to(INT64).unbind(2)
        self._g, self.size = g, self.shape[0] * self.shape[1]
        self.index = cells[0].to(INT64) * self.shape[1] + cells[1].to(INT64)

    @classmethod
    def around(cls, g: Graph, cells: Value, limit: int = MAX_CELLS) -> Raster:
        cells = cells - g.ReduceMin(cells, [1])
        return cls(g, cells, g.ReduceMax(cells, [1], keepdims=0) + 1, limit)

    def _scatter(self, values: Value, reduction: str, start: float) -> Value:
        empty = self._g.full([self.size], start, values.dtype)
        return self._g.ScatterElements(empty, self.index, values, reduction=reduction)

    def sum(self, values: Value) -> Value:
        """For each cell, as a list."""
        return self._scatter(values, "add", 0)

    def least(self, values: Value) -> Value:
        """[X, Y]"""
        return self._scatter(values, "min", np.inf).reshape(*self.shape)

    def at_points(self, raster: Value) -> Value:
        return raster.reshape(-1).pick(self.index)


def padded(g: Graph, raster: Value, margin: int, value: float) -> Value:
    return g.Pad(raster, [margin] * 4, g.constant(value, raster.dtype), [-2, -1])


def sliding(g: Graph, operator: str, raster: Value, radius: int) -> Value:
    for axis in range(2):
        width = 1
        while (step := min(width, 2 * radius + 1 - width)) > 0:
            raster = g.node(operator, raster.part(step, axis=axis), raster.part(0, -step, axis))
            width += step
    return raster


def opening(g: Graph, lowest: Value, radius: int, confined: bool = False) -> Value:
    eroded = sliding(
        g, "Min", padded(g, lowest, radius if confined else 2 * radius, np.inf), radius
    )
    eroded = g.Where((lowest if confined else eroded) < np.inf, eroded, -np.inf)
    return sliding(g, "Max", padded(g, eroded, radius, -np.inf) if confined else eroded, radius)


def without_pits(g: Graph, lowest: Value) -> Value:
    around, ends = padded(g, lowest, 1, np.inf), (-2, -1, 2**62)
    first = second = g.constant(np.inf, lowest.dtype)
    for i, j in sorted(set(np.ndindex(3, 3)) - {(1, 1)}):
        neighbour = g.Slice(around, [i, j], [ends[i], ends[j]])
        first, second = g.Min(first, neighbour), g.Min(second, g.Max(first, neighbour))
    return g.Where(second < np.inf, g.Max(lowest, second), lowest)
