"""Point records on disk, which can be fetched by area."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np


class Blocks:
    """Records with a field `xyz`, grouped into squares of `side`, in runs sorted by x."""

    def __init__(self, path: Path, dtype: np.dtype, side: float) -> None:
        self._path, self._dtype, self._side = path, dtype, side
        self._runs: dict[tuple[float, ...], list[slice]] = collections.defaultdict(list)
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
        self._runs.clear()
        self._size = 0

    def add(self, records: np.ndarray) -> None:
        if not len(records):
            return
        squares = np.floor(records["xyz"][:, :2] / self._side)
        order = np.lexsort((records["xyz"][:, 0], *squares.T))
        with open(self._path, "ab") as file:
            file.write(records.take(order).data)
        squares = squares[order]
        changes = 1 + np.flatnonzero((squares[1:] != squares[:-1]).any(1))
        for start, stop in itertools.pairwise([0, *changes.tolist(), len(records)]):
            self._runs[tuple(squares[start])].append(slice(self._size + start, self._size + stop))
        self._size += len(records)

    def _mapped(self) -> np.ndarray:
        # Mapped anew for each use, so that neither pages nor open files pile up.
        return np.asarray(np.memmap(self._path, self._dtype, "r"))

    def squares(self) -> Iterator[np.ndarray]:
        for runs in self._runs.values():
            stored = self._mapped()
            yield np.concatenate([stored[run] for run in runs])

    def within(self, low: np.ndarray, high: np.ndarray, every: int = 1) -> np.ndarray:
        """The records whose x and y lie from `low` to `high`, or one in `every` of them."""
        first, last = (np.floor(corner / self._side).tolist() for corner in (low, high))
        spans = (range(int(a), int(b) + 1) for a, b in zip(first, last, strict=True))
        runs = [run for square in itertools.product(*spans) for run in self._runs.get(square, ())]
        raw = f"V{self._dtype.itemsize}"  # numpy copies plain bytes much faster than fields
        found = [np.empty(0, raw)]
        stored = self._mapped() if runs else found[0]
        for run in runs:
            x = stored[run]["xyz"][:, 0]  # np.searchsorted would copy this strided view
            strip = stored[run][bisect.bisect_left(x, low[0]) : bisect.bisect(x, high[0]) : every]
            y = strip["xyz"][:, 1]
            found.append(strip.view(raw)[(y >= low[1]) & (y <= high[1])])
        return np.concatenate(found).view(self._dtype)
