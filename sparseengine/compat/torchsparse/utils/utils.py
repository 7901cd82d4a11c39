"""Converts arguments."""

from __future__ import annotations

from typing import Any

import torch

from ...._compat_api import checks

__all__ = ["make_divisible", "make_ntuple", "make_tensor"]


def make_ntuple(x: Any, ndim: int) -> tuple[Any, ...]:
    """`ndim` values, from one for all or from a list, a tuple or a tensor."""
    if type(x) is tuple and len(x) == ndim:
        return x
    if hasattr(x, "tolist"):
        x = x.flatten().tolist() if x.ndim else x.item()
    if not isinstance(x, list | tuple):
        return (checks.integer(x, "a single size", checks.INT32_MIN, checks.INT32_MAX),) * ndim
    if len(x) != ndim:
        raise ValueError(f"expected one integer or {ndim} of them, got {x}")
    return tuple(x)


def make_tensor(x: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    return torch.tensor(x, dtype=dtype, device=device)


def make_divisible(x: int, divisor: int) -> int:
    """The first multiple of `divisor` from `x` on."""
    return -(-x // divisor) * divisor
