"""Random crops of the training scans, changed in the ways that surveys differ."""

from __future__ import annotations

import numpy as np

from ..io import PointCloud
from . import _version1
from ._codes import OTHER
from ._dataset import Centres, Dataset
from ._features import Patch
from ._relief import COARSE_CELL
from ._scenes import terrain
from ._scenes.terrain import Surface, log_uniform
from ._task import IGNORED, RETURNS, Task

_MADE_UP_SHARE = 0.4
_THIN_SHARE = 0.35  # of the crops of dense scans, if the voxel follows the density


def thinnest(task: Task, density: float) -> float:
    """The density down to which a scan's crops are thinned."""
    if task.max_voxel_size == task.voxel_size:
        return density / 3
    return min(density / 2, 3.6 / task.max_voxel_size**2)


def _random_relief(
    rng: np.random.Generator, reach: float, variety: float, is_made_up: bool
) -> Surface:
    """Slopes, hills and steps to lay a crop over, in metres."""
    parts = [terrain.plane(rng, rng.uniform(0, 0.65))] if rng.random() < 0.25 * variety else []
    if not is_made_up:
        if rng.random() < 0.4 * variety:
            parts.append(terrain.hills(rng, log_uniform(rng, 0.04, 0.5)))
        if rng.random() < 0.15 * variety:
            parts.append(terrain.scarp(rng, reach))
        if rng.random() < 0.1 * variety:
            parts.append(terrain.Earthwork(rng, reach))
    return terrain.summed(parts)


def _low_outliers(rng: np.random.Generator, xyz: np.ndarray, count: int) -> np.ndarray:
    """Echoes from below the ground, alone or in small groups, in metres."""
    sunk = xyz[rng.integers(len(xyz), size=count)]
    sunk[:, 2] -= rng.uniform(2, 25, count)
    if rng.random() < 0.3:
        group = sunk[:2].repeat(rng.integers(2, 12), axis=0)
        sunk = np.r_[sunk, group + rng.normal(0, [1.5, 1.5, 0.5], group.shape)]
    return sunk


