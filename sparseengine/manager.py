"""Makes coordinate sets and the kernel maps between them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from . import _frame
from ._arguments import (
    MAX_BATCH_SIZE,
    Floats,
    Ints,
    as_tensor,
    check_device,
    describe,
    int32_coordinates,
    per_axis,
)
from ._backends import native
from ._backends.maps import OffsetMap, RowMap, cached
from ._frame import Bounds, BoundsLike, Cells, Frame
from ._traced.breaks import untraced_methods
from .kernel_map import KernelMap
from .kernel_shape import KernelShape, KernelSize, kernel_size_for
from .key import CoordinateKey, check_key, wrap

if TYPE_CHECKING:
    from . import _C

__all__ = ["CoordinateManager"]

_cube = functools.lru_cache(256)(KernelShape.cube)


def scaled(first: Cells, second: Cells) -> Cells:
    return tuple(map(operator.mul, first, second))


def _shape_and_step(
    kernel_size: KernelSize, dilation: Ints, first: Cells, second: Cells
) -> tuple[KernelShape, Cells]:
    size = kernel_size_for(kernel_size, len(first))
    finer = tuple(map(math.gcd, first, second))
    step = scaled(per_axis(dilation, len(first), "dilation"), finer)
    return size if isinstance(size, KernelShape) else _cube(size), step


def _fitted(frame: Frame, key: _C.Key, rows: int) -> Frame:
    """The frame with its batch size settled, once the sites are known to lie inside it."""
    (first, *low), (last, *high) = key.box()
    if rows and not 0 <= first <= last < MAX_BATCH_SIZE:
        raise ValueError(
            f"batch indices (column 0 of the coordinates) must be from 0 to {MAX_BATCH_SIZE - 1}, "
            f"got {first if first < 0 else last}"
        )
    if frame.batch_size < 0:
        frame = frame._replace(batch_size=last + 1 if rows else 0)
    if rows and last >= frame.batch_size:
        raise ValueError(f"batch index {last} is too large for batch_size={frame.batch_size}")
    if rows and frame.bounds is not None:
        lower, upper = frame.bounds
        if any(map(operator.lt, low, lower)) or any(map(operator.ge, high, upper)):
            raise ValueError(
                f"coordinates from {tuple(low)} to {tuple(high)} lie outside the bounds "
                f"{frame.bounds}"
            )
    return frame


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
        frame = _frame.parse_frame(
            rows.shape[1] - 1, stride, batch_size, bounds, voxel_size, origin
        )
        key, _, inverse = self._insert(rows, frame)
        return key, torch.arange(len(key), device=key.device) if inverse is None else inverse.long()

    def stride(self, key: CoordinateKey, stride: Ints) -> CoordinateKey:
        """The sites floored to multiples of `key.stride * stride`; sorted and cached. A stride
        of 1 gives the key itself."""
        check_key(key, "key")
        return self._floor(key, scaled(key.stride, per_axis(stride, key.ndim, "stride")))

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
        check_key(key, "key")
        stride = (
            key.stride
            if tensor_stride is None
            else per_axis(tensor_stride, key.ndim, "tensor_stride")
        )
        shape, step = _shape_and_step(kernel_size, dilation, key.stride, stride)
        limits = _frame.covering(_frame.parse_bounds(bounds, key.ndim), stride)
        return self._expand(key, shape._encode(step), stride, limits)

    def prune(self, key: CoordinateKey, mask: torch.Tensor) -> CoordinateKey:
        """The rows where the bool [rows] mask is true, in their order."""
        return self._select(check_key(key, "key"), mask)[0]

    def union(self, keys: Sequence[CoordinateKey]) -> CoordinateKey:
        """The sites that are in any of the sets; sorted."""
        return self._unite([check_key(key, "each key") for key in keys])[0]

    def locate(self, key: CoordinateKey, coordinates: torch.Tensor) -> torch.Tensor:
        """int64 [N]: for each integer [N, 1 + D] coordinate the row whose cell holds it, or -1."""
        check_key(key, "key")
        queries = int32_coordinates(coordinates)
        check_device(queries, "coordinates", key.device, "the sites are")
        if queries.shape[1] != 1 + key.ndim:
            raise ValueError(f"got {queries.shape[1] - 1}D coordinates for {key.ndim}D sites")
        return self._locate(key, queries).long()

    def kernel_map(
        self,
        input: CoordinateKey,
        output: CoordinateKey,
        kernel_size: KernelSize,
        dilation: Ints = 1,
    ) -> KernelMap:
        """The cached map in which each output site reads `site + offset * dilation * stride`, with
        the finer of the two sets' strides."""
        _frame.check_same_space(
            check_key(input, "input")._frame, check_key(output, "output")._frame
        )
        shape, step = _shape_and_step(kernel_size, dilation, input.stride, output.stride)
        return KernelMap(self._offset_map(input, output, shape, step))

    def _native_for(self, device: torch.device) -> tuple[_C.Manager, torch.device]:
        module, home = native.home_of(device)
        if module not in self._natives:
            self._natives.setdefault(module, module.Manager())
        return self._natives[module], home

    def _insert(
        self,
        rows: torch.Tensor,
        frame: Frame,
        sort: bool = False,
        relative: CoordinateKey | None = None,
    ) -> tuple[CoordinateKey, torch.Tensor | None, torch.Tensor | None]:
        """The key, each site's first row and each row's site; None if the sites are the rows."""
        manager, home = self._native_for(rows.device)
        made, first, inverse = manager.insert(
            rows.to(home).contiguous(),
            frame.stride,
            sort,
            None if relative is None else relative._native,
        )
        key = wrap(made, self, _fitted(frame, made, rows.shape[0]), rows.device)
        if first is None or inverse is None:
            return key, None, None
        return key, first.to(key.device), inverse.to(key.device)

    def _restore(self, coordinates: Any, parent: Any, *frame_values: Any) -> CoordinateKey:
        rows = int32_coordinates(coordinates)
        frame = _frame.parse_frame(rows.shape[1] - 1, *frame_values)
        if parent is not None:
            parent = check_key(parent, "the stored parent").to(rows.device)
        key, first, _ = self._insert(rows, frame, False, parent)
        if first is not None:
            raise ValueError("the stored CoordinateKey is damaged: it holds a site twice")
        return key

    def _floor(self, key: CoordinateKey, stride: Cells) -> CoordinateKey:
        return wrap(
            key._native.floor(stride), key.manager, key._frame.at_stride(stride), key.device
        )

    def _expand(
        self, key: CoordinateKey, offsets: bytes, stride: Cells, bounds: Bounds | None
    ) -> CoordinateKey:
        frame = key._frame._replace(stride=stride, bounds=bounds)
        return wrap(key._native.expand(offsets, stride, bounds), key.manager, frame, key.device)

    def _select(
        self, key: CoordinateKey, mask: torch.Tensor, frame: Frame | None = None
    ) -> tuple[CoordinateKey, RowMap]:
        """The kept sites, and the map that carries the old rows to them."""
        mask = as_tensor(mask, "mask")
        if mask.dtype != torch.bool or mask.shape != (len(key),):
            raise ValueError(
                f"the mask must be bool [{len(key)}], one entry per row; got {describe(mask)}"
            )
        check_device(mask, "mask", key.device, "the sites are")
        made, kept, _ = key._native.select(mask.to(native.home_of(key.device)[1]).contiguous())
        pruned = wrap(made, key.manager, frame or key._frame, key.device)
        return pruned, RowMap(kept.to(key.device), None, len(key), len(pruned))

    def _unite(self, keys: Sequence[CoordinateKey]) -> tuple[CoordinateKey, list[RowMap]]:
        """The union, and for each set the map that carries its rows there."""
        if not keys:
            raise ValueError("a union needs at least one operand")
        frame = _frame.joined([key._frame for key in keys])
        for key in keys:
            check_device(key._coordinates, "an operand", keys[0].device, "the first is")
        relative = next((key for key in keys if key.parent is not None), None)
        rows = torch.cat([key._coordinates for key in keys])
        united, _, inverse = self._insert(rows, frame, True, relative)
        if inverse is None:
            inverse = torch.arange(len(united), dtype=torch.int32, device=united.device)
        parts = inverse.split([len(key) for key in keys])
        return united, [RowMap(None, part, len(part), len(united)) for part in parts]

    def _locate(self, key: CoordinateKey, queries: torch.Tensor) -> torch.Tensor:
        home = native.home_of(key.device)[1]
        return key._native.locate(queries.to(home).contiguous()).to(key.device)

    def _native_map(
        self, input: CoordinateKey, output: CoordinateKey, offsets: bytes
    ) -> _C.KernelMap:
        check_device(output._coordinates, "output sites", input.device, "the input is")
        return self._native_for(input.device)[0].kernel_map(input._native, output._native, offsets)

    def _offset_map(
        self, input: CoordinateKey, output: CoordinateKey, shape: KernelShape, step: Cells
    ) -> OffsetMap:
        made = self._native_map(input, output, shape._encode(step))
        return OffsetMap(made, shape.volume, input._state.side, output._state.side, input.device)

    def _cell_map(self, fine: CoordinateKey, coarse: CoordinateKey) -> RowMap:
        """Carries each row of `fine` to the row of `coarse` whose cell holds it, if any."""
        # Kept with the map of the zero offset, so that it goes when either set does.
        views = self._native_map(fine, coarse, bytes(8 * fine.ndim)).attach({})
        return cached(
            views,
            "cells",
            lambda: RowMap(None, self._locate(coarse, fine._coordinates), len(fine), len(coarse)),
        )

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
