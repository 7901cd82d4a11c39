"""Checks the row numbers that programs pass."""

from __future__ import annotations

import torch

from ..._compat_api import checks


def checked_rows(value: object, name: str, ndim: int, end: int) -> torch.Tensor:
    """Contiguous int32 below `end`, with -1 for any negative entry."""
    rows = checks.as_indices(value, name)
    if ndim == 1 and rows.shape[1:] == (1,):  # As from a lookup with a kernel of size 1.
        rows = rows[:, 0]
    if rows.dtype not in checks.INDEX_DTYPES or rows.ndim != ndim:
        raise ValueError(f"{name} must be integers with {ndim} axes, got {checks.describe(rows)}")
    rows = rows.long().clamp(min=-1)
    checks.check_range(rows, name, -1, end)
    return rows.int().contiguous()
