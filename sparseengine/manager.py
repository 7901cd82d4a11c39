"""Makes coordinate sets and the kernel maps between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ._arguments import Floats, Ints, check_device, describe, int32_coordinates, per_axis
from ._backends import native
from ._coords.grid import (
    BoundsLike,
    Cells,
    check_same_space,
    covering,
    parse_bounds,
    parse_grid,
    scaled,
)
from ._coords.live import LiveSites, insert, unite
from ._torch.tracing import untraced_methods
from .kernel_map import KernelMap
from .kernel_shape import KernelShape, KernelSize, kernel_size_for
from .key import CoordinateKey, key_of, sites_of

if TYPE_CHECKING:
    from . import _C

__all__ = ["CoordinateManager"]

_cube = functools.lru_cache(256)(KernelShape.cube)


def _live(key: object, name: str = "key") -> LiveSites:
    return sites_of(key, name).live()


def _shape_and_step(
    kernel_size: KernelSize, dilation: Ints, first: Cells, second: Cells
) -> tuple[KernelShape, Cells]:
    size = kernel_size_for(kernel_size, len(first))
    finer = tuple(map(math.gcd, first, second))
    step = scaled(per_axis(dilation, len(first), "dilation"), finer)
    return size if isinstance(size, KernelShape) else _cube(size), step


@untraced_methods
class CoordinateManager:
    """Hands out keys to coordinate sets and caches the kernel maps between them.

    A `SparseTensor` makes its own manager, and sets of different managers combine freely, so only
    code that builds its own operations needs this class.

    >>> manager = CoordinateManager()
    >>> key, _ = manager.insert(torch.tensor([[0, 0], [0, 1], [0, 5]]))
    >>> manager.kernel_map(key, key, 3).table().tolist()
    [[-1, 0, 1], [0, 1, -1], [-1, 2, -1]]
    """

    def __init__(self) -> None:
        self._natives: dict[ModuleType, _C.Manager] = {}

    @property
    def num_keys(self) -> int:
        """How many of its coordinate sets are alive."""
        return sum(manager.set_count() for manager in self._natives.values())

    @property
    def num_maps(self) -> int:
        """How many kernel maps it holds."""
        return sum(manager.map_count() for manager in self._natives.values())

    def insert(
        self,
        coordinates: torch.Tensor,
        *,
        stride: Ints = 1,
        batch_size: int | None = None,
        bounds: BoundsLike | None = None,
        voxel_size: Floats | None = None,
        origin: Floats | None = None,
    ) -> tuple[CoordinateKey, torch.Tensor]:
        """The distinct rows of integer [N, 1 + D] in order of first occurrence, and the int64 [N]
        row that each given one became. `SparseTensor` describes the other arguments."""
        rows = int32_coordinates(coordinates)
        grid = parse_grid(rows.shape[1] - 1, stride, batch_size, bounds, voxel_size, origin)
        sites, _, inverse = insert(self, rows, grid)
        if inverse is None:
            inverse = torch.arange(sites.rows, device=sites.device)
        return key_of(sites), inverse.long()

    def stride(self, key: CoordinateKey, stride: Ints) -> CoordinateKey:
        """The sites floored to multiples of `key.stride * stride`; sorted and cached. A stride
        of 1 gives the key itself."""
        sites = _live(key)
        return key_of(sites.floor(scaled(sites.stride, per_axis(stride, key.ndim, "stride"))))

    def expand(
        self,
        key: CoordinateKey,
        kernel_size: KernelSize,
        *,
        dilation: Ints = 1,
        tensor_stride: Ints | None = None,
        bounds: BoundsLike | None = None,
    ) -> CoordinateKey:
        """Every site plus every offset, where that is a multiple of `tensor_stride` (by default the
        key's own) and inside `bounds`; sorted and cached."""
        sites = _live(key)
        stride = (
            key.stride
            if tensor_stride is None
            else per_axis(tensor_stride, key.ndim, "tensor_stride")
        )
        shape, step = _shape_and_step(kernel_size, dilation, key.stride, stride)
        limits = covering(parse_bounds(bounds, key.ndim), stride)
        return key_of(sites.expand(shape._scaled_bytes(step), stride, limits))

    def prune(self, key: CoordinateKey, mask: torch.Tensor) -> CoordinateKey:
        """The rows where the bool [rows] mask is true, in their order."""
        return key_of(_live(key).select(mask)[0])

    def union(self, keys: Sequence[CoordinateKey]) -> CoordinateKey:
        """The sites that are in any of the sets; sorted."""
        return key_of(unite(self, [_live(key, "each key") for key in keys])[0])

    def locate(self, key: CoordinateKey, coordinates: torch.Tensor) -> torch.Tensor:
        """int64 [N]: for each integer [N, 1 + D] coordinate the row whose cell holds it, or -1."""
        sites = _live(key)
        queries = int32_coordinates(coordinates)
        check_device(queries, "coordinates", key.device, "the sites are")
        if queries.shape[1] != 1 + key.ndim:
            raise ValueError(f"got {queries.shape[1] - 1}D coordinates for {key.ndim}D sites")
        return sites.locate(queries).long()

    def kernel_map(
        self,
        input: CoordinateKey,
        output: CoordinateKey,
        kernel_size: KernelSize,
        dilation: Ints = 1,
    ) -> KernelMap:
        """The cached map in which each output site reads `site + offset * dilation * stride`, with
        the finer of the two sets' strides."""
        source, target = _live(input, "input"), _live(output, "output")
        check_same_space(source.grid, target.grid)
        check_device(target.coordinates(), "output sites", source.device, "the input is")
        shape, step = _shape_and_step(kernel_size, dilation, source.stride, target.stride)
        manager, _ = self._native_for(source.device)
        found = manager.kernel_map(source.native, target.native, shape._scaled_bytes(step))
        return KernelMap(source.wrap_map(found, target, shape.volume))

    def _native_for(self, device: torch.device) -> tuple[_C.Manager, torch.device]:
        module, home = native.home_of(device)
        if module not in self._natives:
            self._natives.setdefault(module, module.Manager())
        return self._natives[module], home

    def _restore(self, coordinates: Any, parent: Any, *grid_values: Any) -> LiveSites:
        rows = int32_coordinates(coordinates)
        grid = parse_grid(rows.shape[1] - 1, *grid_values)
        if parent is not None:
            sites_of(parent, "the stored parent")
            parent = _live(parent.to(rows.device))
        sites, first, _ = insert(self, rows, grid, False, parent)
        if first is not None:
            raise ValueError("the stored CoordinateKey is damaged: it holds a site twice")
        return sites

    def __deepcopy__(self, memo: dict[int, Any]) -> CoordinateManager:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return CoordinateManager, ()

    def __repr__(self) -> str:
        return f"CoordinateManager(num_keys={self.num_keys}, num_maps={self.num_maps})"


def manager_or_new(manager: object) -> CoordinateManager:
    if manager is None:
        return CoordinateManager()
    if not isinstance(manager, CoordinateManager):
        raise TypeError(f"manager must be a CoordinateManager, got {describe(manager)}")
    return manager
