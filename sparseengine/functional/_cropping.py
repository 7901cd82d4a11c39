"""Spatial slicing. Positions count cells: coordinates divided by the stride."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._arguments import INT32_MAX, INT32_MIN, int32_coordinates, integer
from .._coords.grid import merged_origins
from .._coords.live import insert
from .._primitives.reduce import move_rows
from .._torch.tracing import untraced_if_live
from ._dense import cell_bounds, cells_of, dense_window
from ._operands import check_sparse

if TYPE_CHECKING:
    from ..tensor import SparseTensor

_Range = tuple[int | None, int | None, int]  # Start, stop and step; None leaves that end as it is.


def _position(value: Any, name: str) -> int | None:
    return None if value is None else integer(value, name, INT32_MIN, INT32_MAX + 1)


def _closed(x: SparseTensor, ranges: Sequence[_Range]) -> list[range]:
    """Open ends run to the bounds, or else as far as the dense form does."""
    first, sizes = dense_window(x._sites)
    closed = []
    for axis, ((start, stop, step), low, size) in enumerate(zip(ranges, first, sizes, strict=True)):
        high = low + size
        if x.bounds is None and None in (start, stop):
            low, high = (
                min(low, low if stop is None else stop),
                max(high, high if start is None else start),
            )
        start, stop = low if start is None else start, high if stop is None else stop
        if start > stop or (x.bounds is not None and not low <= start <= stop <= high):
            raise ValueError(
                f"cells {start}:{stop} are out of range on axis {axis}, which spans {low}:{high}"
            )
        closed.append(range(start, stop, step))
    return closed


def _take(x: SparseTensor, ranges: Sequence[_Range]) -> SparseTensor:
    sites = x._sites.live()
    axes, cells, grid = _closed(x, ranges), cells_of(sites), sites.grid
    start, stop, step = cells.new_tensor([[axis.start, axis.stop, axis.step] for axis in axes]).T
    mask = ((cells >= start) & (cells < stop) & ((cells - start) % step == 0)).all(1)

    # A step makes the grid coarser, and its sites must then be multiples of the new stride.
    stride = tuple(axis.step * old for axis, old in zip(axes, grid.stride, strict=True))
    shift = [axis.start % axis.step * old for axis, old in zip(axes, grid.stride, strict=True)]
    lower = tuple(axis.start // axis.step * new for axis, new in zip(axes, stride, strict=True))
    upper = tuple(low + len(axis) * new for low, axis, new in zip(lower, axes, stride, strict=True))
    sliced = grid._replace(stride=stride, bounds=(lower, upper))
    if stride == grid.stride:
        kept, rows = sites.select(mask, sliced.bounds)
        return x._on_sites(kept, move_rows(x.features, rows))

    kept, rows = sites.select(mask)
    if any(shift) and (grid.origin or grid.voxel_size):
        size = grid.voxel_size or (1.0,) * x.ndim
        origins = [
            tuple(o + s * v for o, s, v in zip(origin, shift, size, strict=True))
            for origin in grid.origins()
        ]
        sliced = sliced._replace(origin=merged_origins(origins))
    moved = kept.coordinates().long() - cells.new_tensor([0, *shift])
    relative = None if any(shift) else sites
    coarse = insert(x.manager, int32_coordinates(moved), sliced, False, relative).sites
    return x._on_sites(coarse, move_rows(x.features, rows))


@untraced_if_live
def crop(
    x: SparseTensor, begin: Sequence[int | None] | None, size: Sequence[int | None] | None
) -> SparseTensor:
    """Keep the sites inside a box of cells. A cell is a coordinate divided by the stride.

    Args:
        x: A sparse tensor with features [rows, C]. If it has bounds, the box must lie inside them.
        begin: The first cell on each spatial axis. None, for one axis or for all, starts where the
            axis does.
        size: The number of cells on each spatial axis. None, for one axis or for all, runs to the
            end of the axis, and so does an entry of -1.

    Returns:
        A sparse tensor with features [kept rows, C], in their order and dtype. Coordinates stay as
        they are and the box becomes the bounds, so `to_dense` gives the slice of the dense tensor.

    >>> x = se.SparseTensor.from_dense(torch.tensor([[[1.0, 2.0, 3.0]]]))
    >>> crop(x, [1], [-1]).to_dense().tolist()
    [[[2.0, 3.0]]]
    """
    check_sparse(x, "crop")
    starts, sizes = (
        _entries(x, values, name) for values, name in ((begin, "begin"), (size, "size"))
    )
    ranges: list[_Range] = []
    for axis, (start, count) in enumerate(zip(starts, sizes, strict=True)):
        start = _position(start, "begin")
        if count is None or integer(count, "size", -1, 2**32) == -1:
            ranges.append((start, None, 1))
        else:
            start = dense_window(x._sites)[0][axis] if start is None else start
            ranges.append((start, start + int(count), 1))
    return _take(x, ranges)


def _entries(x: SparseTensor, values: Any, name: str) -> Sequence[Any]:
    if values is None:
        return [None] * x.ndim
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence) or len(values) != x.ndim:
        raise ValueError(
            f"{name} must have one entry for each of the {x.ndim} axes, got {values!r}"
        )
    return values


@untraced_if_live
def slice_cells(x: SparseTensor, index: Any) -> SparseTensor:
    """`x[index]`: one start:stop:step per spatial axis, with an optional ellipsis."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(isinstance(item, slice) or item is Ellipsis for item in items):
        raise TypeError(
            "a SparseTensor takes start:stop:step slices of its spatial axes; "
            "functional.prune selects rows and unbind() separates batch items"
        )
    given = sum(item is not Ellipsis for item in items)
    if given > x.ndim or len(items) - given > 1:
        raise ValueError(f"got {len(items)} slices for {x.ndim} spatial axes")
    gap = items.index(Ellipsis) if given < len(items) else len(items)
    items[gap : gap + 1] = [slice(None)] * (x.ndim - given)

    bounds = cell_bounds(x._sites)
    ranges: list[_Range] = []
    for axis, item in enumerate(items):
        ends = [_position(item.start, "start"), _position(item.stop, "stop")]
        if bounds is not None and bounds[0][axis] >= 0:
            # No cell is negative here, so a negative position counts from the end, as in torch.
            ends = [end + bounds[1][axis] if end is not None and end < 0 else end for end in ends]
        ranges.append((ends[0], ends[1], integer(1 if item.step is None else item.step, "step")))
    return _take(x, ranges)
