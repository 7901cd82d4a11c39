"""Bird's-eye views. `dim` is the spatial axis of the height, from 0 to 2."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from ..... import functional
from ....._compat_api import checks, scaled, tracing
from ..._convolution import times_slices
from ..._sites import ONES, merged
from ..._tensor_base import Voxels, check_sparse

__all__ = ["ToBEVConvolution", "ToBEVHeightCompression", "ToBEVReduction", "ToDenseBEVConvolution"]


def _rows_and_steps(x: Voxels) -> tuple[torch.Tensor, tuple[int, ...]]:
    """A copy of the coordinates with the batch index first, and the size of a cell in them."""
    rows = check_sparse(x, "a BEV layer")._batch_first().clone()
    return rows, x.stride if x._batch_last else ONES


class _Flattening(nn.Module):
    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = checks.integer(dim, "dim", 0, 2)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class _ByHeight(_Flattening):
    """Multiplies each row by the slice of `kernel` for its height."""

    def _set_parameters(
        self, heights: int, in_channels: int, out_channels: int, bias: bool
    ) -> None:
        self.n_kernels, self.in_channels, self.out_channels = heights, in_channels, out_channels
        self.kernel = nn.Parameter(torch.empty(heights, in_channels, out_channels))
        self.bias = nn.Parameter(torch.zeros(1, out_channels)) if bias else 0
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels)
        nn.init.uniform_(self.kernel, -bound, bound)

    def _multiplied(self, x: Voxels) -> torch.Tensor:
        rows, steps = _rows_and_steps(x)
        heights = rows[:, 1 + self.dim] // steps[self.dim]
        checks.check_range(heights, "the heights", 0, self.n_kernels)
        return times_slices(x.feats, heights, self.kernel) + self.bias


class _ToDense(_Flattening):
    """Sums rows into a grid of `shape` cells, which starts at the coordinates `offset`."""

    offset: torch.Tensor
    shape: torch.Tensor

    def _set_grid(self, shape: Any, offset: Any) -> None:
        offset = checks.per_axis(offset, 3, "offset", checks.INT32_MIN)
        self.register_buffer("offset", torch.tensor([[*offset, 0]], dtype=torch.int32))
        self.register_buffer("shape", torch.tensor(checks.per_axis(shape, 3, "shape")).int())
        self.bev_dims = [axis for axis in range(3) if axis != self.dim]
        self.bev_shape = self.shape[self.bev_dims]

    def _dense(
        self, feats: torch.Tensor, rows: torch.Tensor, steps: tuple[int, ...], axes: list[int]
    ) -> torch.Tensor:
        """[batch size, the channels of each cell of a third axis, the first two axes]"""
        sizes, places = self.shape.tolist(), rows[:, 0].long()
        batch_size = int(places.max()) + 1 if len(places) else 0
        for axis in axes:
            cells = (rows[:, 1 + axis] - self.offset[0, axis]) // steps[axis]
            if axis == self.dim:
                cells = cells.clamp(0, sizes[axis] - 1)
            checks.check_range(cells, f"in shape {sizes}, the cells of axis {axis}", 0, sizes[axis])
            places = places * sizes[axis] + cells
        shape = batch_size, *(sizes[axis] for axis in axes)
        sums = functional.segment_reduce(feats, places, num_segments=math.prod(shape))
        return sums.view(*shape, feats.shape[1]).flatten(3).permute(0, 3, 1, 2).contiguous()


class ToBEVReduction(_Flattening):
    """A sparse tensor at height 0, with the mean of each column."""

    @tracing.untraced
    def forward(self, input: Voxels) -> Any:
        rows, _ = _rows_and_steps(input)
        rows[:, 1 + self.dim] = 0
        return input._new(*merged(input.feats, rows, input._batch_last, "mean"), input.stride)


class ToBEVConvolution(_ByHeight):
    """A sparse tensor at height 0: each column's sum of feats @ kernel[height] + bias."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        n_kernels: int,
        stride: int = 1,
        dim: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__(dim)
        self.stride = checks.integer(stride, "stride")
        self._set_parameters(n_kernels, in_channels, out_channels, bias)

    @tracing.untraced
    def forward(self, input: Voxels) -> Any:
        rows, _ = _rows_and_steps(input)
        stride = scaled(input.stride, (self.stride,) * 3)
        rows[:, 1 + self.dim] = 0
        if input._batch_last:
            rows -= rows % rows.new_tensor((1, *stride))
        else:
            rows[:, 1:] //= self.stride
        return input._new(*merged(self._multiplied(input), rows, input._batch_last, "sum"), stride)


class ToDenseBEVConvolution(_ByHeight, _ToDense):
    """[batch size, out, *bev_shape]: each column's sum of feats @ kernel[height] + bias."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        shape: Any,
        offset: Any = (0, 0, 0),
        dim: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__(dim)
        self._set_grid(shape, offset)
        self._set_parameters(int(self.shape[dim]), in_channels, out_channels, bias)

    @tracing.untraced
    def forward(self, input: Voxels) -> torch.Tensor:
        rows, steps = _rows_and_steps(input)
        # The original divides every axis by the stride of the height.
        return self._dense(self._multiplied(input), rows, (steps[self.dim],) * 3, self.bev_dims)


class ToBEVHeightCompression(_ToDense):
    """[batch size, heights * channels, *bev_shape]. Heights are clamped to the shape."""

    def __init__(self, channels: int, shape: Any, offset: Any = (0, 0, 0), dim: int = 1) -> None:
        super().__init__(dim)
        self.channels = channels
        self._set_grid(shape, offset)

    @tracing.untraced
    def forward(self, input: Voxels) -> torch.Tensor:
        rows, steps = _rows_and_steps(input)
        return self._dense(input.feats, rows, steps, [*self.bev_dims, self.dim])
