"""Made-up districts: detached houses, city blocks, towers and halls, as solids."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable

import numpy as np

from .._codes import BUILDING
from .rays import SOLID
from .terrain import Surface, log_uniform, patches

_GABLE = 50.0  # a hip so steep that it is a wall


class _District:
    """Collects the parts of buildings. Places are complex numbers, and heights start at a floor."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.flat_share = rng, rng.uniform(0.1, 0.8)
        self.parts: list[tuple[float, ...]] = []
        self.floors: list[complex] = []  # where each part's floor meets the ground

    def add(
        self,
        place: complex,
        angle: float,
        size: tuple[float, float, float],
        floor: complex,
        pitch: float = 0.0,
        hip: float = _GABLE,
        lean: float = 0.0,
    ) -> None:
        length, width, top = size
        shape = (length, width, -12, top, pitch, hip, lean)
        self.parts.append((place.real, place.imag, angle, *shape, 1, BUILDING))
        self.floors.append(floor)

    def building(self, place: complex, angle: float, size: tuple[float, float, float]) -> None:
        """A body with a roof, and with chimneys, dormers or plant on it."""
        rng, (length, width, top) = self.rng, size
        draws = rng.random(5)
        is_flat = draws[0] < self.flat_share + width / 80
        pitch = 0.02 * draws[1] if is_flat else min(0.25 + 1.1 * draws[1] ** 1.5, 12 / width)
        hip = pitch if draws[2] < 0.35 else _GABLE
        lean = min(0.3, 3 / width) * draws[4] if is_flat and draws[3] < 0.2 else 0
        self.add(place, angle, size, place, pitch, hip, lean)
        heading = cmath.exp(1j * angle)
        if is_flat and draws[3] > 0.6:  # a parapet along each long side
            for side in (-0.5j, 0.5j):
                edge = place + side * (width - 0.4) * heading
                self.add(edge, angle, (length, 0.4, top + 0.2 + draws[4]), place)
        extras = rng.poisson(min(length * width / 90, 14) * draws[2] * 2)
        for u, v, a, b, c in rng.random((extras, 5)):
            offset = complex((u - 0.5) * length, (v - 0.5) * width) * 0.75
            rise = pitch * (width / 2 - abs(offset.imag)) + 0.4 + 2.4 * c**2
            extra = (0.7 + a**3 * length / 3, 0.7 + b**2 * width / 4, top + rise)
            self.add(place + offset * heading, angle, extra, place)

    def winged(self, place: complex, angle: float, size: tuple[float, float, float]) -> None:
        self.building(place, angle, size)
        for u, v, a, b, c in self.rng.random((self.rng.integers(0, 4), 5)):
            offset = complex((u - 0.5) * size[0], math.copysign(size[1] / 2, v - 0.5))
            wing = ((0.6 + a) * size[1], (0.25 + 0.3 * b) * size[0], max(2.4, size[2] * 1.2 * c))
            self.building(place + offset * cmath.exp(1j * angle), angle + math.pi / 2, wing)

    def house(self, place: complex, angle: float, lot: float) -> None:
        rng = self.rng
        size = rng.uniform([7, 5.5, 2.5], [min(22, lot), min(13, lot * 0.7), 9])
        self.winged(place, angle + rng.integers(2) * math.pi / 2 + rng.normal(0, 0.1), tuple(size))
        if rng.random() < 0.5:  # a shed or a garage
            away = lot / 2 * cmath.exp(2j * math.pi * rng.random())
            self.building(place + away, angle, tuple(rng.uniform([3, 2.5, 2.1], [8, 6, 3.2])))

    def block(self, place: complex, angle: float, lot: float) -> None:
        """Terraced houses around a yard."""
        rng, half = self.rng, (lot - self.rng.uniform(5, 20)) / 2
        height, frontage = log_uniform(rng, 5, 24), log_uniform(rng, 6, 40)
        for side in range(4):
            turn, along = angle + side * math.pi / 2, -half
            heading, depth = cmath.exp(1j * turn), min(rng.uniform(8, 16), half)
            while along < half - 4:
                a, b, c, d, e = rng.random(5)
                length = min(frontage * (0.6 + a), half - along)
                centre = place + complex(along + length / 2, half - depth / 2) * heading
                size = (length, depth + 2 * b, height * (0.75 + 0.5 * c))
                if d > 0.07 and e < 0.5 and length < depth:  # the gable faces the street
                    self.building(centre, turn + math.pi / 2, (size[1], length, size[2]))
                elif d > 0.07:
                    self.building(centre, turn, size)
                if d > 0.55:  # a low extension into the yard
                    annex = (length * (0.4 + 0.6 * b), 3 + 9 * c, 2.6 + height * 0.6 * e**2)
                    self.building(centre - 0.5j * (depth + annex[1]) * heading, turn, annex)
                along += length

    def tower(self, place: complex, angle: float, lot: float) -> None:
        size = self.rng.uniform(15, lot * 0.85), self.rng.uniform(10, 24)
        turn = angle + self.rng.integers(2) * math.pi / 2
        self.winged(place, turn, (*size, log_uniform(self.rng, 7, 50)))

    def hall(self, place: complex, angle: float, lot: float) -> None:
        rng = self.rng
        length, width = lot * rng.uniform([0.45, 0.25], [0.9, 0.75])
        height, bays = log_uniform(rng, 3.5, 20), int(width // rng.uniform(7, 25))
        self.winged(place, angle, (length, width, height))
        pitch = rng.uniform(0.1, 0.6)
        for bay in range(bays if rng.random() < 0.35 else 0):
            offset = 1j * width * ((bay + 0.5) / bays - 0.5) * cmath.exp(1j * angle)
            self.add(place + offset, angle, (length, width / bays, height), place, pitch)


# How each kind of district builds on a lot, and the range of its lots' sides.
_STYLES: dict[str, tuple[Callable[[_District, complex, float, float], None], float, float]] = {
    "houses": (_District.house, 16, 40),
    "blocks": (_District.block, 40, 100),
    "towers": (_District.tower, 40, 80),
    "halls": (_District.hall, 40, 170),
}


def make_buildings(
    rng: np.random.Generator, ground: Surface, reach: float, style: str, cover: float
) -> np.ndarray:
    """Solids within `reach` of the origin, on a share `cover` of the lots."""
    build, *lots = _STYLES[style]
    district, lot, angle = _District(rng), log_uniform(rng, *lots), rng.uniform(0, np.pi)
    steps = np.arange(-1.4 * reach - lot * rng.random(), 1.4 * reach + lot, lot)
    places = (steps[:, None] + 1j * steps).ravel() * np.exp(1j * angle)
    places = places[np.maximum(abs(places.real), abs(places.imag)) < reach + lot / 2]
    appeal = patches(rng, 90)(np.c_[places.real, places.imag]) + rng.normal(0, 0.7, len(places))
    for place in places[np.argsort(appeal)[: math.ceil(cover * len(places))]].tolist():
        build(district, place, angle, lot)
    solids, floors = np.array(district.parts, SOLID), np.array(district.floors, complex)
    # On a slope, the floor lies above most of the ground around the building's middle.
    around = [floors + offset for offset in (5, -5, 5j, -5j, 0)]
    levels = np.sort([ground(np.c_[spots.real, spots.imag]) for spots in around], axis=0)[3]
    solids["bottom"] += levels
    solids["top"] += levels
    return solids
