"""Turns torch_scatter's broadcast index along any axis into segments of rows."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..._compat_api import RowMap, checks, gather_max, move_rows
from ...functional import segment_reduce
from .utils import broadcast


class Groups:
    """The groups that `index` makes of the entries of `src` along `dim`.

    The other axes along which the index varies become part of the segment's number, and the rest
    become channels. With `partial`, an index of -1 is in no group.
    """

    def __init__(
        self, src: Tensor, index: Tensor, dim: int, dim_size: int | None, partial: bool = False
    ) -> None:
        check_operands(src, index, "index")
        self.dim = checks.integer(dim, "dim", -src.ndim, src.ndim - 1) % src.ndim
        self.length = src.shape[self.dim]
        if dim_size is None:
            dim_size = max(int(index.max()) + 1, 1) if index.numel() else 0
        self.size = checks.integer(dim_size, "dim_size", 0, checks.MAX_ROWS)
        self.shape = [*src.shape[: self.dim], self.size, *src.shape[self.dim + 1 :]]
        index = broadcast(index, src, self.dim)
        others = [axis for axis in range(src.ndim) if axis != self.dim]
        shared = [axis for axis in others if index.stride(axis) == 0 and src.shape[axis]]
        self._axes = [*(axis for axis in others if axis not in shared), self.dim, *shared]
        self._inverse_axes = [self._axes.index(axis) for axis in range(src.ndim)]
        self._row_axes = src.ndim - len(shared)
        index = index.permute(self._axes)
        for _ in shared:
            index = index[..., 0]
        index = index.long()
        checks.check_range(index, "index", -partial, self.size)
        self._lines = math.prod(index.shape[:-1])
        if self._lines > 1:
            firsts = torch.arange(self._lines, device=src.device) * self.size
            index = (index + firsts.view(*index.shape[:-1], 1)).where(index >= 0, -1)
        self.segments, self._ignored = index.flatten(), -1 if partial else None

    def rows(self, tensor: Tensor) -> Tensor:
        """[entries or groups, channels], for a tensor shaped as `src` or as the result."""
        return tensor.permute(self._axes).unsqueeze(-1).flatten(self._row_axes).flatten(0, -2)

    def restore(self, rows: Tensor, length: int) -> Tensor:
        """Undoes `rows`, for a tensor with this length along `dim`."""
        shape = [length if axis == self.dim else self.shape[axis] for axis in self._axes]
        return rows.reshape(shape).permute(self._inverse_axes).contiguous()

    @property
    def count(self) -> int:
        return self._lines * self.size

    def _reduce_rows(self, rows: Tensor, reduce: str) -> Tensor:
        return segment_reduce(
            rows, self.segments, reduce, num_segments=self.count, ignore_index=self._ignored
        )

    def reduce(self, src: Tensor, reduce: str) -> Tensor:
        rows = self.rows(src.byte() if src.dtype == torch.bool else src)
        return self.restore(self._reduce_rows(rows, reduce).to(src.dtype), self.size)

    def members(self) -> Tensor:
        """The number of entries in each group, which broadcasts against the result."""
        counts = self._reduce_rows(torch.ones_like(self.segments), "sum")
        shape = [self.shape[axis] for axis in self._axes[: self._row_axes]]
        counts = counts.view(shape + [1] * (len(self.shape) - self._row_axes))
        return counts.permute(self._inverse_axes)

    def _row_map(self) -> RowMap:
        count = checks.integer(self.count, "num_segments", 0, checks.MAX_ROWS)
        return RowMap(None, self.segments.int().contiguous(), len(self.segments), count)

    def spread(self, grouped: Tensor) -> Tensor:
        """Each entry gets the value of its group, or 0."""
        return self.restore(move_rows(self.rows(grouped), self._row_map().reverse()), self.length)

    def extreme(self, src: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
        """Each group's "min" or "max", and its first place along `dim`, or the axis's length."""
        if src.is_floating_point():
            rows, winners = gather_max(self.rows(src), self._row_map(), reduce == "min")
            values = self.restore(rows, self.size)
        else:  # The kernel takes floats, which cannot hold every integer.
            values = self.reduce(src, reduce)
            is_extreme = self.rows(src == self.spread(values)).float()
            _, winners = gather_max(is_extreme, self._row_map(), False)
        places = (winners % max(self.length, 1)).long().masked_fill_(winners < 0, self.length)
        return values, self.restore(places, self.size)


def check_operands(src: Tensor, index: Tensor, name: str) -> None:
    if not isinstance(src, Tensor) or not src.ndim:
        raise TypeError(f"src must be a tensor with at least one axis, got {checks.describe(src)}")
    if not isinstance(index, Tensor) or index.dtype not in checks.INDEX_DTYPES:
        raise TypeError(f"{name} must be a tensor of integers, got {checks.describe(index)}")
    checks.check_device(index, name, src.device, "src is")


def last_axis(src: Tensor, index: Tensor, name: str) -> int:
    """The `segment_*` and `gather_*` functions work along the last axis of their index."""
    check_operands(src, index, name)
    return checks.integer(index.ndim, f"the number of axes of {name}", 1, src.ndim) - 1


def check_out(out: Tensor, shape: list[int], src: Tensor) -> None:
    if (list(out.shape), out.dtype, out.device) != (shape, src.dtype, src.device):
        raise ValueError(
            f"out must be {src.dtype} of shape {shape} on {src.device}, got {checks.describe(out)} "
            f"on {out.device}"
        )


def grouped(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None) -> Groups:
    """As in the original, the size of `out` overrides `dim_size`."""
    groups = Groups(src, index, dim, size if out is None else out.size(dim))
    if out is not None:
        check_out(out, groups.shape, src)
    return groups


def mean(groups: Groups, src: Tensor, start: Tensor | None, rounding: str) -> Tensor:
    """The original adds what `out` held to the sum, and rounds the mean of integers."""
    if src.is_floating_point() and start is None:
        return groups.reduce(src, "mean")
    total = groups.reduce(src, "sum") + (0 if start is None else start)
    mode = None if src.is_floating_point() else rounding
    return total.div(groups.members().clamp(min=1), rounding_mode=mode).to(src.dtype)


def written(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)
