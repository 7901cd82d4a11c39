"""From a scan to the network's input, as `_outline.py`, `_features.py` and `_version1.py` do it.

Points are float64 [3, N]. An attribute is float32 [N], and all NaN if the scan lacks it.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...deploy._onnx.graph import DOUBLE, FLOAT, INT64, Graph, Value
from .. import _outline, _relief, _version1
from .._task import RETURNS, SPACINGS_PER_VOXEL, Task
from .rasters import MAX_CELLS, Raster, padded, sliding
from .relief import heights


def _outline_and_density(g: Graph, xyz: Value, task: Task) -> tuple[Value, Value]:
    cell, z = task.voxel_size * _relief.COARSE_CELL / 2, xyz[2]
    raster = Raster.around(g, g.Floor(xyz.part(0, 2) / cell), 4 * MAX_CELLS)
    counts = raster.sum(g.full([z.size()], 1, INT64))
    filled, rows = g.nonzero(counts > 0), g.Range(0, z.size(), 1).to(DOUBLE)
    first = raster.least(g.Where(z.equals(raster.at_points(raster.least(z))), rows, np.inf))
    outline, density = g.Gather(xyz, first.reshape(-1).pick(filled).to(INT64), axis=1), None
    for side in [cell * span for span in reversed(_outline.DENSITY_SPANS)]:
        squares = Raster.around(g, g.Floor(outline.part(0, 2) / side), 4 * MAX_CELLS)
        totals = squares.sum(counts.pick(filled))
        totals, _ = g.sort(totals.pick(g.nonzero(totals > 0)))
        median = totals[(totals.size() - 1) / 2]
        found = median.to(DOUBLE) / side**2
        density = (
            found if density is None else g.Where(median >= _outline.TELLING_COUNT, found, density)
        )
    assert density is not None
    return outline, density


def _standardized(g: Graph, values: Value, mean: float, deviation: float) -> Value:
    return g.Clip(g.Where(g.IsNaN(values), 0, (values - mean) / deviation), -5, 5)


def _range(g: Graph, values: Value) -> tuple[Value, Value]:
    """The least and the largest finite value."""
    is_finite = g.Abs(values) < np.inf
    least = g.ReduceMin(g.Where(is_finite, values, np.inf))
    return least, g.ReduceMax(g.Where(is_finite, values, -np.inf))


def _attribute_features(g: Graph, attributes: Mapping[str, Value], task: Task) -> list[Value]:
    """An attribute that never varies counts as missing."""
    features = []
    if task.uses_returns:
        number, total = (attributes[name] for name in RETURNS)
        are_known = (_range(g, total)[1] > 1) & (_range(g, number)[0] < np.inf)
        flags = total > 0, total > 1, (number < total) & (number > 0)
        features += [(flag & are_known).to(FLOAT) for flag in flags]
    for name, usual in task.inputs.items():
        least, most = _range(g, attributes[name])
        varies = g.Expand((least < most).to(FLOAT), g.Shape(attributes[name]))
        features += [_standardized(g, attributes[name], *usual) * varies, varies]
    return features


def _version1_features(
    g: Graph, positions: Value, attributes: Mapping[str, Value], task: Task
) -> list[Value]:
    z = positions[2]
    features = [(z - g.Floor(z) - 0.5).to(FLOAT)]
    for size in _version1.CELL_SIZES:
        raster = Raster.around(g, g.Floor(g.Floor(positions.part(0, 2)) / size))
        lowest = sliding(g, "Min", padded(g, raster.least(z), 1, np.inf), 1)
        features.append(g.Log(1 + 4 * (z - raster.at_points(lowest)).to(FLOAT)) / 2 - 1)
    return features + [_standardized(g, attributes[n], *usual) for n, usual in task.inputs.items()]


def network_input(
    g: Graph, xyz: Value, attributes: Mapping[str, Value], task: Task
) -> tuple[Value, Value]:
    """float32 features [C, N], and the points in voxels."""
    if task.network == _version1.NETWORK:
        positions = xyz / task.voxel_size
        return g.stack(_version1_features(g, positions, attributes, task)), positions
    outline, density = _outline_and_density(g, xyz, task)
    voxel = g.Min(g.Max(SPACINGS_PER_VOXEL / g.Sqrt(density), task.voxel_size), task.max_voxel_size)
    positions, coarseness = xyz / voxel, voxel / task.voxel_size
    above = heights(g, positions, outline / voxel, _relief.COARSE_CELL / coarseness)
    compressed = g.Min(g.Log(1 + g.Abs(above) * (6 * coarseness).to(FLOAT)), 7) * 0.4
    features = [
        compressed * g.Sign(above),
        (3 * (positions - g.Floor(positions) - 0.5)).to(FLOAT),
        g.Expand(g.Log(coarseness).to(FLOAT), g.sizes(1, xyz.size(1))),
        *[feature.unsqueeze(0) for feature in _attribute_features(g, attributes, task)],
    ]
    return g.Concat(*features, axis=0), positions
