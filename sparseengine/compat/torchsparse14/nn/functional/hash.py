"""Hashes of coordinates."""

from __future__ import annotations

import torch

from ....torchsparse._hashing import hashed

__all__ = ["sphash"]


def sphash(coords: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
    """As in version 2.1, but folded into 60 bits."""
    value = hashed(coords, offsets, True)
    return ((value >> 60) & 15) ^ (value & (2**60 - 1))
