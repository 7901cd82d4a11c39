"""A MinkowskiEngine kernel as a native geometry, and the native maps between two bound keys."""

from __future__ import annotations

from typing import Any

import torch

from ..._compat_api import Cells, Geometry, RowMap, Sites, divided, tracing
from ._enums import RegionType
from ._key import CoordinateMapKey
from .MinkowskiKernelGenerator import KernelGenerator, region_shape


@tracing.constant_result
def _geometry(
    region_type: RegionType,
    cells: Any,
    dilation: Cells,
    tensor_stride: Cells,
    native_stride: Cells,
    step: Cells | None,
    transposed: bool,
) -> Geometry:
    """The strides are those of the finer side. With a `step`, it is for making sites."""
    shape = region_shape(region_type, cells)
    if len(tensor_stride) != shape.ndim:
        raise ValueError(f"a layer of dimension={shape.ndim} got a {len(tensor_stride)}D tensor")
    if 0 in tensor_stride and shape.volume > 1:
        raise ValueError("the output of global pooling has no neighbours; use kernel_size=1 on it")
    # The original makes input + offset in both directions; a native layer makes input - offset.
    sign = -1 if step and not transposed else 1
    axes = zip(dilation, tensor_stride, native_stride, strict=True)
    spacing = tuple([sign * apart * stride // native for apart, stride, native in axes])
    zeros, ones = (0,) * shape.ndim, (1,) * shape.ndim
    return Geometry(shape, step or ones, zeros, zeros, spacing, "unbounded", transposed)


def _cells(step: Cells, transposed: bool) -> Geometry:
    """A kernel that covers one cell of the coarser side."""
    zeros, ones = (0,) * len(step), (1,) * len(step)
    return Geometry(
        step, step, zeros, zeros, ones, "parent" if transposed else "strided", transposed
    )


def floored_sites(source: CoordinateMapKey, stride: Cells) -> Sites:
    zeros, ones = (0,) * len(stride), (1,) * len(stride)
    step = divided(stride, source._set.stride)
    return source._set.output(Geometry(ones, step, zeros, zeros, ones, "strided", False))


def expanded_sites(
    source: CoordinateMapKey, stride: Cells, kernel: KernelGenerator, transposed: bool
) -> Sites:
    """Every site plus every offset, at the tensor stride `stride`."""
    native = source._set.stride
    if transposed:  # Sites that lie off their stride's grid stay on the finest one.
        finer = stride if native == source._stride else native
        strides = stride, finer, divided(native, finer)
    else:
        strides = source._stride, native, divided(stride, native)
    dilation = tuple(kernel.kernel_dilation)
    return source._set.output(_geometry(*kernel._region(), dilation, *strides, transposed))


def offset_map(
    source: CoordinateMapKey, target: CoordinateMapKey, kernel: KernelGenerator, transposed: bool
) -> Any:
    fine, (kind, cells) = target if transposed else source, kernel._region()
    dilation = tuple(kernel.kernel_dilation)
    layer = _geometry(kind, cells, dilation, fine._stride, fine._set.stride, None, transposed)
    return source._set.offset_map(target._set, layer)


def cell_map(fine: CoordinateMapKey, coarse: CoordinateMapKey) -> RowMap:
    return fine._set.live().cell_map(coarse._set.live())


def pooling_map(
    source: CoordinateMapKey, target: CoordinateMapKey, kernel: KernelGenerator, transposed: bool
) -> RowMap:
    if kernel.kernel_size != kernel.kernel_stride:
        return offset_map(source, target, kernel, transposed).row_map()
    return source._set.row_map(target._set, _cells(tuple(kernel.kernel_stride), transposed))


def long_rows(rows: torch.Tensor | None, count: int, device: torch.device) -> torch.Tensor:
    """An index that an insertion returned, where None stands for the identity."""
    return torch.arange(count, device=device) if rows is None else rows.long()
