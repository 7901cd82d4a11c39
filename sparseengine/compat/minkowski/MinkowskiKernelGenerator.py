"""Kernel shapes, with their offsets in MinkowskiEngine's order."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._compat_api import Cells
from ...kernel_shape import KernelShape
from ._common import axis_values, checked_dimension
from ._enums import RegionType

__all__ = [
    "KernelGenerator",
    "KernelRegion",
    "RegionType",
    "convert_region_type",
    "get_kernel_volume",
]

_CUSTOM = RegionType.CUSTOM


def _regular_shape(region_type: RegionType, size: Cells) -> KernelShape:
    if region_type == RegionType.HYPER_CUBE:
        return KernelShape(KernelShape.cube(size[::-1]).offsets.numpy()[:, ::-1])
    if not all(n % 2 for n in size):
        raise ValueError(f"a cross needs an odd kernel_size on every axis, got {list(size)}")
    axes = np.eye(len(size), dtype=np.int64)
    arms = [
        axes[axis] * step
        for axis, n in enumerate(size)
        for step in (*range(1, n // 2 + 1), *range(-(n // 2), 0))
    ]
    return KernelShape(np.array([0 * axes[0], *arms]))


def _as_tuples(offsets: Any) -> tuple[Cells, ...]:
    return tuple(map(tuple, torch.as_tensor(offsets).tolist()))


@functools.lru_cache(256)
def region_shape(region_type: RegionType, cells: Any) -> KernelShape:
    """`cells` is the kernel size, or the offsets of a custom region."""
    return (
        KernelShape(cells)
        if region_type == RegionType.CUSTOM
        else _regular_shape(region_type, cells)
    )


def _hybrid_offsets(size: Cells, axis_types: Any, centred: bool) -> torch.Tensor:
    """The origin, copied along each cube axis in turn; then the arms along the cross axes."""
    cube, cross = RegionType.HYPER_CUBE, RegionType.HYPER_CROSS
    if axis_types is None or len(axis_types) != len(size) or not {*axis_types} <= {cube, cross}:
        raise ValueError(
            f"RegionType.HYBRID needs {len(size)} axis_types, each HYPER_CUBE or HYPER_CROSS, "
            f"got {axis_types}"
        )
    block = torch.zeros(1, len(size), dtype=torch.int32, device="cpu")
    arms = []
    for axis, (n, kind) in enumerate(zip(size, axis_types, strict=True)):
        first = -((n - 1) // 2) if centred else 0
        steps = block.new_zeros(n - 1, len(size))
        steps[:, axis] = block.new_tensor([step for step in range(first, first + n) if step])
        if kind == cube:
            block = torch.cat([block, (block[:, None] + steps).flatten(0, 1)])
        else:
            arms.append(steps)
    return torch.cat([block, *arms])


def _without_hybrid(
    region_type: Any, size: Any, offsets: Any, axis_types: Any, dimension: int, centred: bool = True
) -> tuple[RegionType, Any]:
    """The region type and its offsets, with a hybrid region spelled out as a custom one."""
    if region_type != RegionType.HYBRID or (offsets is not None and len(offsets)):
        return RegionType(region_type), offsets
    size = axis_values(size, dimension, "kernel_size")
    return RegionType.CUSTOM, _hybrid_offsets(size, axis_types, centred)


def _kernel_shape(region_type: Any, kernel_size: Any, offsets: Any, dimension: int) -> KernelShape:
    has_offsets = offsets is not None and len(offsets) > 0
    if RegionType(region_type) != RegionType.CUSTOM:
        if has_offsets:
            raise ValueError("region offsets apply only to region_type=RegionType.CUSTOM")
        return region_shape(region_type, axis_values(kernel_size, dimension, "kernel_size"))
    if not has_offsets or torch.as_tensor(offsets).shape[1:] != (dimension,):
        raise ValueError(f"RegionType.CUSTOM needs region offsets of shape [volume, {dimension}]")
    return region_shape(region_type, _as_tuples(offsets))


def get_kernel_volume(
    region_type: RegionType, kernel_size: Any, region_offset: Any, axis_types: Any, dimension: int
) -> int:
    """The number of offsets in a region."""
    kind, offsets = _without_hybrid(region_type, kernel_size, region_offset, axis_types, dimension)
    return _kernel_shape(kind, kernel_size, offsets, dimension).volume


def convert_region_type(
    region_type: RegionType,
    tensor_stride: Any,
    kernel_size: Any,
    up_stride: Any,
    dilation: Any,
    region_offset: Any,
    axis_types: Any,
    dimension: int,
    center: bool = True,
) -> tuple[RegionType, torch.Tensor, int]:
    """(region type, custom offsets, volume), as `CoordinateManager.kernel_map` takes them."""
    region_type, region_offset = _without_hybrid(
        region_type, kernel_size, region_offset, axis_types, dimension, center
    )
    volume = get_kernel_volume(region_type, kernel_size, region_offset, axis_types, dimension)
    offsets = torch.as_tensor([] if region_offset is None else region_offset, dtype=torch.int32)
    return region_type, offsets, volume


class KernelRegion(NamedTuple):
    kernel_size: Any
    kernel_stride: Any
    kernel_dilation: Any
    region_type: RegionType
    offset: Any
    D: int


class KernelGenerator:
    """A kernel's size, stride, dilation and region.

    A cube runs first axis fastest; an odd size is centred and an even one covers 0..size-1. A cross
    lists its centre, then +1..+r and -r..-1 on each axis. `region_offsets` is [volume, D].
    `axis_types` applies only to a hybrid region, which becomes a custom one.

    >>> KernelGenerator(3, region_type=RegionType.HYPER_CROSS, dimension=3).kernel_volume
    7
    """

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Any = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: int | None = -1,
    ) -> None:
        self.dimension = checked_dimension(dimension)
        self.region_type, region_offsets = _without_hybrid(
            region_type, kernel_size, region_offsets, axis_types, self.dimension
        )
        smallest = -1 if self.region_type == RegionType.CUSTOM else 1
        self.kernel_size = list(axis_values(kernel_size, self.dimension, "kernel_size", smallest))
        self.kernel_stride = list(axis_values(stride, self.dimension, "stride"))
        self.kernel_dilation = list(axis_values(dilation, self.dimension, "dilation"))
        self.region_offsets = (
            torch.empty(0, dtype=torch.int32, device="cpu")
            if region_offsets is None
            else torch.as_tensor(region_offsets).cpu()
        )
        self._custom_offsets = _as_tuples(self.region_offsets)  # A tracer cannot read the tensor.
        self.axis_types = axis_types
        self.expand_coordinates = expand_coordinates
        self.kernel_volume = get_kernel_volume(
            self.region_type, self.kernel_size, self.region_offsets, axis_types, self.dimension
        )
        self.requires_strided_coordinates = max(self.kernel_stride) == 1

    def get_kernel(self, tensor_stride: Any, is_transpose: bool) -> tuple[RegionType, Any, int]:
        """(region type, custom offsets, volume)."""
        return self.region_type, self.region_offsets, self.kernel_volume

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _custom_offsets=_as_tuples(state["region_offsets"]))

    def _region(self) -> tuple[RegionType, Any]:
        """The arguments of `region_shape`."""
        kind = self.region_type
        if kind != _CUSTOM:
            return kind, tuple(self.kernel_size)
        if not torch.compiler.is_compiling():  # Programs may write to the tensor.
            self._custom_offsets = _as_tuples(self.region_offsets)
        return kind, self._custom_offsets

    def _summary(self) -> str:
        region = f", region_type={self.region_type.name}" if self.region_type else ""
        return (
            f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, "
            f"dilation={self.kernel_dilation}{region}"
        )

    def __repr__(self) -> str:
        return f"KernelGenerator({self._summary()})"
