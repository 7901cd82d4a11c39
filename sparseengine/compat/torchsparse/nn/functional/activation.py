"""Activations, in place by default."""

from __future__ import annotations

from typing import Any

from torch.nn import functional

from ..._tensor_base import Voxels
from ..utils.apply import fapply

__all__ = ["leaky_relu", "relu", "silu"]


def relu(input: Voxels, inplace: bool = True) -> Any:
    return fapply(input, functional.relu, inplace)


def silu(input: Voxels, inplace: bool = True) -> Any:
    return fapply(input, functional.silu, inplace)


def leaky_relu(input: Voxels, negative_slope: float = 0.1, inplace: bool = True) -> Any:
    return fapply(input, functional.leaky_relu, negative_slope, inplace)
