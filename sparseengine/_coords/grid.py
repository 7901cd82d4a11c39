"""The grid that a coordinate set lies on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from .._arguments import (
    INT32_MAX,
    INT32_MIN,
    MAX_BATCH_SIZE,
    Floats,
    Ints,
    Origins,
    floats_per_axis,
    has_axes,
    integer,
    per_axis,
)

Cells = tuple[int, ...]
Bounds = tuple[Cells, Cells]
BoundsLike = Sequence[int] | Sequence[Sequence[int]]
Position = tuple[float, ...]
# One for the whole batch, or one for each item if they differ.
Origin = Position | tuple[Position, ...]


class Grid(NamedTuple):
    stride: Cells
    batch_size: int
    # Lower and upper (excluded), in units of the finest grid and multiples of the stride.
    bounds: Bounds | None = None
    voxel_size: tuple[float, ...] | None = None
    origin: Origin | None = None

    @property
    def origin_count(self) -> int | None:
        """The number of origins, if each batch item has its own."""
        return len(self.origin) if self.origin and isinstance(self.origin[0], tuple) else None

    def origins(self) -> tuple[Position, ...]:
        """Each item's origin, or else the one for all, which is 0 if there is none."""
        origins = self.origin if self.origin_count else (self.origin or (0.0,) * len(self.stride),)
        return cast(tuple[Position, ...], origins)

    def origins_at(self, batch: torch.Tensor) -> torch.Tensor:
        """float64 [N, D] for N batch indices, or [1, D] for all."""
        table = torch.tensor(self.origins(), dtype=torch.float64, device=batch.device)
        # A point beyond the last item lies in no site, wherever it is counted from.
        return table if len(table) == 1 else table[batch.clamp(max=len(table) - 1)]


def merged_origins(origins: Sequence[Position]) -> Origin:
    return origins[0] if len(set(origins)) == 1 else tuple(origins)


def _parse_origin(origin: Any, ndim: int, batch_size: int) -> tuple[Origin, int]:
    """The origin, and the batch size, which a list of origins settles."""
    rows = origin.tolist() if isinstance(origin, torch.Tensor | np.ndarray) else origin
    is_nested = isinstance(rows, list | tuple) and len(rows) > 0 and all(map(has_axes, rows))
    if getattr(origin, "shape", None) == (0, ndim) and batch_size <= 0:
        return (0.0,) * ndim, 0
    if not is_nested:
        return floats_per_axis(origin, ndim, "origin"), batch_size
    if batch_size not in (-1, len(rows)):
        raise ValueError(f"got {len(rows)} origins for {batch_size} batch items")
    return merged_origins([floats_per_axis(row, ndim, "origin") for row in rows]), len(rows)


def scaled(first: Cells, second: Cells) -> Cells:
    return tuple([a * b for a, b in zip(first, second, strict=True)])


def divided(first: Cells, second: Cells) -> Cells:
    return tuple([a // b for a, b in zip(first, second, strict=True)])


def covering(bounds: Bounds | None, stride: Cells) -> Bounds | None:
    """The least bounds on the lattice of `stride` that hold `bounds`."""
    if bounds is None:
        return None
    return (
        tuple([low // step * step for low, step in zip(bounds[0], stride, strict=True)]),
        tuple([-(-high // step) * step for high, step in zip(bounds[1], stride, strict=True)]),
    )


def parse_bounds(bounds: Any, ndim: int) -> Bounds | None:
    """From (lower, upper), or from upper alone with lower 0."""
    if bounds is None:
        return None
    if isinstance(bounds, torch.Tensor | np.ndarray):
        bounds = bounds.tolist()
    is_pair = isinstance(bounds, Sequence) and len(bounds) == 2 and any(map(has_axes, bounds))
    # A coarse cell may reach past the last int32 coordinate.
    lower, upper = (
        per_axis(side, ndim, "bounds", 2 * INT32_MIN, 2 * (INT32_MAX + 1))
        for side in (bounds if is_pair else (0, bounds))
    )
    if any(low > high for low, high in zip(lower, upper, strict=True)):
        raise ValueError(f"the lower bounds {lower} lie above the upper bounds {upper}")
    return lower, upper


def parse_grid(
    ndim: int,
    stride: Ints,
    batch_size: int | None,
    bounds: BoundsLike | None,
    voxel_size: Floats | None,
    origin: Origins | None,
) -> Grid:
    """A batch size of -1 stands for one that is still to be read off the coordinates."""
    steps = per_axis(stride, ndim, "stride")
    items = -1 if batch_size is None else integer(batch_size, "batch_size", 0, MAX_BATCH_SIZE)
    placed, items = (None, items) if origin is None else _parse_origin(origin, ndim, items)
    return Grid(
        steps,
        items,
        covering(parse_bounds(bounds, ndim), steps),
        None if voxel_size is None else floats_per_axis(voxel_size, ndim, "voxel_size", True),
        placed,
    )


def hull(grids: Sequence[Grid]) -> Bounds | None:
    """Bounds around those of all grids, if all have some."""
    boxes = [grid.bounds for grid in grids if grid.bounds is not None]
    if len(boxes) < len(grids):
        return None
    lowers, uppers = zip(*boxes, strict=True)
    return tuple(map(min, zip(*lowers, strict=True))), tuple(map(max, zip(*uppers, strict=True)))


def told_apart(first: Any, second: Any) -> tuple[str, str]:
    """Two unequal values, for a message. Of origins for each item, the first that differs."""
    counts = [len(value) if value and has_axes(value[0]) else None for value in (first, second)]
    if counts == [None, None]:
        return str(first), str(second)
    if None not in counts and counts[0] != counts[1]:
        return f"for {counts[0]} items", f"for {counts[1]} items"
    most = counts[0] or counts[1] or 0
    a, b = (v if n else (v,) * most for v, n in zip((first, second), counts, strict=True))
    item = next(i for i in range(most) if a[i] != b[i])
    return f"{a[item]} in item {item}", str(b[item])


def check_same_space(first: Grid, second: Grid) -> None:
    if len(first.stride) != len(second.stride):
        raise ValueError(
            f"cannot combine {len(first.stride)}D sites with {len(second.stride)}D sites"
        )
    for name in ("voxel_size", "origin"):
        a, b = getattr(first, name), getattr(second, name)
        if a is not None and b is not None and a != b:
            a, b = told_apart(a, b)
            raise ValueError(f"cannot combine sites of {name} {a} with sites of {name} {b}")


def check_same_grid(first: Grid, second: Grid) -> None:
    check_same_space(first, second)
    if first.stride != second.stride:
        raise ValueError(
            f"cannot combine sites of stride {first.stride} with sites of stride {second.stride}"
        )


def joined(grids: Sequence[Grid]) -> Grid:
    """The grid of a union."""
    result = grids[0]
    for grid in grids[1:]:
        check_same_grid(result, grid)
        result = result._replace(
            batch_size=torch.sym_max(result.batch_size, grid.batch_size),
            voxel_size=result.voxel_size or grid.voxel_size,
            origin=result.origin or grid.origin,
        )
    return result._replace(bounds=hull(grids))
