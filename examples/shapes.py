"""Synthetic surfaces of simple solids, for classify.py and complete.py."""

from __future__ import annotations

import torch
from torch import Tensor

NAMES = ("ellipsoid", "box", "cylinder", "cone", "torus")


def _unit_surface(name: str, count: int) -> Tensor:
    direction = torch.nn.functional.normalize(torch.randn(count, 3))
    radius, height = direction[:, :2].norm(dim=1, keepdim=True), direction[:, 2:]
    if name == "torus":
        angle = torch.rand(count, 1) * 2 * torch.pi
        ring = direction[:, :2] / radius * (0.7 + 0.3 * angle.cos())
        return torch.cat([ring, 0.3 * angle.sin()], 1)
    # How far along each direction the surface of a convex solid lies is one over this.
    gauge = {
        "ellipsoid": torch.ones_like(radius),
        "box": direction.abs().amax(1, keepdim=True),
        "cylinder": torch.maximum(radius, height.abs()),
        "cone": torch.maximum(2 * radius + height, -height),
    }[name]
    return direction / gauge


def surface(name: str, count: int, turned: bool) -> Tensor:
    """[count, 3] points within [-1, 1] on a randomly stretched solid; `turned` also rotates it."""
    points = _unit_surface(name, count) * torch.empty(3).uniform_(0.6, 1)
    if not turned:
        return points
    skew = torch.randn(3, 3) * 2
    points = points @ torch.linalg.matrix_exp(skew - skew.T)
    return points / points.norm(dim=1).max()
