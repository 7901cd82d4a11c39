"""The native maps between two bound keys."""

from __future__ import annotations

import torch

from ..._backends.maps import OffsetMap, RowMap
from ..._frame import Cells
from ...manager import scaled
from ._key import CoordinateMapKey
from .MinkowskiKernelGenerator import KernelGenerator


def kernel_step(stride: Cells, kernel: KernelGenerator) -> Cells:
    """What a kernel's offsets are multiplied by, on the finer side of a layer."""
    if len(stride) != kernel.dimension:
        raise ValueError(f"a layer of dimension={kernel.dimension} got a {len(stride)}D tensor")
    if 0 in stride and kernel.kernel_volume > 1:
        raise ValueError("the output of global pooling has no neighbours; use kernel_size=1 on it")
    return scaled(stride, tuple(kernel.kernel_dilation))


def offset_map(
    source: CoordinateMapKey, target: CoordinateMapKey, kernel: KernelGenerator, transposed: bool
) -> OffsetMap:
    fine, coarse = (target, source) if transposed else (source, target)
    step = kernel_step(fine._stride, kernel)
    offsets = fine._sites.manager._offset_map(fine._sites, coarse._sites, kernel._shape(), step)
    return offsets.reverse() if transposed else offsets


def cell_map(fine: CoordinateMapKey, coarse: CoordinateMapKey) -> RowMap:
    return fine._sites.manager._cell_map(fine._sites, coarse._sites)


def pooling_map(
    source: CoordinateMapKey, target: CoordinateMapKey, kernel: KernelGenerator, transposed: bool
) -> RowMap:
    if kernel.kernel_size != kernel.kernel_stride:
        return offset_map(source, target, kernel, transposed).row_map()
    return cell_map(target, source).reverse() if transposed else cell_map(source, target)


def listed(rows: RowMap) -> torch.Tensor:
    """int64 [2, pairs]: the sources and targets of a map that has one entry per source row."""
    assert rows.targets is not None
    sources = (rows.targets >= 0).nonzero()[:, 0]
    return torch.stack([sources, rows.targets[sources].long()])


def long_rows(rows: torch.Tensor | None, count: int, device: torch.device) -> torch.Tensor:
    """An index that an insertion returned, where None stands for the identity."""
    return torch.arange(count, device=device) if rows is None else rows.long()
