"""The sites of a strided layer."""

from __future__ import annotations

from typing import Any

import torch

from ....._sites import Sites, coords_of
from ....._windows import window_of

__all__ = ["spdownsample"]


def spdownsample(
    _coords: torch.Tensor,
    stride: Any = 2,
    kernel_size: Any = 2,
    padding: Any = 0,
    spatial_range: Any = None,
    downsample_mode: str = "spconv",
) -> torch.Tensor:
    """The sorted coords that the "hashmap" mode makes. `spatial_range` is that of the output."""
    window = window_of(kernel_size, stride, padding, spatial_range, "hashmap", downsample_mode)
    key = window.sites_below(Sites.given(_coords, False), window.spatial_range)
    coords = coords_of(key, False)
    return coords if max(window.stride) > 1 else coords.unique(dim=0)
