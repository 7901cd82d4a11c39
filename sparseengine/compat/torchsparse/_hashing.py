"""The original's hash values. Programs sort by them, so they decide the order of rows."""

from __future__ import annotations

from typing import Any

import torch

from ..._compat_api import checks
from ._tensor_base import batch_first

# Those of the 64-bit FNV-1a hash, as signed integers.
_BASIS, _PRIME = 14695981039346656037 - 2**64, 1099511628211


def hashed(coords: Any, offsets: Any, batch_last: bool) -> torch.Tensor:
    """int64 [rows], or [offsets, rows] with each offset added to the three spatial columns."""
    batch, *axes = batch_first(coords, batch_last).T.contiguous()
    if offsets is not None:
        offsets = checks.as_tensor(offsets, "offsets")
        if offsets.dtype not in checks.INDEX_DTYPES or offsets.shape[1:] != (3,):
            raise ValueError(f"offsets must be integer [volume, 3], got {checks.describe(offsets)}")
        checks.check_device(offsets, "offsets", batch.device, "the coords are")
        axes = [axis + shifts[:, None] for axis, shifts in zip(axes, offsets.T, strict=True)]
    value: Any = _BASIS
    for column in (*axes, batch) if batch_last else (batch, *axes):
        value = (column.long().bitwise_and_(2**32 - 1) ^ value).mul_(_PRIME)
    return value
