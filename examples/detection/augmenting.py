"""Changes that points and their boxes undergo together."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def moved(
    points: Tensor, boxes: Tensor, angle: float, mirror: float, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Multiply y by `mirror`, which is 1 or -1, then turn and scale about the sensor."""
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = scale * torch.tensor([[cos, sin, 0], [-sin * mirror, cos * mirror, 0], [0, 0, 1]])
    centers, sizes, yaws = boxes.split([3, 3, 1], 1)
    return points @ matrix, torch.cat([centers @ matrix, scale * sizes, yaws * mirror + angle], 1)
