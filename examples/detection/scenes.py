"""Synthetic street scenes, ray-cast from a 64-beam sensor at the origin.

Everything is built from upright blocks on sloping ground. A ray returns the first surface it meets,
so objects hide one another and show only the sides that face the sensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparseengine import ops

from .augmenting import moved

CAR_RANGE = 30.0
LEAST_RETURNS = 10  # A car hit by fewer rays counts as hidden, and gets no box.

_SENSOR_RANGE = 46.0
_ELEVATIONS = np.radians(np.r_[np.linspace(2, -8.3, 32), np.linspace(-8.8, -24.3, 32)])
_COLUMNS = 1024


class Scene(NamedTuple):
    points: Tensor  # [P, 3]
    cars: Tensor  # [M, 7]: x, y, z of the centre, length, width, height, yaw.
    distractors: Tensor  # [K, 7]: things of a car's size that are not cars.


class _Block(NamedTuple):
    """A part of an object, in the object's own frame."""

    length: float
    width: float
    bottom: float
    top: float
    along: float = 0.0
    across: float = 0.0
    clear: float = 0.0  # The share of rays that pass through, as through glass or leaves.
    rough: float = 0.0  # How deep a ray may enter before it returns.


_Uniform = Callable[[float, float], float]


def _car_size(uniform: _Uniform) -> tuple[float, float, float]:
    return uniform(3.5, 4.9), uniform(1.55, 1.95), uniform(1.35, 1.8)


def _car(uniform: _Uniform) -> list[_Block]:
    length, width, height = _car_size(uniform)
    waist, cabin = height * uniform(0.52, 0.64), length * uniform(0.45, 0.72)
    shift = -uniform(0.1, 0.8) * (length - cabin) / 2
    rough = uniform(0.02, 0.15)
    return [
        _Block(length, width * 0.8, 0.25, waist * 0.8, rough=rough),
        _Block(length * 0.9, width, 0.2, waist, clear=uniform(0, 0.3), rough=rough),
        _Block(cabin, width * 0.85, waist, height - 0.1, shift, 0, uniform(0.2, 0.8), 0.3),
        _Block(cabin * 0.75, width * 0.75, height - 0.1, height, shift),
        *(
            _Block(0.55, 0.2, 0, 0.3, length * end, (width - 0.2) * side)
            for end in (-0.3, 0.3)
            for side in (-0.5, 0.5)
        ),
    ]


def _container(uniform: _Uniform) -> list[_Block]:
    length, width, height = _car_size(uniform)
    return [_Block(length, width, 0, height)]


def _bush(uniform: _Uniform) -> list[_Block]:
    length, width, height = _car_size(uniform)
    clear = uniform(0, 0.5)
    return [
        _Block(length, width, 0, height * uniform(0.5, 1), clear=clear, rough=uniform(0.3, 0.9)),
        _Block(length * uniform(0.3, 1), width * 0.7, 0, height, clear=clear, rough=0.7),
    ]


def _building(uniform: _Uniform) -> list[_Block]:
    return [_Block(uniform(5, 18), uniform(3, 8), 0, uniform(2.5, 8), rough=uniform(0, 0.1))]


def _fence(uniform: _Uniform) -> list[_Block]:
    size = uniform(2, 12), uniform(0.1, 0.9)
    return [_Block(*size, 0, uniform(0.5, 2), clear=uniform(0, 0.7), rough=uniform(0, size[1]))]


def _tree(uniform: _Uniform) -> list[_Block]:
    trunk, crown, fork = uniform(0.15, 0.5), uniform(1, 3.5), uniform(0.8, 3)
    return [_Block(trunk, trunk, 0, fork), _Block(crown, crown, fork, 6, clear=0.4, rough=1)]


def _post(uniform: _Uniform) -> list[_Block]:
    return [_Block(uniform(0.1, 1.2), uniform(0.1, 0.7), 0, uniform(0.6, 3), rough=0.1)]


def _pavement(uniform: _Uniform) -> list[_Block]:
    return [_Block(uniform(4, 20), uniform(1, 3), -0.3, uniform(0.08, 0.35), rough=uniform(0, 0.4))]


# What to place, how many at most, and how near the sensor.
_STOCK = [
    (_building, 5, 14),
    (_car, 30, 3),
    (_container, 5, 4),
    (_bush, 6, 4),
    (_fence, 8, 5),
    (_tree, 10, 4),
    (_post, 16, 3),
    (_pavement, 6, 4),
]


