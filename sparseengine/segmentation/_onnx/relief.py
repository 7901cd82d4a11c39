"""`_relief.heights`, step for step. Positions are float64 [3, N], in voxels."""

from __future__ import annotations

import numpy as np

from ...deploy._onnx.graph import DOUBLE, FLOAT, INT64, Graph, Value
from .. import _relief
from .rasters import Raster, opening, padded, sliding, without_pits


def _fit_planes(g: Graph, spots: list[Value], weights: Value) -> list[Value]:
    def window_sum(values: Value) -> Value:
        sums = padded(g, values, 2, 0)
        for axis in 0, 1, 0, 1:
            sums = sums.part(2, axis=axis) + sums.part(1, -1, axis) + sums.part(0, -2, axis)
        return sums

    (x, y, z), total = spots, window_sum(weights) + 1e-30
    terms = x, y, z, x * x, x * y, y * y, x * z, y * z
    x, y, z, xx, xy, yy, xz, yz = (window_sum(weights * term) / total for term in terms)
    xx, xy, yy = xx - x * x + _relief.DAMPING, xy - x * y, yy - y * y + _relief.DAMPING
    xz, yz, determinant = xz - x * z, yz - y * z, xx * yy - xy * xy
    along_x, along_y = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
    return [z - along_x * x - along_y * y, along_x, along_y]


def _ground_planes(
    g: Graph, spots: list[Value], is_filled: Value, start: Value
) -> list[list[Value]]:
    planes, above = [], g.Where(is_filled, spots[2] - start.to(DOUBLE), 0)
    for tolerance in _relief.PLANE_TOLERANCES:
        misfit = g.Where(above > 0, above / tolerance, above / _relief.TOLERANCE_BELOW)
        doubt = 1 + misfit * misfit
        planes.append(plane := _fit_planes(g, spots, is_filled.to(DOUBLE) / (doubt * doubt)))
        above = spots[2] - plane[0] - plane[1] * spots[0] - plane[2] * spots[1]
    return planes


def _coarse_surfaces(
    g: Graph, outline: Value, level: Value, corner: Value, shape: list[Value], cell: Value
) -> Value:
    """[surfaces, X, Y]"""
    margin = _relief.COARSE_REACH // _relief.COARSE_CELL
    first = g.Floor(corner / cell) - margin
    sizes = g.Floor((corner + g.sizes(*shape).to(DOUBLE)) / cell) + margin - first + 1
    raster = Raster(g, g.Floor(outline.part(0, 2) / cell) - first.unsqueeze(1), sizes)
    z = (outline[2] - level).to(FLOAT)
    lowest = raster.least(z)
    is_higher = z > raster.at_points(lowest)
    has_enough = raster.sum(is_higher.to(INT64)).reshape(*raster.shape) >= 2
    second = raster.least(g.Where(is_higher, z, np.inf))
    lowest = without_pits(g, g.Where(has_enough, second, lowest))
    openings = [opening(g, lowest, radius) for radius in _relief.COARSE_RADII]
    surfaces = g.stack(openings + [opening(g, lowest, r, True) for r in _relief.CONFINED_RADII])
    for axis in range(2):
        steps = g.Range(0, shape[axis], 1).to(DOUBLE)
        places = (corner[axis] + steps + 0.5) / cell - first[axis] - 0.5
        left, share = places.to(INT64), (places - g.Floor(places)).to(FLOAT).unsqueeze(1)
        near, far = (g.Gather(surfaces, side, axis=1) for side in (left, left + 1))
        surfaces = g.Transpose(near * (1 - share) + far * share, perm=[0, 2, 1])
    return surfaces


def _level(g: Graph, z: Value) -> Value:
    sample, _ = g.sort(g.Slice(z, [0], g.Shape(z), [0], g.sizes(1 + z.size() / 100)))
    return g.Floor((sample[(sample.size() - 1) / 2] + sample[sample.size() / 2]) / 2)


def heights(g: Graph, positions: Value, outline: Value, coarse_cell: Value) -> Value:
    """float32 [SURFACES + PLANES, N], with 0 where there is no surface."""
    corner = g.Floor(g.ReduceMin(positions.part(0, 2), [1], keepdims=0))
    level = _level(g, positions[2])
    x, y, z = (positions[axis] - start for axis, start in enumerate([*corner.unbind(2), level]))
    raster, z32 = Raster.around(g, g.Floor(g.stack([x, y]))), z.to(FLOAT)
    lowest = raster.least(z32)
    is_filled = lowest < np.inf
    # The last of a cell's lowest points stands for it.
    rows = g.Range(0, z.size(), 1).to(DOUBLE)
    last = raster.least(g.Where(z32.equals(raster.at_points(lowest)), -rows, 0))
    chosen = g.Where(is_filled, -last, 0).to(INT64).reshape(-1)
    spots = [g.Where(is_filled, axis.pick(chosen).reshape(*raster.shape), 0) for axis in (x, y, z)]

    filled = without_pits(g, lowest)
    surfaces = [opening(g, filled, radius) for radius in _relief.FILLED_RADII]
    planes = _ground_planes(g, spots, is_filled, surfaces[0])
    surfaces += [lowest, -sliding(g, "Min", padded(g, raster.least(-z32), 1, np.inf), 1)]
    surfaces += [opening(g, lowest, radius) for radius in _relief.FINE_RADII]
    coarse = _coarse_surfaces(g, outline, level, corner, raster.shape, coarse_cell)
    surfaces += coarse.unbind(_relief.SURFACES - len(surfaces))
    under = [raster.at_points(surface) for surface in surfaces]
    for plane in planes:
        base, along_x, along_y = map(raster.at_points, plane)
        under.append((base + along_x * x + along_y * y).to(FLOAT))
    above = z32 - g.stack(under)
    return g.Where(g.Abs(above) < np.inf, above, 0)