def _transformed(xyz: np.ndarray, origin: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    # Not a matrix product, since numpy's BLAS would wake a second thread pool.
    x, y, z = (xyz[:, axis] - origin[axis] for axis in range(3))
    rows = [x * matrix[0, axis] + y * matrix[1, axis] for axis in range(2)]
    return np.stack([*rows, z * matrix[2, 2]]).T


class Crops:
    """Squares `size` voxels wide, with the class index as `target`.

    Each is turned, mirrored, scaled and thinned, and may lose attributes. With `terrain`, it is
    also laid over other terrain, and given low outliers. `variety`, from 0 to 1, scales how often a
    crop gets the changes that make it unlike its scan.
    """

    def __init__(
        self, dataset: Dataset, task: Task, size: int, terrain: bool, variety: float
    ) -> None:
        self._variety = variety
        self._centres, self._task, self._size, self._terrain = dataset.centres, task, size, terrain
        # The root of a class's size, so that rare classes and small scans get their turn.
        chances = np.sqrt([centres.class_size for centres in dataset.centres])
        made_up = np.array([centres.scan.is_made_up for centres in dataset.centres])
        for group, share in ((made_up, _MADE_UP_SHARE), (~made_up, 1 - _MADE_UP_SHARE)):
            chances[group] *= share / (chances[group].sum() or 1)
        self._cumulative = np.cumsum(chances) / chances.sum()
        others = [i for i, codes in enumerate(task.classes.values()) if OTHER in codes]
        self._outlier_target = others[0] if others and task.label == "classification" else IGNORED

    def _happens(self, rng: np.random.Generator, chance: float) -> bool:
        return rng.random() < chance * self._variety

    def _kept_share(self, rng: np.random.Generator, centres: Centres) -> float:
        density = centres.scan.outline.density
        if not centres.scan.is_made_up and self._happens(rng, _THIN_SHARE):
            return log_uniform(rng, thinnest(self._task, density) / density, 1)
        return min(1, rng.uniform(0.7, 1.3))

    def sample(self, rng: np.random.Generator) -> Patch:
        task, draw = self._task, np.searchsorted(self._cumulative[:-1], rng.random())
        centres = self._centres[draw]
        scan, centre = centres.scan, centres.records[[rng.integers(len(centres.records))]]
        share, scale = self._kept_share(rng, centres), rng.uniform(0.85, 1.2)
        density = scan.outline.density * share / scale**2
        voxel_size = task.voxel_size_at(density * log_uniform(rng, 0.65, 1.5))
        half = self._size * voxel_size / 2

        angle, mirror = rng.uniform(0, 2 * np.pi), rng.choice([-1, 1])
        cos, sin = scale * np.cos(angle), scale * np.sin(angle)
        matrix = np.array([[cos, sin * mirror, 0], [-sin, cos * mirror, 0], [0, 0, 0]])
        matrix[2, 2] = rng.uniform(0.75, 1.3)
        origin = centre["xyz"][0] + np.r_[rng.uniform(-0.4, 0.4, 2) * half / scale, 0]
        reach = half * (abs(cos) + abs(sin)) / scale**2
        low, high, every = origin[:2] - reach, origin[:2] + reach, max(1, int(0.5 / share))
        records = np.concatenate([centre, scan.points.within(low, high, every)])
        xyz = _transformed(records["xyz"], origin, matrix)
        lowest_density = (COARSE_CELL / 2 * task.voxel_size) ** -2
        outline = scan.outline.around(low, high)
        if share < 1 and density < lowest_density:
            outline = outline[rng.random(len(outline)) < share]
        outline = _transformed(outline, origin, matrix)

        kept = np.maximum(abs(xyz[:, 0]), abs(xyz[:, 1])) < half
        kept &= rng.random(len(xyz)) < share * every
        values = dict(zip(scan.attributes, records["inputs"].T, strict=True))
        if self._terrain and RETURNS[0] in values and self._happens(rng, 0.15):
            kept &= values[RETURNS[0]] >= values[RETURNS[1]]  # many files hold last echoes only
        if rng.random() < 0.3:  # the scan ends here
            (left, right), (near, far) = half * rng.uniform(0.6, 2.5, (2, 2))
            kept &= (xyz[:, 0] > -left) & (xyz[:, 0] < right)
            kept &= (xyz[:, 1] > -near) & (xyz[:, 1] < far)
            x, y = outline[:, 0], outline[:, 1]
            outline = outline[(x > -left) & (x < right) & (y > -near) & (y < far)]
        kept[0] = True  # so that a labelled point remains
        crop = PointCloud(xyz, self._varied(rng, values) | {"target": records["target"]})
        crop = crop[np.flatnonzero(kept)]
        if self._terrain:
            crop, outline = self._on_other_terrain(rng, crop, outline, half, scan.is_made_up)
        shift = rng.uniform(0, 16 * voxel_size, 3)  # anywhere on the voxel grid
        crop.xyz += shift
        return Patch(crop, voxel_size, outline + shift)

    def _varied(
        self, rng: np.random.Generator, values: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        if "intensity" in values:
            values = values | {"intensity": values["intensity"] * rng.uniform(0.8, 1.25)}
        lost = [*RETURNS] if self._task.uses_returns and self._happens(rng, 0.35) else []
        if self._happens(rng, 0.15) and self._task.network != _version1.NETWORK:
            lost += self._task.inputs
        return {name: column for name, column in values.items() if name not in lost}

    def _on_other_terrain(
        self,
        rng: np.random.Generator,
        crop: PointCloud,
        outline: np.ndarray,
        half: float,
        is_made_up: bool,
    ) -> tuple[PointCloud, np.ndarray]:
        if self._happens(rng, 0.25) and len(outline):
            # One in so many points is an outlier, also in the surroundings.
            rate = log_uniform(rng, 2e-4, 4e-3) * len(crop) / (2 * half) ** 2
            area = len(outline) * (COARSE_CELL / 2 * self._task.voxel_size) ** 2
            sunk = _low_outliers(rng, outline, 1 + int(rate * area))
            outline = np.r_[outline, sunk]
            inside = sunk[abs(sunk[:, :2]).max(1) < half]
            count = len(crop)
            crop = crop[np.concatenate([np.arange(count), rng.integers(count, size=len(inside))])]
            crop.xyz[count:], crop["target"][count:] = inside, self._outlier_target
        relief = _random_relief(rng, half, self._variety, is_made_up)
        for xyz in (crop.xyz, outline):
            xyz[:, 2] += relief(xyz[:, :2])
        if not is_made_up and self._happens(rng, 0.2):  # an older scanner
            crop.xyz[:, 2] += rng.normal(0, rng.uniform(0.01, 0.07), len(crop))
        return crop, outline
