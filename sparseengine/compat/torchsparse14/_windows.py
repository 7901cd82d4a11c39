"""The output sites and offsets of version 1.4's layers."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._compat_api import Cells, Grid, checks, divided, insert, key_of, scaled
from ...kernel_shape import KernelShape
from ...key import CoordinateKey
from ..torchsparse._maps import centred, kernel_offsets
from ..torchsparse._sites import ONES, Sites
from . import _build


class Window(NamedTuple):
    """Implements `torchsparse._maps.Window`."""

    kernel_size: Cells
    stride: Cells
    tensor_stride: Cells  # Of the finer side.
    dilation: Cells
    truncates: bool  # Negative coordinates then round towards zero.

    def lowest(self) -> Cells:
        return centred(self.kernel_size)

    def spacing(self, key: CoordinateKey) -> Cells | None:
        cells = divided(self.tensor_stride, key.stride)
        fits = scaled(cells, key.stride) == self.tensor_stride
        return scaled(cells, self.dilation) if fits else None

    def output_range(self) -> None:
        return None

    def downsampled(self, sites: Sites) -> CoordinateKey:
        key, step = sites.key, scaled(self.tensor_stride, self.stride)
        floors = all(s in (1, k) for k, s in zip(self.kernel_size, self.stride, strict=True))
        if floors and self.truncates and bool((sites.snapshot < 0).any()):
            rows = key.coordinates
            rows -= rows.fmod(rows.new_tensor((1, *step)))
            return key_of(insert(key.manager, rows, Grid(step, -1), True)[0])
        if floors or not len(key):
            return key.manager.stride(key, divided(step, key.stride))
        # Inputs plus offsets, but none below the least coordinate of the whole batch.
        least = sites.snapshot[:, :3].amin(0).tolist()
        lower = [low + -low % cell for low, cell in zip(least, step, strict=True)]
        return key.manager.expand(
            key,
            KernelShape(kernel_offsets(self.kernel_size, self.lowest())),
            dilation=divided(self.tensor_stride, key.stride),
            tensor_stride=step,
            bounds=(lower, [checks.INT32_MAX + 1] * 3),
        )


def window_of(kernel_size: Any, stride: Any, tensor_stride: Any, dilation: Any = 1) -> Window:
    return Window(
        checks.per_axis(kernel_size, 3, "kernel_size"),
        checks.per_axis(stride, 3, "stride"),
        checks.per_axis(tensor_stride, 3, "the tensor's stride"),
        checks.per_axis(dilation, 3, "dilation") if _build.is_later else ONES,
        _build.is_later,
    )
