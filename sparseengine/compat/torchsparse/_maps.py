"""The entries of `kmaps`: how a layer joins its input rows to its output rows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..._compat_api import Cells, Geometry, sites_of
from ...kernel_map import KernelMap
from ...kernel_shape import KernelShape
from ...key import CoordinateKey
from ._sites import ONES, Sites

TILE_ROWS = 128  # Version 2.1 pads its tables to a multiple of this many rows.


def padded(table: torch.Tensor, value: int) -> torch.Tensor:
    padding = table.new_full((-len(table) % TILE_ROWS, *table.shape[1:]), value)
    return torch.cat([table, padding]).int()


def centred(kernel_size: Cells) -> Cells:
    """The lowest offset on each axis. An even kernel reaches further up than down."""
    return tuple([-((size - 1) // 2) for size in kernel_size])


@functools.lru_cache(256)
def kernel_offsets(kernel_size: Cells, lowest: Cells) -> tuple[Cells, ...]:
    """In the order of the weights: x runs fastest if their number is odd, and z if it is even."""
    axes = [range(low, low + size) for low, size in zip(lowest, kernel_size, strict=True)]
    if math.prod(kernel_size) % 2 == 0:
        return tuple(itertools.product(*axes))
    return tuple(offset[::-1] for offset in itertools.product(*axes[::-1]))


@functools.lru_cache(256)
def _geometry(kernel_size: Cells, lowest: Cells, spacing: Cells) -> Geometry:
    shape, zeros = KernelShape(kernel_offsets(kernel_size, lowest)), (0, 0, 0)
    return Geometry(shape, ONES, zeros, zeros, spacing, "same", False)


class Window(Protocol):
    """One version's rules for a layer. Equal windows make equal maps of equal sites."""

    @property
    def kernel_size(self) -> Cells: ...

    @property
    def stride(self) -> Cells: ...

    @property
    def dilation(self) -> Cells: ...

    def lowest(self) -> Cells:
        """The lowest offset on each axis."""

    def spacing(self, key: CoordinateKey) -> Cells | None:
        """The distance between neighbours in cells of `key`; None if its cells are too large."""

    def downsampled(self, sites: Sites) -> CoordinateKey:
        """The output sites of a strided layer."""

    def output_range(self) -> Cells | None:
        """The output's `spatial_range`."""


class Joint:
    """Reads as the list of version 1.4 and as the dict of version 2.1, built when asked for."""

    def __init__(self, source: Sites, window: Window, target: Sites | None = None) -> None:
        if target is None and window.stride != ONES:
            target = Sites(window.downsampled(source), source.batch_last)
        self.source, self.window, self.target = source, window, target or source

    def offsets(self) -> Any:
        """The native map, which the native manager caches."""
        window, key = self.window, self.source.key
        layer = _geometry(window.kernel_size, window.lowest(), window.spacing(key))
        return sites_of(key).offset_map(sites_of(self.target.key), layer)

    def _table(self) -> torch.Tensor:
        """int64 [output rows, volume]: the input row at each offset, or -1."""
        table, first = KernelMap(self.offsets()).table(), self.source.first
        if first is not None:
            table = torch.where(table < 0, table, first[table])
        return table if self.target.inverse is None else table[self.target.inverse]

    def _pairs(self) -> torch.Tensor:
        """int64 [pairs, 2]: input row and output row, offset after offset."""
        table = self._table().T
        offsets, outputs = (table >= 0).nonzero().unbind(1)
        return torch.stack([table[offsets, outputs], outputs], 1)

    def _parts(self) -> dict[str, Callable[[], Any]]:
        return {
            "nbmaps": self._pairs,
            "nbsizes": lambda: (self._table() >= 0).sum(0),
            "sizes": lambda: (len(self.source.snapshot), len(self.target.snapshot)),
            "out_in_map": lambda: padded(self._table(), -1),
            "coords": self.target.coords,
            "spatial_range": self.window.output_range,
        }

    def __len__(self) -> int:
        return 3

    def __getitem__(self, name: int | str) -> Any:
        parts = self._parts()
        return parts[name if isinstance(name, str) else list(parts)[: len(self)][name]]()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._parts() else default


def _sites_for(
    coords: Any, batch_last: bool, window: Window | None, kmaps: dict[Any, Any]
) -> Sites:
    """Those of an earlier layer, with their maps, if they are still right."""
    joints = [joint for joint in kmaps.values() if isinstance(joint, Joint)]
    known = dict.fromkeys(side for joint in joints for side in (joint.source, joint.target))
    for sites in sorted(known, key=lambda sites: not sites.is_watching(coords)):
        if (window is None or window.spacing(sites.key)) and sites.holds(coords):
            return sites
    return Sites.given(coords, batch_last)


def joint_for(
    coords: Any,
    batch_last: bool,
    window: Window,
    kmaps: dict[Any, Any],
    name: Any,
    output_coords: Any = None,
) -> Joint:
    """`kmaps[name]`, made anew unless it has these coordinates and this window."""
    known = kmaps.get(name)
    if isinstance(known, Joint) and known.window == window and known.source.holds(coords):
        return known
    with torch.inference_mode(False):
        target = None
        if output_coords is not None:
            target = _sites_for(output_coords, batch_last, None, kmaps)
        joint = Joint(_sites_for(coords, batch_last, window, kmaps), window, target)
    if known is None or isinstance(known, Joint):  # An entry that the program made stays.
        kmaps[name] = joint
    return joint
