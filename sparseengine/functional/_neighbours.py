"""Searches among the points of a field, within each batch item."""

from __future__ import annotations

import math
from collections.abc import Sized
from typing import TYPE_CHECKING, cast

import torch

from .._arguments import MAX_ROWS, Ints, check_device, has_axes, integer, per_axis, real
from .._backends import native
from .._coords.edges import sorted_edges
from .._torch.tracing import untraced
from ..kernel_map import KernelMap
from ._clouds import cloud_rows, positions, squared_beyond
from ._operands import check_field

if TYPE_CHECKING:
    from ..field import TensorField


def _check_queries(field: TensorField, queries: TensorField, operation: str) -> None:
    check_field(queries, f"queries= of {operation}")
    check_device(queries.points, "queries", field.device, "the field is")
    if queries.ndim != field.ndim:
        raise ValueError(f"{operation} got {queries.ndim}D queries for {field.ndim}D points")
    if queries.batch_size != field.batch_size:
        raise ValueError(
            f"{operation} got queries in {queries.batch_size} batch items for points in "
            f"{field.batch_size}; give both fields their batch indices and the same batch_size"
        )


def _search(
    field: TensorField, queries: TensorField | None, beyond: float, most: int | None, operation: str
) -> KernelMap:
    check_field(field, operation)
    if queries is not None:
        _check_queries(field, queries, operation)
    module, home = native.home_of(field.device)
    found = module.list_neighbours(
        positions(field),
        *cloud_rows(field._items(), home),
        None if queries is None or queries is field else positions(queries, "queries"),
        (field if queries is None else queries).batch.to(home),
        beyond,
        most or MAX_ROWS,
    )
    return KernelMap(sorted_edges(found, len(field), most, field.device))


@untraced
def knn(field: TensorField, k: int, queries: TensorField | None = None) -> KernelMap:
    """Find the `k` nearest points to each query, within its batch item.

    The search is exact, with Euclidean distances in float64. Ties go to the lower row.

    Args:
        field: The N points to search. Its features are not read.
        k: The number of neighbours. In an item with fewer points, a query gets them all.
        queries: M points with the same axes and batch size. Defaults to `field`, so that each point
            is also its own neighbour.

    Returns:
        A kernel map from the N rows to the M queries. Its `pairs()` are sorted by query and then
        nearest first, and its `table()` is [M, k], with -1 where neighbours are lacking.

    >>> field = se.TensorField(torch.ones(3, 1), torch.tensor([[0.0], [1.0], [5.0]]))
    >>> knn(field, 2).table().tolist()
    [[0, 1], [1, 0], [2, 1]]
    """
    return _search(field, queries, math.inf, integer(k, "k", 1, MAX_ROWS), "knn")


@untraced
def radius_search(
    field: TensorField,
    radius: float,
    queries: TensorField | None = None,
    *,
    max_neighbors: int | None = None,
) -> KernelMap:
    """Find the points within `radius` of each query, within its batch item.

    The search is exact, with Euclidean distances in float64. Ties go to the lower row.

    Args:
        field: The N points to search. Its features are not read.
        radius: 0 or more, in the units of the points. A point at exactly this distance counts.
        queries: M points with the same axes and batch size. Defaults to `field`, so that each point
            is also its own neighbour.
        max_neighbors: Keeps only this many for each query: the nearest.

    Returns:
        A kernel map from the N rows to the M queries. Its `pairs()` are sorted by query and then
        nearest first. Its `table()` is padded with -1, to `max_neighbors` columns if that is given.

    >>> field = se.TensorField(torch.ones(3, 1), torch.tensor([[0.0], [1.0], [5.0]]))
    >>> radius_search(field, 1.0).table().tolist()
    [[0, 1], [1, 0], [2, -1]]
    """
    most = None if max_neighbors is None else integer(max_neighbors, "max_neighbors", 1, MAX_ROWS)
    return _search(field, queries, squared_beyond(radius), most, "radius_search")


def _sample_counts(sizes: torch.Tensor, count: Ints | None, ratio: float | None) -> torch.Tensor:
    if (count is None) == (ratio is None):
        raise TypeError("farthest_points takes either count or ratio, and not both")
    if count is None:
        # Slightly less, so that rounding cannot lift a whole number such as 0.07 * 100 to the next.
        return (sizes.double() * (real(ratio, "ratio", 0, 1) * (1 - 2**-50))).ceil().long()
    if not has_axes(count):
        return sizes.clamp(max=integer(count, "count", 0, MAX_ROWS))
    if (entries := len(cast(Sized, count))) != len(sizes):
        raise ValueError(f"count has {entries} entries for {len(sizes)} batch items")
    return sizes.minimum(sizes.new_tensor(per_axis(count, len(sizes), "count", 0, MAX_ROWS)))


@untraced
def farthest_points(
    field: TensorField, count: Ints | None = None, *, ratio: float | None = None
) -> torch.Tensor:
    """Choose points that lie far apart, within each batch item.

    The first is the item's lowest row, and each later one is the point farthest from all those
    before it. Ties go to the lower row. No row is chosen twice, even if points coincide.

    Args:
        field: The points. Its features are not read.
        count: How many to choose from each batch item: one number, or one per item. An item with
            fewer points gives them all.
        ratio: In place of `count`, the share of each item's points, from 0 to 1 and rounded up.

    Returns:
        int64 rows of the field: item after item, each in the order in which they were chosen.

    >>> field = se.TensorField(torch.ones(4, 1), torch.tensor([[0.0], [1.0], [9.0], [4.0]]))
    >>> farthest_points(field, 3).tolist()
    [0, 2, 3]
    """
    check_field(field, "farthest_points")
    module, home = native.home_of(field.device)
    starts, members = cloud_rows(field._items(), home)
    ends = _sample_counts(starts.diff(), count, ratio).cumsum(0)
    sample_starts = torch.cat([ends.new_zeros(1), ends])
    rows = module.sample_furthest(positions(field), starts, members, sample_starts)
    return rows.to(field.device, torch.int64)
