"""The sites of a generative layer."""

from __future__ import annotations

from typing import Any

import torch

from ....._windows import window_of

__all__ = ["spupsample_generative"]


def spupsample_generative(
    _coords: torch.Tensor,
    stride: Any = 2,
    kernel_size: Any = 2,
    padding: Any = 0,
    spatial_range: Any = None,
) -> torch.Tensor:
    """Sorted coords * stride + every offset, clamped to `spatial_range`, which is the output's."""
    window = window_of(kernel_size, stride, padding, spatial_range)
    return window.coords_above(_coords, window.spatial_range)
