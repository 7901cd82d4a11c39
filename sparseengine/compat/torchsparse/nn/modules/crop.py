"""Cropping."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..functional.crop import spcrop

__all__ = ["SparseCrop"]


class SparseCrop(nn.Module):
    """See `functional.spcrop`."""

    def __init__(self, coords_min: Any = None, coords_max: Any = None) -> None:
        super().__init__()
        self.coords_min, self.coords_max = coords_min, coords_max

    def forward(self, input: Any) -> Any:
        return spcrop(input, self.coords_min, self.coords_max)
