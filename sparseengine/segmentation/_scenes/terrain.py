"""Random landforms, as functions from positions [N, 2] to heights [N], in metres."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

Surface = Callable[[np.ndarray], np.ndarray]


def log_uniform(rng: np.random.Generator, least: float, most: float) -> float:
    return float(np.exp(rng.uniform(np.log(least), np.log(most))))


def waves(rng: np.random.Generator, shortest: float, longest: float, slope: float) -> Surface:
    """Smooth noise with wavelengths in that range, and about that slope."""
    count = 6
    numbers = 2 * np.pi / np.exp(rng.uniform(np.log(shortest), np.log(longest), count))
    angles, phases = rng.uniform(0, 2 * np.pi, (2, count, 1)).astype(np.float32)
    numbers = numbers[:, None].astype(np.float32)
    heights = slope * (2 / count) ** 0.5 / numbers

    def surface(xy: np.ndarray) -> np.ndarray:
        x, y = xy.T.astype(np.float32)
        phase = x * (numbers * np.cos(angles)) + y * (numbers * np.sin(angles)) + phases
        return (np.sin(phase) * heights).sum(0)

    return surface


def patches(rng: np.random.Generator, size: float) -> Surface:
    """Noise of about unit deviation, whose patches are about `size` wide."""
    return waves(rng, 1.5 * size, 4 * size, 2.7 / size)


def plane(rng: np.random.Generator, slope: float) -> Surface:
    angle = rng.uniform(0, 2 * np.pi)
    return lambda xy: slope * (xy[:, 0] * np.cos(angle) + xy[:, 1] * np.sin(angle))


def _rise(distance: np.ndarray, width: float) -> np.ndarray:
    return np.clip(distance / width + 0.5, 0, 1)


class Line:
    """A straight or winding line that passes within `reach` of the origin."""

    def __init__(self, rng: np.random.Generator, reach: float) -> None:
        self._angle, self._through = rng.uniform(0, 2 * np.pi), rng.uniform(-reach, reach, 2)
        self._winding = waves(rng, 40, 400, rng.choice([0, 0.15, 0.4]))

    def locate(self, xy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distances along it and across it."""
        x, y = (xy - self._through).T
        cos, sin = np.cos(self._angle), np.sin(self._angle)
        return x * cos + y * sin, y * cos - x * sin + self._winding(xy)


def scarp(rng: np.random.Generator, reach: float) -> Surface:
    """A cliff, a bank or a retaining wall, which may run out into a ramp."""
    line, height = Line(rng, reach), log_uniform(rng, 0.6, 16)
    width = height * log_uniform(rng, 0.04, 1.5)
    ramp = rng.choice([0, 1]) * rng.uniform(4, 12) * height
    length = rng.uniform(10, 60)

    def surface(xy: np.ndarray) -> np.ndarray:
        along, across = line.locate(xy)
        ramps = ramp * np.clip(abs(along) / length - 0.5, 0, 1)
        return height * np.clip(across / (width + ramps) + 0.5, 0, 1)

    return surface


class Earthwork:
    """An embankment or, with a negative height, a cutting, a ditch or a canal."""

    def __init__(self, rng: np.random.Generator, reach: float) -> None:
        self.line, self.half_width = Line(rng, reach), log_uniform(rng, 0.8, 14)
        self.height = rng.choice([-1, 1]) * log_uniform(rng, 0.6, 9)
        walled = self.height < 0 and rng.random() < 0.4
        self.bank = abs(self.height) * (0.03 if walled else rng.uniform(0.9, 2.5))
        self._end = rng.choice([np.inf, rng.uniform(0, reach)])
        self._ramp = abs(self.height) * rng.uniform(3, 14)

    def __call__(self, xy: np.ndarray) -> np.ndarray:
        along, across = self.line.locate(xy)
        profile = _rise(self.half_width + self.bank / 2 - abs(across), self.bank)
        return self.height * profile * _rise(self._end - along, self._ramp)


def quarry(rng: np.random.Generator, reach: float) -> Surface:
    """A pit with benches, or now and then a heap or a crag with gentler sides."""
    centre, radius = rng.uniform(-reach, reach, 2), log_uniform(rng, 10, 110)
    outline, is_pit = waves(rng, radius / 3, 3 * radius, 0.6), rng.random() < 0.7
    step = min(log_uniform(rng, 2, 18), radius / 3)
    face = step * (rng.uniform(0.1, 0.8) if is_pit else rng.uniform(0.7, 1.8))
    bench, count = face + rng.uniform(3, 25), rng.integers(1, 5)

    def surface(xy: np.ndarray) -> np.ndarray:
        inside = radius - np.hypot(*(xy - centre).T) + outline(xy)
        levels = sum(_rise(inside - level * bench, face) for level in range(count))
        return np.asarray((-step if is_pit else step) * levels)

    return surface


def terraced(rng: np.random.Generator, hill: Surface) -> Surface:
    """`hill`, cut into steps along its contours in places."""
    step, riser = log_uniform(rng, 1, 8), log_uniform(rng, 0.03, 0.5)
    where, cover = patches(rng, log_uniform(rng, 20, 100)), rng.uniform(0, 1.5)

    def surface(xy: np.ndarray) -> np.ndarray:
        level = hill(xy) / step
        stepped = np.floor(level) + _rise(level % 1 - 0.5, riser)
        return step * (level + (stepped - level) * _rise(where(xy) + cover, 0.7))

    return surface


def summed(parts: list[Surface]) -> Surface:
    return lambda xy: sum((part(xy) for part in parts), np.zeros(len(xy)))


def hills(rng: np.random.Generator, slope: float) -> Surface:
    """Rolling land on a slope, at times with sharp ridges and gullies, or terraces."""
    parts = [plane(rng, slope * rng.random()), waves(rng, 70, 500, slope * rng.uniform(0.3, 0.9))]
    if rng.random() < 0.3:
        folds, sign = waves(rng, 50, 300, slope * rng.uniform(0.3, 1)), rng.choice([-1, 1])
        parts.append(lambda xy: sign * abs(folds(xy)))
    hill = summed(parts)
    return terraced(rng, hill) if slope > 0.1 and rng.random() < 0.5 else hill
