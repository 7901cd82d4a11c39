"""The one class of the compiled module that programs use directly."""

from __future__ import annotations

from typing import Any

import torch

from ..._compat_api import checks
from ._hashing import hashed
from ._maps import padded
from ._tensor_base import batch_first
from .nn.functional.query import sphashquery
from .nn.utils.kernel import get_kernel_offsets

__all__ = ["GPUHashTable"]


class GPUHashTable:
    """Made from a capacity, or from zeroed tensors for its keys and values, which then hold it.

    Coordinates have the batch index last here. A lookup gives int32 rows counted from 1, with 0 for
    none, and is padded to a multiple of 128 rows.
    """

    def __init__(self, keys: Any, vals: torch.Tensor | None = None) -> None:
        if vals is None:
            capacity = checks.integer(keys, "the capacity", 0, checks.MAX_ROWS)
            keys, vals = torch.zeros(capacity, dtype=torch.int64), torch.zeros(capacity).int()
        checks.check_tensor(keys, "the keys", [None], keys, torch.int64)
        checks.check_tensor(vals, "the values", keys.shape, keys, torch.int32)
        self._keys, self._vals = keys, vals

    def insert_vals(self, keys: torch.Tensor) -> None:
        checks.check_tensor(keys, "the keys", [None], keys, torch.int64)
        self._keys, self._vals = self._keys.to(keys.device), self._vals.to(keys.device)
        start = int(self._vals.count_nonzero())
        end = start + len(keys)
        if end > len(self._keys):
            raise ValueError(f"{end} keys do not fit a table of capacity {len(self._keys)}")
        self._keys[start:end] = keys
        self._vals[start:end] = torch.arange(1, len(keys) + 1, device=keys.device)

    def insert_coords(self, coords: torch.Tensor) -> None:
        self.insert_vals(hashed(coords, None, True))

    def lookup_vals(self, keys: torch.Tensor) -> torch.Tensor:
        count = int(self._vals.count_nonzero())
        places = sphashquery(keys, self._keys[:count].to(keys.device))
        vals = torch.nn.functional.pad(self._vals[:count].to(keys.device), (0, 1))
        return padded(vals[places], 0)

    def lookup_coords(
        self, coords: torch.Tensor, kernel_sizes: Any, strides: Any, kernel_volume: int
    ) -> torch.Tensor:
        """[rows, volume]: what lies at coords * strides + each offset of the kernel."""
        rows = batch_first(coords, True).roll(-1, 1)
        offsets = get_kernel_offsets(kernel_sizes, device=rows.device)
        if len(offsets) != kernel_volume:
            raise ValueError(f"kernel_volume is {kernel_volume} for {len(offsets)} offsets")
        rows = rows * rows.new_tensor((*checks.per_axis(strides, 3, "strides"), 1))
        return self.lookup_vals(hashed(rows, offsets, True).T)
