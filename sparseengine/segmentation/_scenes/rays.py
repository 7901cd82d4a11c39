"""Where laser pulses meet solids and foliage. A pulse is a ray up from a spot on the ground."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# A box from `bottom` to its eaves at `top`, under a roof that rises inwards by `pitch` from the
# long sides and by `hip` from the ends, and that leans by `lean` across. `opacity` is the share of
# pulses that it stops.
SOLID = np.dtype(
    [
        (name, "f8")
        for name in (
            "x", "y", "angle", "length", "width", "bottom", "top", "pitch", "hip", "lean",
            "opacity", "code",
        )
    ]
)  # fmt: skip
# An ellipsoid of leaves, in which a pulse goes `free_path` on average before an echo.
CROWN = np.dtype([(name, "f8") for name in ("x", "y", "z", "radius", "half_height", "free_path")])

_CELL = 2.0  # metres; of the index that finds the pulses near an object


class Pulses(NamedTuple):
    ground: np.ndarray  # [N, 3]
    tilt: np.ndarray  # [N, 2], horizontal metres per metre of height

    def at(self, rows: np.ndarray, heights: np.ndarray) -> np.ndarray:
        return self.ground[rows] + heights[:, None] * np.c_[self.tilt[rows], np.ones(len(rows))]


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every number of every range, after the index of its range."""
    counts = stops - starts
    owners = np.repeat(np.arange(len(starts)), counts)
    return owners, np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners]


def _candidates(
    pulses: Pulses, objects: np.ndarray, radii: np.ndarray, heights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of an object and a pulse that may meet it."""
    corner = pulses.ground[:, :2].min(0)
    cells = ((pulses.ground[:, :2] - corner) / _CELL).astype(int)
    shape = cells.max(0) + 1
    keys = cells[:, 0] * shape[1] + cells[:, 1]
    order = np.argsort(keys)
    starts = np.r_[0, np.cumsum(np.bincount(keys, minlength=shape.prod()))]
    centres = np.c_[objects["x"], objects["y"]] - corner
    low = centres - radii[:, None] - heights[:, None] * pulses.tilt.max(0).clip(min=0)
    high = centres + radii[:, None] - heights[:, None] * pulses.tilt.min(0).clip(max=0)
    first, last = ((ends // _CELL).clip(0, shape).astype(int) for ends in (low, high + _CELL))
    owners, columns = _ranges(first[:, 0], last[:, 0])
    runs, places = _ranges(*(starts[columns * shape[1] + e[owners, 1]] for e in (first, last)))
    return owners[runs], order[places]


def hit_solids(
    pulses: Pulses, solids: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each pulse, the height above its spot at which a solid stops it, and which; or 0, -1."""
    ridges = solids["top"] - solids["bottom"] + solids["pitch"] * solids["width"] / 2
    radii = np.hypot(solids["length"], solids["width"]) / 2
    which, rows = _candidates(pulses, solids, radii, ridges)

    def field(name: str) -> np.ndarray:
        return solids[name][which]

    turn = np.exp(-1j * solids["angle"])[which]
    x, y, z = pulses.ground[rows].T
    spot = (x - field("x") + 1j * (y - field("y"))) * turn
    tilt = (pulses.tilt[:, 0] + 1j * pulses.tilt[:, 1])[rows] * turn
    low, high = np.maximum(field("bottom") - z, 0), np.full(len(rows), np.inf)

    def keep_within(rate: np.ndarray, room: np.ndarray) -> None:
        bound = room / np.where(rate == 0, 1e-12, rate)
        np.minimum(high, np.where(rate >= 0, bound, np.inf), out=high)
        np.maximum(low, np.where(rate < 0, bound, 0), out=low)

    eaves = field("top") - z + field("lean") * spot.imag
    climb = 1 - field("lean") * tilt.imag
    for place, drift, half, slope in (
        (spot.real, tilt.real, field("length") / 2, field("hip")),
        (spot.imag, tilt.imag, field("width") / 2, field("pitch")),
    ):
        for side in (-1, 1):
            keep_within(side * drift, half - side * place)
            keep_within(climb + slope * side * drift, eaves + slope * (half - side * place))
    hit = np.flatnonzero((high > low) & (rng.random(len(rows)) < field("opacity")))
    hit = hit[np.argsort(high[hit])]  # the highest is assigned last
    heights, stopped_by = np.zeros(len(pulses.ground)), np.full(len(pulses.ground), -1)
    heights[rows[hit]], stopped_by[rows[hit]] = high[hit], which[hit]
    return heights, stopped_by


def hit_crowns(
    pulses: Pulses, crowns: np.ndarray, tallest: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The pulse and the height of each echo from leaves, in no order."""
    which, rows = _candidates(pulses, crowns, crowns["radius"], tallest)
    axes = np.c_[crowns["radius"], crowns["radius"], crowns["half_height"]][which]
    start = (pulses.ground[rows] - np.c_[crowns["x"], crowns["y"], crowns["z"]][which]) / axes
    step = np.c_[pulses.tilt[rows], np.ones(len(rows))] / axes
    a, b = np.einsum("ij,ij->i", step, step), np.einsum("ij,ij->i", start, step)
    discriminant = b * b - a * (np.einsum("ij,ij->i", start, start) - 1)
    met = discriminant > 0
    middle, half = (-b / a)[met], np.sqrt(discriminant[met]) / a[met]
    depths = np.cumsum(rng.exponential(crowns["free_path"][which[met]], (3, len(half))), axis=0)
    inside = depths < 2 * half
    return np.broadcast_to(rows[met], depths.shape)[inside], (middle + half - depths)[inside]
