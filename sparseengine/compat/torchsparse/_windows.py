"""The output sites and offsets of version 2.1's layers, which depend on its `kmap_mode`."""

from __future__ import annotations

import math
import warnings
from typing import Any, NamedTuple

import torch

from ..._compat_api import Cells, checks, scaled
from ...kernel_shape import KernelShape
from ...key import CoordinateKey
from ._maps import centred, kernel_offsets
from ._sites import ONES, Sites
from .tensor import get_allow_negative_coordinates

KMAP_MODES = "hashmap_on_the_fly", "hashmap"
DOWNSAMPLE_MODES = "spconv", "minkowski"


class Window(NamedTuple):
    """Implements `_maps.Window`."""

    kernel_size: Cells
    stride: Cells
    padding: Cells
    spatial_range: Cells | None  # Of the input.
    on_the_fly: bool
    minkowski: bool
    allow_negative: bool
    dilation: Cells = ONES  # A layer's own has no effect.

    def lowest(self) -> Cells:
        if self.on_the_fly and self.stride != ONES:
            return tuple([-pad for pad in self.padding])
        if self.on_the_fly and math.prod(self.kernel_size) % 2 == 0:
            return 0, 0, 0
        return centred(self.kernel_size)

    def spacing(self, key: CoordinateKey) -> Cells:
        return ONES

    def output_range(self) -> Cells | None:
        if self.spatial_range is None:
            return None
        batch_size, *extents = self.spatial_range
        axes = zip(extents, *self[:3], strict=True)
        return batch_size, *[(n + 2 * p - k) // s + 1 for n, k, s, p in axes]

    def downsampled(self, sites: Sites) -> CoordinateKey:
        return self.sites_below(sites, self.output_range())

    def sites_below(self, sites: Sites, output_range: Cells | None) -> CoordinateKey:
        key, axes = sites.key, list(zip(*self[:3], strict=True))
        floors = not self.on_the_fly and (self.minkowski or all(s in (1, k) for k, s, _ in axes))
        if floors or not len(key):
            return key.manager.stride(key, self.stride)
        least, most = torch.stack(sites.snapshot[:, 1:].aminmax(dim=0)).tolist()
        lower = [0, 0, 0]
        if self.allow_negative:
            lower = [int((n - 2 * p + k - 1) / s) for n, (k, s, p) in zip(least, axes, strict=True)]
        elif min(least) < 0:
            warnings.warn(
                "a strided layer drops the sites at negative coordinates, as torchsparse does; "
                "shift them, or call torchsparse.tensor.set_allow_negative_coordinates(True)",
                stacklevel=1,
            )
        upper = [(n + 2 * p - k + 1) // s + 1 for n, (k, s, p) in zip(most, axes, strict=True)]
        if output_range is not None:
            upper = list(output_range[1:])
        step = scaled(key.stride, self.stride)
        bounds = scaled(tuple(lower), step), scaled(tuple(map(max, lower, upper)), step)
        reach = kernel_offsets(self.kernel_size, tuple(p - k + 1 for k, _, p in axes))
        return key.manager.expand(key, KernelShape(reach), tensor_stride=step, bounds=bounds)

    def warn_if_negative(self, coords: torch.Tensor) -> None:
        is_bounded = self.on_the_fly and self.stride == ONES and not self.allow_negative
        if is_bounded and bool((coords < 0).any()):
            warnings.warn(
                "torchsparse 2.1 misses the neighbours at negative coordinates, which count here, "
                "so weights trained with it give other results; shift the coordinates, or call "
                "torchsparse.tensor.set_allow_negative_coordinates(True)",
                stacklevel=1,
            )

    def coords_above(self, rows: torch.Tensor, output_range: Cells | None) -> torch.Tensor:
        """A generative layer's sites: every input plus every offset, clamped to the range."""
        if output_range is None or min(output_range[1:]) < 1:
            raise ValueError(
                "a generative layer needs a spatial_range that leaves its output at least one "
                f"cell, and this one has {output_range}"
            )
        spread = Sites.given(rows, False, self.stride).key
        reach = KernelShape(kernel_offsets(self.kernel_size, centred(self.kernel_size)))
        coords = spread.manager.expand(spread, reach, tensor_stride=1).coordinates
        for axis, extent in enumerate(output_range[1:], 1):
            coords[:, axis].clamp_(0, extent - 1)
        return coords.unique(dim=0)


def checked_range(spatial_range: Any) -> Cells | None:
    """Programs may append the channels to it, which layers drop."""
    if spatial_range is None:
        return None
    return checks.per_axis(spatial_range[:4], 4, "spatial_range", checks.INT32_MIN, 2**31)


def window_of(
    kernel_size: Any,
    stride: Any,
    padding: Any,
    spatial_range: Any,
    kmap_mode: str = "hashmap",
    downsample_mode: str = "spconv",
) -> Window:
    return Window(
        checks.per_axis(kernel_size, 3, "kernel_size"),
        checks.per_axis(stride, 3, "stride"),
        checks.per_axis(padding, 3, "padding", 0),
        checked_range(spatial_range),
        checks.choice(kmap_mode, "kmap_mode", KMAP_MODES) == "hashmap_on_the_fly",
        checks.choice(downsample_mode, "downsample_mode", DOWNSAMPLE_MODES) == "minkowski",
        get_allow_negative_coordinates(),
    )
