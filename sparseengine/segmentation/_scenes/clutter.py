"""What stands between the buildings of a made-up scene: vehicles, fences, poles and plants."""

from __future__ import annotations

import numpy as np

from .._codes import OTHER
from .rays import CROWN, SOLID
from .terrain import Surface, log_uniform, patches


class Clutter:
    """Scatters things within `reach` of the origin, where `is_free` allows."""

    def __init__(
        self, rng: np.random.Generator, ground: Surface, is_free: Surface, reach: float
    ) -> None:
        self._rng, self._ground, self._is_free, self._reach = rng, ground, is_free, reach

    def _spots(self, per_hectare: float, clustering: float = 0.0) -> np.ndarray:
        rng = self._rng
        count = rng.poisson(per_hectare * (2 * self._reach) ** 2 / 1e4)
        xy = rng.uniform(-self._reach, self._reach, (count, 2))
        appeal = patches(rng, log_uniform(rng, 15, 90))(xy)
        return xy[rng.normal(0, 1, count) + clustering * appeal > -0.5]

    def _rows(
        self, per_hectare: float, gap: float, longest: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Free spots in straight rows, the direction of each, and the number of its row."""
        starts = self._spots(per_hectare)
        row = np.repeat(np.arange(len(starts)), self._rng.integers(1, longest + 1, len(starts)))
        angles = self._rng.uniform(0, 2 * np.pi, len(starts))[row]
        along = gap * (np.arange(len(row)) - np.searchsorted(row, row))
        xy = starts[row] + along[:, None] * np.c_[np.cos(angles), np.sin(angles)]
        free = self._is_free(xy)
        return xy[free], angles[free], row[free]

    def _solids(
        self, xy: np.ndarray, angles: np.ndarray, sizes: np.ndarray, **shape: float
    ) -> np.ndarray:
        solids = np.zeros(len(xy), SOLID)
        solids["x"], solids["y"], solids["angle"] = *xy.T, angles
        solids["length"], solids["width"], level = sizes[:, 0], sizes[:, 1], self._ground(xy)
        solids["bottom"], solids["top"] = level, level + sizes[:, 2]
        solids["opacity"], solids["code"] = 1, OTHER
        for name, value in shape.items():
            solids[name] = value
        return solids

    def objects(self, amount: float) -> np.ndarray:
        rng, made = self._rng, []
        for gap, turn in ((5.6, 0), (2.6, np.pi / 2)):  # parked in line, and side by side
            xy, angles, _ = self._rows(7 * amount, gap, 7)
            sizes = rng.uniform([3.7, 1.65, 0.75], [4.9, 1.9, 1.05], (len(xy), 3))
            made.append(self._solids(xy, angles + turn, sizes, pitch=0.15, hip=0.3))
            xy = xy - 0.35 * np.c_[np.cos(angles + turn), np.sin(angles + turn)]
            cabins = sizes * [0.58, 0.88, 1] + [0, 0, 0.5]
            made.append(self._solids(xy, angles + turn, cabins, pitch=0.12, hip=0.15))
        for per_hectare, least, most in (
            (3, [4.8, 1.9, 1.8], [7, 2.3, 2.8]),  # vans
            (0.5, [8, 2.4, 2.8], [18, 2.8, 4]),  # lorries and wagons
            (25, [0.4, 0.4, 0.5], [2.2, 1.1, 1.5]),  # bins and benches
            (12, [0.2, 0.15, 2.5], [0.7, 0.3, 10]),  # poles
        ):
            xy, angles, _ = self._rows(per_hectare * amount, most[0] + 2, 2)
            made.append(self._solids(xy, angles, rng.uniform(least, most, (len(xy), 3))))
        xy, angles, row = self._rows(7 * amount, 3, 12)  # walls and fences
        sizes = rng.uniform([3, 0.08, 0.8], [3, 0.35, 2.3], (row.max(initial=0) + 1, 3))[row]
        made.append(self._solids(xy, angles, sizes, opacity=rng.uniform(0.4, 1)))
        return np.concatenate(made)

    def _crowns(
        self, xy: np.ndarray, radii: np.ndarray, tops: np.ndarray, depths: np.ndarray, path: float
    ) -> np.ndarray:
        crowns = np.zeros(len(xy), CROWN)
        crowns["x"], crowns["y"], crowns["radius"] = *xy.T, radii
        crowns["z"], crowns["half_height"] = self._ground(xy) + tops - depths / 2, depths / 2
        crowns["free_path"] = path * self._rng.lognormal(0, 0.4, len(xy))
        return crowns

    def plants(
        self, trees_per_hectare: float, bushes_per_hectare: float, clustering: float
    ) -> np.ndarray:
        rng, made = self._rng, []
        xy = self._spots(trees_per_hectare, rng.uniform(0, clustering))
        xy = xy[self._is_free(xy)]
        tops = rng.uniform(8, 26) * rng.uniform(0.35, 1.2, len(xy))
        radii = 0.8 + tops * rng.uniform(0.12, 0.3) * rng.uniform(0.7, 1.3, len(xy))
        depths, path = tops * rng.uniform(0.45, 0.9, len(xy)), log_uniform(rng, 0.6, 5)
        made.append(self._crowns(xy, radii * 0.85, tops, depths, path))
        for _ in range(3):  # boughs, which break the outline
            aside = xy + rng.normal(0, 0.45, xy.shape) * radii[:, None]
            lower = tops - depths * rng.uniform(0, 0.5, len(xy))
            made.append(self._crowns(aside, radii / 2, lower, depths * 0.4, path))
        xy = self._spots(bushes_per_hectare, rng.uniform(0, clustering))
        xy = xy[self._is_free(xy)]
        tops = 0.6 + 3.5 * rng.random(len(xy)) ** 2
        radii = 0.4 + tops * rng.uniform(0.3, 1, len(xy))
        made.append(self._crowns(xy, radii, tops, tops * 1.5, log_uniform(rng, 0.1, 1.2)))
        xy, _, row = self._rows(rng.uniform(0, 8), 0.8, 40)  # hedges
        radii, tops = rng.uniform([0.6, 1], [1.3, 3.2], (row.max(initial=0) + 1, 2))[row].T
        made.append(self._crowns(xy, radii, tops, tops * 1.4, log_uniform(rng, 0.08, 0.5)))
        return np.concatenate(made)
