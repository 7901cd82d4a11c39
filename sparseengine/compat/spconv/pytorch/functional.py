"""Adding tensors whose indices differ."""

from __future__ import annotations

import functools

import torch

from .... import _compat_api as core
from ...._compat_api import (
    RowMap,
    checks,
    insert,
    key_of,
    recording,
    reduce_rows,
    tracing,
    unite_rows,
)
from .._sites import Grid, Sites
from .core import SparseConvTensor, _check_sparse

__all__ = ["sparse_add", "sparse_add_hash_based"]


@tracing.untraced
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum, on every site that any of the tensors has.

    If one of them has all those sites, the result takes its row order and its `indice_dict`, so
    that an inverse layer may follow. Otherwise the rows are sorted.

    >>> a = SparseConvTensor(torch.ones(1, 1), torch.tensor([[0, 1]]).int(), [3], batch_size=1)
    >>> b = SparseConvTensor(torch.ones(1, 1), torch.tensor([[0, 2]]).int(), [3], batch_size=1)
    >>> sparse_add(a, b, a).dense().tolist()
    [[[0.0, 2.0, 1.0]]]
    """
    if not tens:
        raise ValueError("sparse_add needs at least one tensor")
    grids = [_check_sparse(x, "sparse_add")._grid().inside("sparse_add") for x in tens]
    shape, batch_size = grids[0].shape, grids[0].key.batch_size
    for x, grid in zip(tens, grids, strict=True):
        checks.check_same_channels(tens[0].features, x.features)
        if (grid.shape, grid.key.batch_size) != (shape, batch_size):
            raise ValueError(
                f"cannot add a batch of {grid.key.batch_size} in {list(grid.shape)} "
                f"to one of {batch_size} in {list(shape)}"
            )
    if recording.is_recording() and all(grid.key == grids[0].key for grid in grids):
        return tens[0].replace_feature(functools.reduce(torch.add, [x.features for x in tens]))
    space = core.Grid((1,) * len(shape), batch_size, ((0,) * len(shape), shape))
    united, maps = unite_rows(grids[0].key.manager, [grid.indices() for grid in grids], space)
    key = key_of(united)
    parts = (reduce_rows(x.features, rows) for x, rows in zip(tens, maps, strict=True))
    total = functools.reduce(torch.add, parts)
    if recording.is_recording():
        order = _recorded_order(maps)
        made = insert(united.manager, united.coordinates()[order], space, distinct=True)
        return _on_new_sites(tens[0], total[order], Grid(key_of(made.sites), shape))
    for x, grid, rows in zip(tens, grids, maps, strict=True):
        if grid.rows == len(grid.key) == len(key):
            return x.replace_feature(reduce_rows(total, rows.reverse()))
    return _on_new_sites(tens[0], total, Grid(key, shape))


def _on_new_sites(x: SparseConvTensor, features: torch.Tensor, grid: Grid) -> SparseConvTensor:
    result = x.replace_feature(features)
    result._sites, result.indice_dict = Sites(grid=grid), {}
    return result


def _recorded_order(maps: list[RowMap]) -> torch.Tensor:
    """The rows of the union in the order of the first operand that has them all, or else sorted."""
    count = maps[0].target_rows
    order = ranks = torch.arange(count)
    for rows in reversed(maps):
        assert rows.targets is not None
        has_all = recording.as_scalar(rows.source_rows) == recording.as_scalar(count)
        order = torch.cat([rows.targets.long(), ranks])[ranks].where(has_all, order)
    return order


sparse_add_hash_based = sparse_add
