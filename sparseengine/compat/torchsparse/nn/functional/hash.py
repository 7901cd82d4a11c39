"""Hashes of coordinates."""

from __future__ import annotations

import torch

from ..._hashing import hashed

__all__ = ["sphash"]


def sphash(coords: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
    """int64 [N] for `coords` [N, 4], or [volume, N] with each of `offsets` [volume, 3] added."""
    return hashed(coords, offsets, False)
