"""Makes coordinate sets and the kernel maps between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ._arguments import Floats, Ints, Origins, check_device, describe, int32_coordinates, per_axis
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
        origin: Origins | None = None,
    ) -> tuple[CoordinateKey, torch.Tensor]:
        """Make a set of sites from coordinates.

        Args:
            coordinates: Integer [N, 1 + D] with the batch index first. Rows may repeat.
            stride: The spacing of the sites, for all axes or per axis. Coordinates are in units of
                the finest grid, so they are multiples of it.
            batch_size: The number of batch items. Defaults to the largest batch index plus one.
            bounds: The extent of the grid, which must hold every site: a shape, or (lower, upper)
                with upper excluded. In the units of the coordinates, and rounded outwards to
                multiples of `stride`.
            voxel_size: The size of a cell of the finest grid, for all axes or per axis.
            origin: Where coordinate 0 lies: a number, [D], or [batch_size, D] for each item.
                Coordinate c lies at origin + c * voxel_size.

        Returns:
            The key of the distinct coordinates, in order of first occurrence, and int64 [N] with
            the row that each given coordinate became.
        """
        rows = int32_coordinates(coordinates)
        grid = parse_grid(rows.shape[1] - 1, stride, batch_size, bounds, voxel_size, origin)
        sites, _, inverse = insert(self, rows, grid)
        if inverse is None:
            inverse = torch.arange(sites.rows, device=sites.device)
        return key_of(sites), inverse.long()

    def stride(self, key: CoordinateKey, stride: Ints) -> CoordinateKey:
        """Downsample a set: floor its sites to multiples of `key.stride * stride`.

        Args:
            key: The sites to downsample.
            stride: The factor by which the stride grows, for all axes or per axis.

        Returns:
            The key of the coarser sites, sorted and cached. A stride of 1 gives `key` itself.
        """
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
        """Grow a set: add every offset of a kernel to every site.

        Args:
            key: The sites to grow.
            kernel_size: One size, one per axis, or a `KernelShape`. The offsets of a size are those
                of `KernelShape.cube`.
            dilation: The spacing of the offsets, for all axes or per axis, in units of the greatest
                common divisor of `key.stride` and `tensor_stride`.
            tensor_stride: The stride of the result; only sites at its multiples are kept. Defaults
                to `key.stride`.
            bounds: A shape, or (lower, upper) with upper excluded, rounded outwards to multiples of
                `tensor_stride`. Only sites inside are kept. The bounds of `key` do not apply.

        Returns:
            The key of the new sites, sorted and cached.
        """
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
        """Keep the sites that a mask selects.

        Args:
            key: The sites to select from.
            mask: Bool [rows], true for the rows to keep.

        Returns:
            The key of the kept sites, in their order.
        """
        return key_of(_live(key).select(mask)[0])

    def union(self, keys: Sequence[CoordinateKey]) -> CoordinateKey:
        """Merge sets of sites.

        Args:
            keys: At least one key, all of one stride and on one device.

        Returns:
            The key of the sites that are in any of the sets, sorted.
        """
        return key_of(unite(self, [_live(key, "each key") for key in keys])[0])

    def locate(self, key: CoordinateKey, coordinates: torch.Tensor) -> torch.Tensor:
        """Look up the row whose cell holds each coordinate.

        Args:
            key: The sites to search.
            coordinates: Integer [N, 1 + D] with the batch index first. They need not be multiples
                of the stride.

        Returns:
            int64 [N]: the row in `key`, or -1 where there is none.
        """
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
        """Find the pairs of input and output rows that a kernel connects.

        Each output site reads the input at `site + offset * dilation * stride`, with the finer of
        the two sets' strides (their greatest common divisor).

        Args:
            input: The input sites.
            output: The output sites, on the same device.
            kernel_size: One size, one per axis, or a `KernelShape`. The offsets of a size are those
                of `KernelShape.cube`: an odd size is centred even if it equals the ratio of the
                strides, unlike in `functional.conv`.
            dilation: The spacing of the kernel's offsets, for all axes or per axis.

        Returns:
            The map from `len(input)` rows to `len(output)` rows. It is cached.
        """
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
