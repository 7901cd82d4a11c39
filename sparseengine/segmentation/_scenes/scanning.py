"""Puts a made-up scene together, and flies a scanner over it."""

from __future__ import annotations

import dataclasses

import numpy as np

from ...io import PointCloud
from .._codes import GROUND, NEVER_CLASSIFIED, OTHER, VEGETATION
from . import terrain
from .buildings import make_buildings
from .clutter import Clutter
from .rays import Pulses, hit_crowns, hit_solids
from .terrain import Earthwork, Surface, log_uniform

_SURROUNDING_DENSITY = 0.25  # pulses per square metre, where they only give context
_MAX_RETURNS = 7


@dataclasses.dataclass
class _Scene:
    ground: Surface
    solids: np.ndarray
    crowns: np.ndarray
    earthworks: list[Earthwork]


def _furnish(
    rng: np.random.Generator,
    ground: Surface,
    buildings: np.ndarray,
    reach: float,
    amounts: tuple[float, float, float, float],
) -> tuple[np.ndarray, np.ndarray]:
    """All solids and all crowns, given the amounts of objects, trees, bushes and clustering."""

    def is_free(xy: np.ndarray) -> np.ndarray:
        if not len(xy):
            return np.zeros(0, bool)
        return hit_solids(Pulses(np.c_[xy, ground(xy)], 0 * xy), buildings, rng)[1] < 0

    clutter = Clutter(rng, ground, is_free, reach)
    return np.concatenate([buildings, clutter.objects(amounts[0])]), clutter.plants(*amounts[1:])


def _flight_line(rng: np.random.Generator, reach: float, density: float) -> np.ndarray:
    """Spots in scan lines, or at random as in a thinned file."""
    if rng.random() < 0.25:
        return rng.uniform(-reach, reach, (int(4 * reach * reach * density) + 1, 2))
    stretch, far = log_uniform(rng, 1, 1.9), 1.5 * reach
    along, across = (np.arange(-far, far, gap / density**0.5) for gap in (1 / stretch, stretch))
    spots = (along + rng.random((len(across), 1)) / density**0.5 + 1j * across[:, None]).ravel()
    spots = spots * np.exp(2j * np.pi * rng.random())
    xy = np.c_[spots.real, spots.imag]
    xy = xy[abs(xy).max(1) < reach]
    return xy + rng.normal(0, rng.uniform(0.02, 0.25) / density**0.5, xy.shape)


def _add_bridges_and_water(
    rng: np.random.Generator,
    earthworks: list[Earthwork],
    pulses: Pulses,
    heights: np.ndarray,
    codes: np.ndarray,
) -> np.ndarray:
    """Changes the hits in place, and returns which pulses are lost in water."""
    xy, lost = pulses.ground[:, :2], np.zeros(len(heights), bool)
    for work in earthworks:
        if abs(work.height) < 2.5 or work.half_width < 2:
            continue
        (along, across), change = work.line.locate(xy), work(xy)
        is_open, has_bridge = codes == GROUND, rng.random() < 0.6
        offset = abs(along + rng.normal(0, 0.3) * across)
        if work.height < 0:
            deck = is_open & has_bridge & (offset < rng.uniform(1.5, 10)) & (change < -0.7)
            heights[deck], codes[deck] = -change[deck], OTHER
            if rng.random() < 0.35:
                lost |= is_open & ~deck & (change < 0.95 * work.height)
        elif has_bridge:  # a gap in the embankment, which its road crosses
            gap = is_open & (offset < log_uniform(rng, 5, 50))
            deck = gap & (abs(across) < work.half_width) & (change > 0.7)
            pulses.ground[gap, 2] -= change[gap]
            heights[deck], codes[deck] = change[deck], OTHER
    return lost


def _scan(rng: np.random.Generator, scene: _Scene, xy: np.ndarray, tilt: np.ndarray) -> PointCloud:
    pulses, count = Pulses(np.c_[xy, scene.ground(xy)], tilt), len(xy)
    heights, solid = hit_solids(pulses, scene.solids, rng)
    codes = np.append(scene.solids["code"], GROUND)[solid].astype(np.uint8)
    lost = _add_bridges_and_water(rng, scene.earthworks, pulses, heights, codes)
    # Glass and dark roofs give no echo.
    lost |= np.append(rng.random(len(scene.solids)) < 0.02, False)[solid]

    feet = scene.ground(np.c_[scene.crowns["x"], scene.crowns["y"]])
    tallest = scene.crowns["z"] + scene.crowns["half_height"] - feet
    rows, echoes = hit_crowns(pulses, scene.crowns, tallest, rng)
    above = echoes > heights[rows] + 0.25
    rows, echoes = np.r_[rows[above], np.arange(count)], np.r_[echoes[above], heights]
    codes = np.r_[np.full(above.sum(), VEGETATION, np.uint8), codes]
    order = np.lexsort((-echoes, rows))
    rows, echoes, codes = rows[order], echoes[order], codes[order]

    # Leaves may stop a pulse, and a scanner cannot tell close echoes apart.
    first = np.searchsorted(rows, rows)
    stops = (codes == VEGETATION) & (rng.random(len(rows)) < rng.uniform(0.15, 0.55))
    stopped = np.cumsum(stops) - stops
    apart = np.r_[True, (np.diff(rows) > 0) | (-np.diff(echoes) > rng.uniform(0.6, 2))]
    seen = (stopped == stopped[first]) & apart & ~(lost[rows] & (codes != VEGETATION))
    rows, echoes, codes = rows[seen], echoes[seen], codes[seen]
    number = 1 + np.arange(len(rows)) - np.searchsorted(rows, rows)
    returns = np.bincount(rows, minlength=count)[rows]
    brightness = np.append(rng.uniform(400, 1400, len(scene.solids)), 900)[solid[rows]]
    brightness = np.where(codes == VEGETATION, 800, brightness) / np.sqrt(returns)
    attributes = {
        "intensity": (brightness * rng.lognormal(0, 0.2, len(rows))).astype(np.uint16),
        "return_number": number.clip(max=_MAX_RETURNS).astype(np.uint8),
        "number_of_returns": returns.clip(max=_MAX_RETURNS).astype(np.uint8),
        "classification": codes,
    }
    return PointCloud(pulses.at(rows, echoes), attributes)


