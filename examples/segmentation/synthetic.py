"""Made-up aerial scans: pulses from above onto hills, houses, trees, hedges and cars."""

from __future__ import annotations

import numpy as np

from sparseengine.io import PointCloud

OTHER, GROUND, VEGETATION, BUILDING = 1, 2, 5, 6  # LAS classification codes
CLASSES = {"other": [OTHER], "ground": [GROUND], "vegetation": [VEGETATION], "building": [BUILDING]}

_PULSES_PER_SQUARE_METRE = 12
_CORNER = (500_000.0, 5_000_000.0, 100.0)  # map coordinates, as a real survey has


class _Scene:
    """For each pulse, the solid surface that stops it and the foliage that it passes."""

    def __init__(self, rng: np.random.Generator, side: float) -> None:
        self.rng, self.side = rng, side
        count = int(side * side * _PULSES_PER_SQUARE_METRE)
        self.xy = rng.uniform(0, side, (count, 2))
        waves = np.sin(self.xy @ rng.normal(0, 0.05, (2, 4)) + rng.uniform(0, 7, 4))
        self.ground = waves @ rng.uniform(0.2, 1.2, 4)
        self.surface = self.ground.copy()
        self.label = np.full(count, GROUND, np.uint8)
        self.brightness = 900 + 200 * np.sin(self.xy @ rng.normal(0, 0.2, 2))
        self.foliage = np.full((2, count), -np.inf)  # bottom and top

    def _place(self, length: float, width: float) -> tuple[np.ndarray, np.ndarray, float] | None:
        """Each pulse's position from -1 to 1 along and across a free spot, and the ground there."""
        for _ in range(10):
            offset = (self.xy - self.rng.uniform(0, self.side, 2)) @ [1, 1j]
            local = offset * np.exp(1j * self.rng.uniform(0, np.pi))
            along, across = 2 * local.real / length, 2 * local.imag / width
            inside = np.maximum(abs(along), abs(across)) < 1
            if inside.any() and np.all(self.label[inside] == GROUND):
                return along, across, float(self.ground[inside].mean())
        return None

    def add_solid(self, label: int, size: np.ndarray, ridge: float) -> None:
        if spot := self._place(size[0], size[1]):
            along, across, base = spot
            inside = np.maximum(abs(along), abs(across)) < 1
            shape = 1 - abs(across) if label == BUILDING else abs(along) < 0.5  # a roof, or a cabin
            self.surface[inside] = (base + size[2] + ridge * shape)[inside]
            self.label[inside] = label
            self.brightness[inside] = self.rng.uniform(400, 1400)

    def add_plant(self, size: np.ndarray, trunk: float) -> None:
        if spot := self._place(size[0] / 2, size[1] / 2):  # the rim may overhang its neighbours
            along, across, base = spot
            depth = size[2] / 2 * np.sqrt(np.maximum(1 - (along**2 + across**2) / 4, 0))
            middle = base + trunk + size[2] / 2
            higher = (depth > 0) & (middle + depth > np.maximum(self.foliage[1], self.surface))
            self.foliage[:, higher] = middle - depth[higher], middle + depth[higher]

    def scan(self) -> PointCloud:
        rng, count = self.rng, len(self.xy)
        bottom, top = np.maximum(self.foliage, self.surface)
        # Up to two echoes in the foliage, then one from the surface unless the leaves stop it.
        depths = np.sort(rng.random((2, count)) ** 3, axis=0)
        z = np.vstack([top - depths * (top - bottom), self.surface])
        leafy = top > self.surface
        hit = np.vstack([leafy, leafy, ~leafy]) & (rng.random((3, count)) < [[0.9], [0.4], [1]])
        hit[2] |= ~hit.any(0) | (rng.random(count) < 0.4)
        echo, pulse = np.nonzero(hit)
        returns = hit.sum(0)[pulse]
        brightness = np.where(echo == 2, self.brightness[pulse], 800) / np.sqrt(returns)
        xyz = np.c_[self.xy[pulse], z[hit]] + rng.normal(0, 0.03, (len(pulse), 3))
        attributes = {
            "intensity": (brightness * rng.lognormal(0, 0.2, len(pulse))).astype(np.uint16),
            "return_number": hit.cumsum(0)[hit].astype(np.uint8),
            "number_of_returns": returns.astype(np.uint8),
            "classification": np.where(echo == 2, self.label[pulse], VEGETATION).astype(np.uint8),
        }
        return PointCloud(np.round(xyz + _CORNER, 2), attributes)


def make_scene(seed: int, side: float = 60.0) -> PointCloud:
    """A labelled square of `side` metres."""
    rng = np.random.default_rng(seed)
    scene = _Scene(rng, side)

    def sizes(per_hectare: float, least: list[float], most: list[float]) -> np.ndarray:
        return rng.uniform(least, most, (max(1, round(per_hectare * side * side / 1e4)), 3))

    for size in sizes(16, [7, 6, 3], [20, 11, 12]):
        scene.add_solid(BUILDING, size, ridge=rng.choice([0, 0.3]) * size[1])
    for size in sizes(50, [3.8, 1.6, 0.8], [5, 1.9, 1.1]):
        scene.add_solid(OTHER, size, ridge=0.55)
    for size in sizes(12, [5, 0.3, 1], [15, 0.5, 2]):  # walls
        scene.add_solid(OTHER, size, ridge=0)
    for size in sizes(45, [5, 5, 4], [10, 10, 11]):
        scene.add_plant(size, trunk=rng.uniform(1.5, 5))
    for size in sizes(40, [1.5, 1.2, 1], [9, 2.5, 2.5]):  # bushes and hedges
        scene.add_plant(size, trunk=0)
    return scene.scan()
