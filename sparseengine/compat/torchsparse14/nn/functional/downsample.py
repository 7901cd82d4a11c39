"""The sites of a strided layer."""

from __future__ import annotations

from typing import Any

import torch

from ....torchsparse._sites import Sites
from ..._windows import window_of

__all__ = ["spdownsample"]


def spdownsample(
    coords: torch.Tensor, stride: Any = 2, kernel_size: Any = 2, tensor_stride: Any = 1
) -> torch.Tensor:
    """The coords of the output, sorted by batch index, x, y and z."""
    key = window_of(kernel_size, stride, tensor_stride).downsampled(Sites.given(coords, True))
    rows = key.coordinates
    return (rows if max(key.stride) > 1 else rows.unique(dim=0)).roll(-1, 1)
