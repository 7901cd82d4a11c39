"""A table from integers to numbers, kept as a native coordinate set."""

from __future__ import annotations

import torch

from ...._compat_api import checks
from .._sites import new_grid

__all__ = ["HashTable"]


def _as_sites(keys: torch.Tensor) -> torch.Tensor:
    """Each 16 bits of a key are one coordinate."""
    parts = torch.stack([keys.long() >> shift & 0xFFFF for shift in (48, 32, 16, 0)], 1)
    return torch.nn.functional.pad(parts.int(), (1, 0))


class HashTable:
    """Items keep the order of their insertion. The table grows as needed, whatever `max_size`.

    >>> table = HashTable(torch.device("cpu"), torch.int64, torch.int64)
    >>> table.insert(torch.tensor([7, 3]), torch.tensor([70, 30]))
    >>> [part.tolist() for part in table.query(torch.tensor([3, 4]))]
    [[30, 0], [False, True]]
    """

    def __init__(
        self,
        device: torch.device,
        key_dtype: torch.dtype,
        value_dtype: torch.dtype,
        max_size: int = -1,
    ) -> None:
        if key_dtype not in (torch.int32, torch.int64):
            raise TypeError(f"key_dtype must be int32 or int64, got {key_dtype}")
        self.key_dtype, self.value_dtype = key_dtype, value_dtype
        self._keys = torch.empty(0, dtype=key_dtype, device=device)
        self._values = self._keys.to(value_dtype)
        self.insert(self._keys)

    def _check(self, keys: torch.Tensor, values: torch.Tensor | None) -> torch.Tensor:
        """The values, or zeros in their place."""
        if checks.as_tensor(keys, "keys").ndim != 1 or keys.dtype != self.key_dtype:
            raise TypeError(f"keys must be {self.key_dtype} [N], got {checks.describe(keys)}")
        checks.check_device(keys, "keys", self._keys.device, "the table is")
        if values is None:
            return self._values.new_zeros(len(keys))
        if (
            checks.as_tensor(values, "values").shape != keys.shape
            or values.dtype != self.value_dtype
        ):
            raise TypeError(
                f"values must be {self.value_dtype} [{len(keys)}], got {checks.describe(values)}"
            )
        return values

    def _rows(self, keys: torch.Tensor) -> torch.Tensor:
        return self._sites.manager.locate(self._sites, _as_sites(keys))

    def insert(self, keys: torch.Tensor, values: torch.Tensor | None = None) -> None:
        """A key keeps its first value, which is zero if none is given."""
        values = torch.cat([self._values, self._check(keys, values)])
        keys = torch.cat([self._keys, keys])
        grid = new_grid(_as_sites(keys), 2**16, 1)
        first = slice(None) if grid.first is None else grid.first
        self._sites, self._keys, self._values = grid.key, keys[first], values[first]

    def query(
        self, keys: torch.Tensor, values: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The values, written into `values` if that is given, and a mask of the absent keys."""
        values, rows = self._check(keys, values), self._rows(keys)
        values[rows >= 0] = self._values[rows[rows >= 0]]
        return values, rows < 0

    def insert_exist_keys(self, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Replaces the values of the keys that are present, and marks the others with a uint8 1."""
        values, rows = self._check(keys, values), self._rows(keys)
        self._values[rows[rows >= 0]] = values[rows >= 0]
        return (rows < 0).byte()

    def assign_arange_(self) -> torch.Tensor:
        """Numbers the items from 0, and returns their count as [1]."""
        self._values = torch.arange(len(self._keys)).to(self._values)
        return self.items()[2]

    def items(self, max_size: int = -1) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """All keys, their values, and their count as [1]."""
        count = torch.tensor([len(self._keys)], device=self._keys.device)
        return self._keys.clone(), self._values.clone(), count
