"""Reference surfaces under the points, from which heights are measured.

Most are morphological openings of the lowest points: what is left when everything narrower than a
window is shaved off. Unlike the lowest point nearby, an opening follows a slope.
"""

from __future__ import annotations

import numpy as np

COARSE_CELL = 8  # in the model's smallest voxels
FINE_RADII, FILLED_RADII = (1, 3), (2, 6)  # voxels
COARSE_RADII, CONFINED_RADII = (2, 4, 8, 16), (3, 8)  # coarse cells
COARSE_REACH = COARSE_CELL * (2 * max(COARSE_RADII) + 3)
SURFACES = 2 + len(FINE_RADII + FILLED_RADII + COARSE_RADII + CONFINED_RADII)
# How far above the surface before, in voxels, a point is still trusted by each plane; and below it.
PLANE_TOLERANCES, TOLERANCE_BELOW = (0.5, 0.15), 0.7
PLANES = len(PLANE_TOLERANCES)
DAMPING = 0.02  # keeps a plane through one or two points level

_EMPTY = np.inf


def _sliding(reduce: np.ufunc, raster: np.ndarray, radius: int) -> np.ndarray:
    """The minimum or maximum in each square window that fits, in a few doubling steps."""
    for _ in range(2):
        width = 1
        while (step := min(width, 2 * radius + 1 - width)) > 0:
            raster, width = reduce(raster[step:], raster[:-step]), width + step
        raster = raster.T
    return raster


def _padded(raster: np.ndarray, margin: int, value: float) -> np.ndarray:
    *leading, rows, columns = raster.shape
    padded = np.full((*leading, rows + 2 * margin, columns + 2 * margin), value, raster.dtype)
    padded[..., margin:-margin, margin:-margin] = raster
    return padded


def _opening(lowest: np.ndarray, radius: int, confined: bool = False) -> np.ndarray:
    """Windows that hang over the scan's edge keep a slope there, but also a building in a corner.

    `confined` ones are centred on points, and do the opposite.
    """
    if confined:
        eroded = _sliding(np.minimum, _padded(lowest, radius, _EMPTY), radius)
        eroded = _padded(np.where(lowest < _EMPTY, eroded, -_EMPTY), radius, -_EMPTY)
    else:
        eroded = _sliding(np.minimum, _padded(lowest, 2 * radius, _EMPTY), radius)
        eroded[eroded == _EMPTY] = -_EMPTY
    return _sliding(np.maximum, eroded, radius)


def _without_pits(lowest: np.ndarray) -> np.ndarray:
    """Raise each cell to its second lowest neighbour, which fills holes but leaves streets.

    One low outlier would otherwise drag down the openings all around it.
    """
    padded, (rows, columns) = _padded(lowest, 1, _EMPTY), lowest.shape
    first = second = np.full_like(lowest, _EMPTY)
    for i, j in set(np.ndindex(3, 3)) - {(1, 1)}:
        neighbour = padded[i : i + rows, j : j + columns]
        second = np.minimum(second, np.maximum(first, neighbour))
        first = np.minimum(first, neighbour)
    return np.where(second < _EMPTY, np.maximum(lowest, second), lowest)


