"""Reductions over explicit lists of (output row, input row)."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..._compat_api import RowMap, checks, reduce_rows, tracing


def _index(value: object, name: str, limit: int, mat: torch.Tensor) -> torch.Tensor:
    index = checks.as_tensor(value, name)
    if index.ndim != 1 or not (index.dtype in checks.INDEX_DTYPES or index.is_floating_point()):
        raise TypeError(f"{name} must be a vector of integers, got {checks.describe(index)}")
    checks.check_device(index, name, mat.device, "the matrix is")
    if index.is_floating_point() and bool((index != index.trunc()).any()):
        raise ValueError(f"{name} must be whole numbers, got a fraction or NaN")
    low, high = torch.stack(index.aminmax()).tolist() if len(index) else (0, -1)
    if low < 0 or high >= limit:
        raise ValueError(f"{name} must be from 0 to {limit - 1}, got {low if low < 0 else high}")
    return index.to(torch.int32, copy=True).contiguous()


def _entries(rows: object, cols: object, size: Sequence[int], mat: torch.Tensor) -> RowMap:
    height, width = (checks.integer(n, "size", 0, checks.MAX_ROWS) for n in size)
    if len(checks.matrix(mat, "the matrix")) != width:
        raise ValueError(f"a [{height}, {width}] matrix cannot multiply one of {len(mat)} rows")
    targets, sources = _index(rows, "rows", height, mat), _index(cols, "cols", width, mat)
    if len(targets) != len(sources):
        raise ValueError(f"got {len(targets)} rows and {len(sources)} cols")
    return RowMap(sources, targets, width, height)


@tracing.untraced
def spmm(
    rows: torch.Tensor,
    cols: torch.Tensor,
    vals: torch.Tensor,
    size: Sequence[int],
    mat: torch.Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> torch.Tensor:
    """The product of the `size` matrix that has `vals` at (rows, cols) with `mat`, [size[1], C].

    >>> index = torch.tensor([0, 0]), torch.tensor([0, 1])
    >>> spmm(*index, torch.tensor([2.0, 3.0]), (1, 2), torch.ones(2, 1)).tolist()
    [[5.0]]
    """
    entries = _entries(rows, cols, size, mat)
    if checks.as_tensor(vals, "vals").shape != (entries.pairs,):
        raise ValueError(f"vals must be [{entries.pairs}], got {checks.describe(vals)}")
    checks.check_device(vals, "vals", mat.device, "the matrix is")
    return reduce_rows(mat, entries, "sum", vals[:, None])


@tracing.untraced
def spmm_average(
    rows: torch.Tensor,
    cols: torch.Tensor,
    size: Sequence[int],
    mat: torch.Tensor,
    cuda_spmm_alg: int = 1,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The mean of the rows of `mat` listed for each output row; then the matrix that gives it,
    as int64 [2, entries] sorted by row, and its values."""
    entries = _entries(rows, cols, size, mat)
    pairs = torch.stack([rows.long(), cols.long()])[:, rows.argsort(stable=True)]
    shares = 1 / entries.counts(mat.device)[pairs[0], 0].to(mat.dtype)
    return reduce_rows(mat, entries, "mean"), pairs, shares


class MinkowskiSPMMFunction:
    """`apply` is `spmm`."""

    @staticmethod
    @tracing.untraced
    def apply(
        rows: torch.Tensor,
        cols: torch.Tensor,
        vals: torch.Tensor,
        size: Sequence[int],
        mat: torch.Tensor,
        cuda_spmm_alg: int = 1,
    ) -> torch.Tensor:
        return spmm(rows, cols, vals, size, mat)


class MinkowskiSPMMAverageFunction:
    """`apply` gives each output row the mean of the rows of `mat` listed for it."""

    @staticmethod
    @tracing.untraced
    def apply(
        rows: torch.Tensor,
        cols: torch.Tensor,
        size: Sequence[int],
        mat: torch.Tensor,
        cuda_spmm_alg: int = 1,
    ) -> torch.Tensor:
        return reduce_rows(mat, _entries(rows, cols, size, mat), "mean")


class MinkowskiDirectMaxPoolingFunction:
    """`apply` gives each output row the maximum of the input rows listed for it."""

    @staticmethod
    @tracing.untraced
    def apply(
        in_map: torch.Tensor,
        out_map: torch.Tensor,
        in_feat: torch.Tensor,
        out_nrows: int,
        is_sorted: bool = False,
    ) -> torch.Tensor:
        entries = _entries(out_map, in_map, (out_nrows, len(in_feat)), in_feat)
        return reduce_rows(in_feat, entries, "max")
