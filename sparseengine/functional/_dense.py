"""Between sparse tensors and torch's dense and COO tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from .._arguments import (
    INT32_MAX,
    INT32_MIN,
    MAX_AXES,
    MAX_DENSE_ELEMENTS,
    Ints,
    as_tensor,
    choice,
    integer,
    per_axis,
)
from .._coords.grid import Cells, Grid, divided
from .._coords.live import insert
from .._coords.sites import Sites
from .._primitives.reduce import REDUCTIONS, merge_rows
from .._recording import as_scalar, is_recording, item_count, required
from .._torch.tracing import untraced_if_live
from ..key import CoordinateKey, key_of
from ..manager import CoordinateManager
from ._operands import check_sparse

if TYPE_CHECKING:
    from ..tensor import SparseTensor


def cells_of(sites: Sites) -> torch.Tensor:
    """int64 [rows, D]: the coordinates in units of the stride."""
    coordinates = sites.coordinates()[:, 1:].long()
    return (
        coordinates
        if max(sites.stride) == 1
        else coordinates // coordinates.new_tensor(sites.stride)
    )


def cell_bounds(sites: Sites) -> tuple[Cells, Cells] | None:
    if sites.bounds is None:
        return None
    lower, upper = sites.bounds
    return divided(lower, sites.stride), divided(upper, sites.stride)


def dense_window(
    sites: Sites, shape: Sequence[int] | None = None, begin: Ints | None = None
) -> tuple[Cells, Cells]:
    """(first cell, shape) of the dense form, which is checked to hold every site."""
    bounds = cell_bounds(sites)
    if bounds is not None and shape is None and begin is None:
        return bounds[0], tuple(high - low for low, high in zip(*bounds, strict=True))
    if is_recording():
        return _recorded_window(sites, shape, begin)
    low, high = (
        (side.tolist() for side in cells_of(sites).aminmax(dim=0)) if sites.rows else ([], [])
    )
    if low and type(low[0]) is torch.SymInt:
        raise NotImplementedError(
            "in an exported program, a dense tensor takes its shape from the input's bounds: "
            "give the input bounds=, and pass neither shape nor begin"
        )
    if begin is not None:
        first = per_axis(begin, len(sites.stride), "begin", INT32_MIN, INT32_MAX)
    elif bounds is not None:
        first = bounds[0]
    else:
        first = (
            tuple(min(cell, 0) for cell in low)
            if low and shape is None
            else (0,) * len(sites.stride)
        )
    if shape is None:
        ends = bounds[1] if bounds else [cell + 1 for cell in high] or first
        shape = [max(end - start, 0) for start, end in zip(first, ends, strict=True)]
    sizes = per_axis(shape, len(sites.stride), "shape", 0, 2**32)
    if any(
        a < start or b >= start + size
        for a, b, start, size in zip(low, high, first, sizes, strict=False)
    ):
        raise ValueError(
            f"cells from {tuple(low)} to {tuple(high)} do not fit a dense shape of {sizes} that "
            f"begins at {first}; "
            "crop the tensor, or pass another shape or begin"
        )
    return first, sizes


def _recorded_window(
    sites: Sites, shape: Sequence[int] | None, begin: Ints | None
) -> tuple[Cells, Cells]:
    """As `dense_window`, with symbols for what depends on the sites. `_fitting` has the check."""
    bounds, ndim, axes = cell_bounds(sites), len(sites.stride), cells_of(sites).int().unbind(1)
    first = bounds[0] if bounds else (0,) * ndim
    if begin is not None:
        first = per_axis(begin, ndim, "begin", INT32_MIN, INT32_MAX)
    elif bounds is None and shape is None:
        first = tuple(-item_count(-1 - axis) for axis in axes)
    if shape is None and bounds is None:
        shape = [item_count(axis.long() - start) for axis, start in zip(axes, first, strict=True)]
    elif shape is None and bounds is not None:
        shape = [max(end - start, 0) for start, end in zip(first, bounds[1], strict=True)]
    return first, per_axis(shape, ndim, "shape", 0, 2**32)


def _fitting(
    features: torch.Tensor, indices: Sequence[torch.Tensor], shape: Sequence[int]
) -> torch.Tensor:
    """For a recording, where a negative index would count from the end."""
    fits = [(i >= 0) & (i < as_scalar(size)) for i, size in zip(indices, shape, strict=True)]
    return required(features, torch.cat(fits), "the sites must fit the dense shape")


def _indices(sites: Sites, first: Cells) -> list[torch.Tensor]:
    """1 + D columns of int64 [rows]. A tuple copied to a GPU would make the host wait."""
    batch, *axes = sites.coordinates().long().unbind(1)
    cells = [axis if s == 1 else axis // s for axis, s in zip(axes, sites.stride, strict=True)]
    return [batch, *[cell - start for cell, start in zip(cells, first, strict=True)]]


def scatter_dense(
    features: torch.Tensor, indices: Sequence[torch.Tensor], shape: Sequence[int], channel_axis: int
) -> torch.Tensor:
    """A dense tensor of `shape` with the channels inserted at `channel_axis`."""
    full = [*shape[:channel_axis], features.shape[1], *shape[channel_axis:]]
    if is_recording():
        features = _fitting(features, indices, shape)
    elif math.prod([max(size, 1) for size in full]) > MAX_DENSE_ELEMENTS:
        raise ValueError(
            f"a dense tensor of shape {full} is beyond the limit of {MAX_DENSE_ELEMENTS} elements; "
            "crop it first"
        )
    # Indexed in place, not through a view, whose backward would copy the whole gradient.
    where: list[torch.Tensor | slice] = [*indices]
    where.insert(channel_axis, slice(None))
    dense = features.new_zeros(full)
    dense[tuple(where)] = features
    return dense


@untraced_if_live
def to_dense(
    x: SparseTensor,
    shape: Sequence[int] | None = None,
    *,
    begin: Ints | None = None,
    channels_last: bool = False,
) -> torch.Tensor:
    """Convert to a dense tensor, with zeros at absent sites.

    Index i on an axis is the cell at coordinate (begin + i) * stride. Every site must fit.

    Args:
        x: A sparse tensor with features [rows, C].
        shape: The number of cells on each spatial axis. By default the grid ends at the upper
            bounds, or without bounds at the last site.
        begin: The first cell, for all axes or per axis. Defaults to the lower bounds. Without
            bounds it is 0, or the lowest cell if that is negative and no `shape` is given.
        channels_last: Whether the channels follow the spatial axes.

    Returns:
        [batch_size, C, *shape], or [batch_size, *shape, C] if `channels_last`, in the dtype of `x`.

    >>> to_dense(se.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 1]])), [3]).tolist()
    [[[0.0, 1.0, 0.0]]]
    """
    check_sparse(x, "to_dense")
    first, sizes = dense_window(x._sites, shape, begin)
    return scatter_dense(
        x.features,
        _indices(x._sites, first),
        (x.batch_size, *sizes),
        1 + x.ndim if channels_last else 1,
    )


@untraced_if_live
def to_coo(
    x: SparseTensor, shape: Sequence[int] | None = None, *, begin: Ints | None = None
) -> torch.Tensor:
    """Convert to a torch COO tensor, with the sites placed as in `to_dense`.

    Args:
        x: A sparse tensor with features [rows, C].
        shape: The number of cells on each spatial axis, with the default of `to_dense`.
        begin: The first cell, for all axes or per axis, with the default of `to_dense`.

    Returns:
        A coalesced COO tensor [batch_size, *shape, C] in the dtype of `x`. The channels are its one
        dense axis.

    >>> to_coo(se.SparseTensor(torch.ones(1, 2), torch.tensor([[0, 4]]))).shape
    torch.Size([1, 5, 2])
    """
    check_sparse(x, "to_coo")
    first, sizes = dense_window(x._sites, shape, begin)
    size = x.batch_size, *sizes, x.features.shape[1]
    if math.prod(size) >= 2**63:
        raise ValueError(
            f"a COO tensor of size {list(size)} is beyond torch's limit of 2^63 elements"
        )
    # Coalescing copies the features, except for a single row.
    features = x.features.clone() if len(x) < 2 else x.features
    return torch.sparse_coo_tensor(
        torch.stack(_indices(x._sites, first)), features, size, check_invariants=False
    ).coalesce()


@untraced_if_live
def to_bev(
    x: SparseTensor,
    axis: int = -1,
    reduce: str = "concatenate",
    *,
    shape: Sequence[int] | None = None,
    begin: Ints | None = None,
) -> torch.Tensor:
    """Convert to a dense bird's-eye view, without the height axis, ready for `torch.nn.Conv2d`.

    Args:
        x: A sparse tensor with features [rows, C].
        axis: The spatial axis that is the height, from -D to D - 1.
        reduce: "concatenate" stacks the levels as channels. "sum", "mean" and "max" combine the
            rows present in each column, and need float features.
        shape: The number of cells on each spatial axis, the height included, with the default of
            `to_dense`.
        begin: The first cell, for all axes or per axis, with the default of `to_dense`.

    Returns:
        For "concatenate", [batch_size, C * height, *rest], with channel c of level h at c * height
        + h. Otherwise [batch_size, C, *rest]. In the dtype of `x`.

    >>> x = se.SparseTensor(torch.ones(1, 8), torch.tensor([[0, 1, 1, 1]]), bounds=(6, 5, 2))
    >>> to_bev(x).shape, to_bev(x, reduce="max").shape
    (torch.Size([1, 16, 6, 5]), torch.Size([1, 8, 6, 5]))
    """
    check_sparse(x, "to_bev")
    choice(reduce, "reduce", ("concatenate", *REDUCTIONS))
    axis = integer(axis, "axis", -x.ndim, x.ndim - 1) % x.ndim
    first, sizes = dense_window(x._sites, shape, begin)
    indices = _indices(x._sites, first)
    rest = [1 + other for other in range(x.ndim) if other != axis]
    plan = [sizes[column - 1] for column in rest]
    if reduce == "concatenate":
        stacked = [indices[column] for column in (0, 1 + axis, *rest)]
        return scatter_dense(x.features, stacked, (x.batch_size, sizes[axis], *plan), 1).flatten(
            1, 2
        )
    columns = x.coordinates
    columns[:, 1 + axis] = 0
    flat, first_rows, inverse = insert(
        x.manager, columns, x._sites.live().grid._replace(bounds=None), True
    )
    features = _fitting(x.features, indices[1:], sizes) if is_recording() else x.features
    features = merge_rows(features, first_rows, inverse, reduce)
    places = _indices(flat, first)
    return scatter_dense(features, [places[c] for c in (0, *rest)], (x.batch_size, *plan), 1)


def dense_rows(
    dense: torch.Tensor, channels_last: bool, mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, Cells]:
    """Features, int64 [rows, 1 + D] indices and [batch, *shape] of a dense or COO tensor."""
    is_coo = isinstance(dense, torch.Tensor) and dense.is_sparse
    dense = dense.coalesce() if is_coo else as_tensor(dense, "the dense tensor")
    if not 3 <= dense.ndim <= 2 + MAX_AXES:
        raise ValueError(
            f"expected batch, channel and 1 to {MAX_AXES} spatial axes, "
            f"got shape {list(dense.shape)}"
        )
    if is_coo:
        if dense.dense_dim() != 1 or mask is not None:
            raise ValueError(
                "a COO tensor must have the channels as its one dense axis, and takes no mask"
            )
        return dense.values().clone(), dense.indices().T, tuple(dense.shape[:-1])
    grid = dense if channels_last else dense.movedim(1, -1)
    if mask is None:
        mask = (grid != 0).any(-1)
    elif (mask := as_tensor(mask, "mask")).dtype != torch.bool or mask.shape != grid.shape[:-1]:
        raise ValueError(
            f"the mask must be bool {list(grid.shape[:-1])}, got {mask.dtype} {list(mask.shape)}"
        )
    indices = mask.nonzero().to(grid.device)
    return grid[indices.unbind(1)], indices, tuple(grid.shape[:-1])


def grid_key(
    indices: torch.Tensor, first: Cells, sizes: Cells, grid: Grid, like: CoordinateKey | None
) -> CoordinateKey:
    """The key of distinct dense indices, bounded by the dense shape."""
    lower = tuple(cell * step for cell, step in zip(first, grid.stride, strict=True))
    upper = tuple(
        low + size * step for low, size, step in zip(lower, sizes, grid.stride, strict=True)
    )
    if min(lower) < INT32_MIN or any(
        high - step > INT32_MAX for high, step in zip(upper, grid.stride, strict=True)
    ):
        raise ValueError(
            f"a grid from {lower} to {upper} is outside the int32 range of coordinates"
        )
    rows = indices * indices.new_tensor([1, *grid.stride]) + indices.new_tensor([0, *lower])
    manager = CoordinateManager() if like is None else like.manager
    relative = None if like is None else like._sites.live()
    grid = grid._replace(bounds=(lower, upper))
    return key_of(insert(manager, rows.int(), grid, False, relative, distinct=True).sites)
