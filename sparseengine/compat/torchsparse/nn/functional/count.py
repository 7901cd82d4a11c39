"""Counts the points of each voxel."""

from __future__ import annotations

from typing import Any

import torch

from ....._compat_api import RowMap, checks, tracing
from ..._indices import checked_rows

__all__ = ["spcount"]


@tracing.untraced
def spcount(coords: torch.Tensor, num: Any) -> torch.Tensor:
    """int32 [num]: how often each row number occurs in `coords` [N]. Negative ones do not count."""
    count = checks.integer(num, "num", 0, checks.MAX_ROWS)
    rows = checked_rows(coords, "the voxel of each point", 1, count)
    return RowMap(None, rows, len(rows), count).counts(rows.device)[:, 0].int()