class _Sweep:
    """The distance at which each ray has ended so far, and on which object."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.azimuths = (np.arange(_COLUMNS)[:, None] + rng.random(64)) * (2 * np.pi / _COLUMNS)
        self.rises = np.tan(_ELEVATIONS + rng.normal(0, 0.001, 64))  # Per metre over the ground.
        self.slope, self.level = rng.normal(0, 0.012, 2), -rng.uniform(1.6, 1.9)
        self.cos, self.sin = np.cos(self.azimuths), np.sin(self.azimuths)
        descent = self.slope[0] * self.cos + self.slope[1] * self.sin - self.rises
        self.distances = -self.level / np.maximum(descent, 1e-6)
        self.owners = np.full(self.distances.shape, -1)

    def ground(self, x: float, y: float) -> float:
        return self.level + self.slope[0] * x + self.slope[1] * y

    def cast(self, owner: int, box: list[float], blocks: list[_Block]) -> None:
        x, y, _, length, width, _, yaw = box
        spread = math.asin(min(1, math.hypot(length, width) / 2 / math.hypot(x, y)))
        spread = math.pi if spread == math.pi / 2 else spread
        ends = (math.atan2(y, x) + np.array([-spread, spread])) * (_COLUMNS / 2 / math.pi)
        columns = np.arange(math.floor(ends[0]), math.ceil(ends[1])) % _COLUMNS
        cos, sin = math.cos(yaw), math.sin(yaw)
        ray_x, ray_y = self.cos[columns], self.sin[columns]
        rays = ray_x * cos + ray_y * sin, ray_y * cos - ray_x * sin, self.rises
        per_metre = [1 / np.where(ray == 0, 1e-12, ray) for ray in rays]
        u, v, base = x * cos + y * sin, y * cos - x * sin, self.ground(x, y)
        nearest = before = self.distances[columns]
        for b in blocks:
            middles = u + b.along, v + b.across, base + (b.bottom + b.top) / 2
            enter, leave = np.zeros_like(before), np.full_like(before, np.inf)
            sides = b.length, b.width, b.top - b.bottom
            for middle, side, rate in zip(middles, sides, per_metre, strict=True):
                enter = np.maximum(enter, middle * rate - side / 2 * abs(rate))
                leave = np.minimum(leave, middle * rate + side / 2 * abs(rate))
            passing, depth = self.rng.random((2, *before.shape))
            enter += b.rough * depth
            nearest = np.where(
                (enter < np.minimum(leave, nearest)) & (passing >= b.clear), enter, nearest
            )
        self.distances[columns] = nearest
        self.owners[columns] = np.where(nearest < before, owner, self.owners[columns])

    def returns(self) -> tuple[np.ndarray, np.ndarray]:
        shape = self.distances.shape
        kept = (self.distances < _SENSOR_RANGE) & (self.rng.random(shape) > 0.05)
        rays = np.stack([self.cos, self.sin, np.broadcast_to(self.rises, shape)], -1)[kept]
        points = rays * (self.distances[kept] + self.rng.normal(0, 0.02, len(rays)))[:, None]
        return points, self.owners[kept]


def make_scene(seed: int | tuple[int, ...]) -> Scene:
    rng = np.random.default_rng(seed)
    sweep, kinds, shapes, boxes = _Sweep(rng), [], [], []
    for kind, most, nearest in _STOCK:
        for _ in range(rng.integers(most // 2, most + 1)):
            blocks = kind(rng.uniform)
            distance, bearing = rng.uniform(nearest, CAR_RANGE), rng.uniform(0, 2 * math.pi)
            x, y = distance * math.cos(bearing), distance * math.sin(bearing)
            size = [max(getattr(b, side) for b in blocks) for side in ("length", "width", "top")]
            boxes.append(
                [x, y, sweep.ground(x, y) + size[2] / 2, *size, rng.uniform(-math.pi, math.pi)]
            )
            kinds.append(kind)
            shapes.append(blocks)

    # Suppression in order of placing drops whatever touches an earlier object, or the sensor's car.
    placed = torch.tensor(boxes, dtype=torch.float32)
    spaced = torch.cat([torch.tensor([[0.0, 0, 0, 4, 3, 1, 0]]), placed])
    spaced[:, 3:5] += 0.3
    standing = (ops.nms3d(spaced, -torch.arange(len(spaced)), 0)[1:] - 1).tolist()
    for index in standing:
        sweep.cast(index, boxes[index], shapes[index])
    points, owners = sweep.returns()
    hits = np.bincount(owners[owners >= 0], minlength=len(boxes))
    seen = [index for index in standing if hits[index] >= LEAST_RETURNS]
    return Scene(
        torch.from_numpy(points).float(),
        placed[[index for index in seen if kinds[index] is _car]],
        placed[[index for index in seen if kinds[index] in (_container, _bush)]],
    )


def augmented(scene: Scene, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """The points and cars of a scene, turned about the sensor and mirrored at random."""
    angle, mirror = rng.uniform(0, 2 * math.pi), float(rng.choice([-1, 1]))
    return moved(scene.points, scene.cars, angle, mirror)
