"""Ties a `coords` tensor, which programs may replace or change, to a native coordinate set.

Native sets stay in units of the finest grid. So do the coordinates of version 1.4, while those of
version 2.1 are the native ones divided by the set's stride.
"""

from __future__ import annotations

from typing import Any

import torch

from ..._compat_api import (
    Cells,
    Grid,
    RowMap,
    checks,
    insert,
    key_of,
    merge_rows,
    move_rows,
    sites_of,
)
from ...key import CoordinateKey
from ...manager import CoordinateManager
from ._tensor_base import batch_first

ONES = 1, 1, 1


def _inserted(rows: torch.Tensor, step: Cells, batch_last: bool, sort: bool) -> tuple[Any, ...]:
    """The key, and the two maps of an insertion."""
    try:
        sites, first, inverse = insert(CoordinateManager(), rows, Grid(step, -1), sort)
    except ValueError as error:
        if not batch_last:
            raise
        raise ValueError(str(error).replace("column 0", "the last column")) from None
    return key_of(sites), first, inverse


def coords_of(key: CoordinateKey, batch_last: bool) -> torch.Tensor:
    """A new tensor, in the conventions of one version."""
    rows = sites_of(key).coordinates()
    if batch_last:
        return rows.roll(-1, 1)
    # Column by column, since a tuple copied to a GPU would make the host wait.
    return torch.stack([rows[:, axis] // step for axis, step in enumerate((1, *key.stride))], 1)


def merged(
    feats: torch.Tensor, rows: torch.Tensor, batch_last: bool, reduce: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Features and coords of the distinct rows, which have the batch index first, in order."""
    key, first, inverse = _inserted(rows, ONES, batch_last, True)
    return merge_rows(feats, first, inverse, reduce), coords_of(key, batch_last)


class Sites:
    """A native set, and the rows that a program sees. `first` and `inverse` relate the two if the
    program's rows repeat."""

    def __init__(
        self,
        key: CoordinateKey,
        batch_last: bool,
        coords: torch.Tensor | None = None,
        first: torch.Tensor | None = None,
        inverse: torch.Tensor | None = None,
    ) -> None:
        self.key, self.batch_last, self.first, self.inverse = key, batch_last, first, inverse
        self.snapshot = coords_of(key, batch_last) if coords is None else coords.clone()
        self._watch(self.snapshot.clone() if coords is None else coords)

    @staticmethod
    def given(coords: Any, batch_last: bool, step: Cells = ONES) -> Sites:
        """Checks and inserts a program's coords, `step` apart."""
        rows = batch_first(coords, batch_last)
        if step != ONES:
            rows = checks.int32_coordinates(rows * torch.tensor((1, *step), device=rows.device))
        key, first, inverse = _inserted(rows, step, batch_last, False)
        return Sites(key, batch_last, coords, first, inverse)

    def _watch(self, coords: torch.Tensor) -> None:
        # An inference tensor does not count its changes, so its values are compared each time.
        self._watched, self._version = coords, None if coords.is_inference() else coords._version

    def is_watching(self, coords: Any) -> bool:
        """Whether this very tensor is known to be unchanged."""
        counted = coords is self._watched and self._version is not None
        return counted and self._version == coords._version

    def holds(self, coords: Any) -> bool:
        if self.is_watching(coords):
            return True
        own = self.snapshot
        alike = isinstance(coords, torch.Tensor) and coords.dtype == own.dtype
        if not (alike and coords.device == own.device and torch.equal(coords, own)):
            return False
        self._watch(coords)
        return True

    def coords(self) -> torch.Tensor:
        """The tensor to hand to a program: the same one, until the program writes to it."""
        if not self.holds(self._watched):
            self._watch(self.snapshot.clone())
        return self._watched

    def distinct(self, feats: torch.Tensor) -> torch.Tensor:
        """From one row per coordinate to one per site."""
        return merge_rows(feats, self.first, self.inverse, "first")

    def spread(self, feats: torch.Tensor) -> torch.Tensor:
        """From one row per site to one per coordinate."""
        if self.inverse is None:
            return feats
        return move_rows(feats, RowMap(self.inverse, None, len(self.key), len(self.inverse)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_version": None}  # A copied tensor starts counting again.