def _least(index: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    raster = np.full(shape[0] * shape[1], _EMPTY, np.float32)
    np.minimum.at(raster, index, values)
    return raster.reshape(shape)


def _fit_planes(spots: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[3, X, Y]: each cell's weighted plane through 5 x 5 `spots`, as height, and slope in x and y.

    `spots` is float64 [3, X, Y], in cells from the raster's corner, and so is the plane's height.
    """
    x, y, z = spots
    sums = _padded(
        weights * np.stack([x * 0 + 1, x, y, z, x * x, x * y, y * y, x * z, y * z]), 2, 0
    )
    for _ in range(2):
        sums = sums[:, 2:] + sums[:, 1:-1] + sums[:, :-2]
        sums = sums[:, :, 2:] + sums[:, :, 1:-1] + sums[:, :, :-2]
    x, y, z, xx, xy, yy, xz, yz = sums[1:] / (sums[0] + 1e-30)
    xx, xy, yy = xx - x * x + DAMPING, xy - x * y, yy - y * y + DAMPING
    xz, yz, determinant = xz - x * z, yz - y * z, xx * yy - xy * xy
    along_x, along_y = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
    return np.stack([z - along_x * x - along_y * y, along_x, along_y])


def _ground_planes(spots: np.ndarray, is_filled: np.ndarray, start: np.ndarray) -> list[np.ndarray]:
    """Planes through the cells' lowest points, each trusting those close to the surface before."""
    planes, above = [], np.where(is_filled, spots[2] - start, 0)
    for tolerance in PLANE_TOLERANCES:
        weights = (
            is_filled / (1 + (above / np.where(above > 0, tolerance, TOLERANCE_BELOW)) ** 2) ** 2
        )
        planes.append(plane := _fit_planes(spots, weights))
        above = spots[2] - plane[0] - plane[1] * spots[0] - plane[2] * spots[1]
    return planes


def _coarse_surfaces(
    outline: np.ndarray, corner: np.ndarray, shape: tuple[int, int], cell: float
) -> list[np.ndarray]:
    """Wide openings of `outline`, on the raster of `shape` at `corner`. All is in voxels."""
    first = np.floor(corner / cell) - COARSE_REACH // COARSE_CELL
    size = (np.floor((corner + shape) / cell) + COARSE_REACH // COARSE_CELL - first + 1).astype(int)
    i, j = (np.floor(outline[:, axis] / cell) - first[axis] for axis in range(2))
    inside = (i >= 0) & (i < size[0]) & (j >= 0) & (j < size[1])
    index, z = (i * size[1] + j)[inside].astype(np.intp), outline[:, 2][inside].astype(np.float32)
    lowest = _least(index, z, tuple(size))
    # The second lowest, where there are enough, is rarely an outlier.
    higher = z > lowest.ravel()[index]
    enough = np.bincount(index[higher], minlength=lowest.size).reshape(size) >= 2
    lowest = _without_pits(np.where(enough, _least(index[higher], z[higher], tuple(size)), lowest))
    openings = [_opening(lowest, radius) for radius in COARSE_RADII]
    openings += [_opening(lowest, radius, confined=True) for radius in CONFINED_RADII]
    surfaces = np.stack(openings)
    for axis in range(2):  # bilinear, one axis at a time
        places = (corner[axis] + np.arange(shape[axis]) + 0.5) / cell - first[axis] - 0.5
        left, share = places.astype(int), (places % 1).astype(np.float32)[:, None]
        surfaces = (surfaces[:, left] * (1 - share) + surfaces[:, left + 1] * share).swapaxes(1, 2)
    return list(surfaces)


def heights(positions: np.ndarray, outline: np.ndarray, coarse_cell: float) -> np.ndarray:
    """float32 [N, SURFACES + PLANES]: how far each position lies above each surface, or NaN.

    `positions` [N, 3], `outline` [M, 3] and `coarse_cell` are in voxels, and so is the result.
    """
    corner = np.floor([positions[:, 0].min(), positions[:, 1].min()])
    level = np.floor(np.median(positions[:: 1 + len(positions) // 100, 2]))  # for float32
    x, y, z = (positions[:, axis] - start for axis, start in enumerate([*corner, level]))
    i, j = x.astype(np.intp), y.astype(np.intp)
    shape = (int(i.max()) + 1, int(j.max()) + 1)
    index, z32 = i * shape[1] + j, z.astype(np.float32)
    lowest = _least(index, z32, shape)
    rows = np.flatnonzero(z32 == lowest.ravel()[index])
    spots = np.zeros((3, lowest.size))
    spots[:, index[rows]] = x[rows], y[rows], z[rows]

    with np.errstate(invalid="ignore"):  # empty cells are infinite
        filled = _without_pits(lowest)
        surfaces = [_opening(filled, radius) for radius in FILLED_RADII]
        planes = _ground_planes(spots.reshape(3, *shape), lowest < _EMPTY, surfaces[0])
        surfaces += [
            lowest,
            -_sliding(np.minimum, _padded(_least(index, -z32, shape), 1, _EMPTY), 1),
        ]
        surfaces += [_opening(lowest, radius) for radius in FINE_RADII]
        surfaces += _coarse_surfaces(outline - [0, 0, level], corner, shape, coarse_cell)
        table = np.zeros((lowest.size, SURFACES + PLANES), np.float32)
        table[:, :SURFACES] = np.stack(surfaces).reshape(SURFACES, -1).T
        table[~np.isfinite(table)] = np.nan
    above = table.take(index, axis=0)
    for column, plane in enumerate(planes, SURFACES):
        base, along_x, along_y = (values.take(index) for values in plane.reshape(3, -1))
        above[:, column] = base + along_x * x + along_y * y
    return np.subtract(z32[:, None], above, out=above)