def random_scene(seed: int) -> PointCloud:
    """Any terrain, district and scanner, around the origin.

    The middle is labelled, and about 100 voxels wide at its density. Around it lie thin, unlabelled
    surroundings, so that large buildings are seen whole.
    """
    rng = np.random.default_rng([1, seed])
    density = log_uniform(rng, 0.12, 2) if rng.random() < 0.62 else log_uniform(rng, 2, 22)
    reach = 52 * float(np.clip(1.3 / density**0.5, 0.5, 2.6))
    style = rng.choice(["houses", "blocks", "towers", "halls", ""], p=[0.3, 0.25, 0.1, 0.15, 0.2])
    is_rugged = rng.random() < {"houses": 0.55, "": 0.85}.get(style, 0.2)
    slope = rng.uniform(0.12, 0.75) if is_rugged else log_uniform(rng, 0.005, 0.12)
    earthworks = [Earthwork(rng, 0.7 * reach) for _ in range(rng.poisson(1.0))]
    parts: list[Surface] = [terrain.hills(rng, slope), *earthworks]
    parts += [terrain.scarp(rng, reach) for _ in range(rng.poisson(1.5 if is_rugged else 0.5))]
    parts += [terrain.quarry(rng, reach) for _ in range(rng.poisson(0.1 if style else 1.0))]
    parts.append(terrain.waves(rng, 3, 25, log_uniform(rng, 0.005, 0.04 + 0.3 * slope)))
    ground = terrain.summed(parts)

    cover = rng.uniform(0.35, 1) if style else 0.02
    buildings = make_buildings(rng, ground, reach + 60, style or "houses", cover)
    trees = log_uniform(rng, *{"houses": (15, 300), "": (10, 600)}.get(style, (8, 90)))
    amounts = (rng.uniform(0.2, 1.6) if style else 0.05, trees, log_uniform(rng, 10, 400), 4)
    scene = _Scene(ground, *_furnish(rng, ground, buildings, reach + 5, amounts), earthworks)

    lines = rng.integers(1, 4 if density > 2 else 3)
    spots = [_flight_line(rng, reach, density / lines) for _ in range(lines)]
    far = reach + 80
    around = rng.uniform(-far, far, (int(4 * far * far * min(density, _SURROUNDING_DENSITY)), 2))
    spots.append(around[abs(around).max(1) > reach])
    line = np.repeat(np.arange(lines + 1), [len(xy) for xy in spots])
    tilts = rng.normal(0, rng.uniform(0.03, 0.22), (lines + 1, 2)).clip(-0.4, 0.4)
    cloud = _scan(rng, scene, np.concatenate(spots), tilts[line])
    noise = log_uniform(rng, 0.01, 0.05 if density > 2 else 0.14)
    cloud.xyz += rng.normal(0, noise, cloud.xyz.shape) * [1.5, 1.5, 1]
    cloud["classification"][abs(cloud.xyz[:, :2]).max(1) > reach] = NEVER_CLASSIFIED
    return cloud


def make_scene(seed: int, side: float = 60.0) -> PointCloud:
    """Generate a synthetic aerial scan of houses, trees and cars on gentle hills.

    Args:
        seed: Chooses the scene. The same seed gives the same scan.
        side: The side of the square that it covers, from 1 to 1000 metres.

    Returns:
        A cloud of about 13 points per square metre, with float64 `xyz` [N, 3] in metres. Its
        attributes [N] are `intensity`, `return_number`, `number_of_returns` and `classification`,
        which holds the true ASPRS codes.

    >>> sorted(set(make_scene(0)["classification"].tolist()))
    [1, 2, 5, 6]
    """
    if not 1 <= side <= 1000:
        raise ValueError(f"side must be from 1 to 1000 metres, got {side}")
    rng = np.random.default_rng([2, seed])
    ground, reach = terrain.waves(rng, 60, 300, 0.06), side / 2
    buildings = make_buildings(rng, ground, max(reach - 8, 1), "houses", 0.6)
    scene = _Scene(ground, *_furnish(rng, ground, buildings, reach, (2, 110, 120, 0)), [])
    xy = rng.uniform(-reach, reach, (int(12 * side * side), 2))
    cloud = _scan(rng, scene, xy, np.broadcast_to(rng.normal(0, 0.04, 2), xy.shape))
    corner = (500_000 + reach, 5_000_000 + reach, 100)
    cloud.xyz = np.round(cloud.xyz + rng.normal(0, 0.03, cloud.xyz.shape) + corner, 2)
    return cloud
