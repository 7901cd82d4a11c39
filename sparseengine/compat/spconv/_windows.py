"""The output sites and the maps of spconv's layers, and the record kept under an `indice_key`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..._compat_api import Cells, Geometry, checks, key_of, scaled, sites_of, tracing
from ...kernel_map import KernelMap
from ._beyond import pairs_by_number, sites_inside
from ._sites import Grid, Sites
from .core import ConvAlgo


class Window(NamedTuple):
    kernel_size: Cells
    stride: Cells
    padding: Cells
    dilation: Cells
    output_padding: Cells
    subm: bool
    transposed: bool

    def output_shape(self, shape: Any) -> Cells:
        """That of the dense layer, except that a transposed one ignores its dilation."""
        axes = zip(shape, *self[:5], strict=True)
        if self.subm:
            return tuple(shape)
        if self.transposed:
            return tuple([(n - 1) * s - 2 * p + k + extra for n, k, s, p, _, extra in axes])
        return tuple([(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d, _ in axes])


@tracing.memoized
def window_of(sizes: Cells, subm: bool, transposed: bool) -> Window:
    """`sizes` is the five tuples of a window, joined."""
    # Plain integers, since layers with equal sizes share the result.
    sizes, n = tuple([int(size) for size in sizes]), len(sizes) // 5
    size, stride, padding, dilation, extra = (sizes[i : i + n] for i in range(0, 5 * n, n))
    return Window(size, stride, padding, dilation, extra, subm, transposed)


@tracing.memoized
def geometry_of(window: Window) -> Geometry:
    size, stride, padding, dilation, extra, subm, transposed = window
    zeros = (0,) * len(size)
    if subm:
        if not all(n % 2 for n in size):
            raise ValueError(f"a submanifold layer needs an odd kernel_size, got {list(size)}")
        return Geometry(size, (1,) * len(size), zeros, zeros, dilation, "same", False)
    if transposed:  # The original's output shape ignores the dilation.
        extra = tuple(e - (n - 1) * (d - 1) for e, n, d in zip(extra, size, dilation, strict=True))
    return Geometry(
        size, stride, padding, extra if transposed else zeros, dilation, "window", transposed
    )


@tracing.memoized
def _fitted(window: Window, shape: Cells, stride: Cells) -> tuple[Geometry, Cells, Cells]:
    """For an input of this shape and native stride: the geometry, the output shape, and the stride
    that the input must have first."""
    layer, output, step = geometry_of(window), window.output_shape(shape), window.stride
    if min(output) < 1 and not window.transposed:
        # The original rounds towards zero, so a window that overhangs by less than its stride fits.
        overhang = [s - 1 if n < 1 else 0 for n, s in zip(output, step, strict=True)]
        output = window.output_shape([n + more for n, more in zip(shape, overhang, strict=True)])
        layer = layer._replace(output_padding=tuple(-more for more in overhang))
    if min(output) < 1:
        raise ValueError(
            f"a layer with kernel_size={list(window.kernel_size)}, stride={list(step)} and padding="
            f"{list(window.padding)} leaves nothing of spatial_shape={list(shape)}"
        )
    if window.transposed:
        divisible = not any(have % by for have, by in zip(stride, step, strict=True))
        return layer, output, stride if divisible else step
    fits = max(scaled(scaled(stride, step), output)) <= checks.MAX_STRIDE
    return layer, output, stride if fits else (1,) * len(step)


def _output_grid(source: Grid, window: Window) -> tuple[Grid, Grid]:
    """The input, respaced if the layer's stride needs that, and the output."""
    sites = sites_of(source.key)
    layer, shape, stride = _fitted(window, source.shape, sites.stride)
    if stride != sites.stride:
        sites = sites.respaced(stride)
        source = Grid(key_of(sites), *source[1:])
    if source.overflows:
        return source, Grid(sites_inside(source, layer, shape), shape)
    return source, Grid(key_of(sites.output(layer)), shape)


class IndiceData:
    """How a layer joins its input rows to its output rows. The tensors are built when read."""

    algo = ConvAlgo.Native

    def __init__(self, sites: Sites, grid: Grid, window: Window) -> None:
        self._sites, self._given, self._window = sites, grid, window
        self._source, self._target = (grid, grid) if window.subm else _output_grid(grid, window)

    def _offsets(self) -> Any:
        if self._source.overflows and self._window.subm:
            return pairs_by_number(self._source, geometry_of(self._window))
        source = sites_of(self._source.key)
        target = source if self._target is self._source else sites_of(self._target.key)
        return source.offset_map(target, geometry_of(self._window))

    def _input_sites(self) -> Sites:
        return self._sites if self._sites.holds(self._given) else Sites(grid=self._given)

    is_subm = property(lambda self: self._window.subm)
    ksize = property(lambda self: list(self._window.kernel_size))
    stride = property(lambda self: list(self._window.stride))
    padding = property(lambda self: list(self._window.padding))
    dilation = property(lambda self: list(self._window.dilation))
    spatial_shape = property(lambda self: list(self._source.shape))
    out_spatial_shape = property(lambda self: list(self._target.shape))
    indices = property(lambda self: self._input_sites().indices)
    out_indices = property(lambda self: self._target.indices())

    def _pairs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Input rows, output rows, and the number of pairs at each offset."""
        *lists, starts = KernelMap(self._offsets()).pairs()
        sides = [rows[: starts[-1]] for rows in lists]  # A plan's may end in unused entries.
        inputs, outputs = (
            rows if grid.first is None else grid.first[rows].long()
            for rows, grid in zip(sides, (self._source, self._target), strict=True)
        )
        return inputs, outputs, starts.diff()

    @property
    def indice_pair_num(self) -> torch.Tensor:
        """int32 [volume]"""
        return self._pairs()[2].int()

    @property
    def indice_pairs(self) -> torch.Tensor:
        """int32 [2, volume, input rows]: each offset's input rows and output rows, then -1."""
        inputs, outputs, counts = self._pairs()
        used = torch.arange(self._source.rows, device=counts.device) < counts[:, None]
        pairs = torch.full((2, *used.shape), -1, dtype=torch.int32, device=counts.device)
        pairs[:, used] = torch.stack([inputs, outputs]).int()
        return pairs

    def _table(self, backward: bool) -> torch.Tensor:
        inputs, outputs, counts = self._pairs()
        values, rows = (outputs, inputs) if backward else (inputs, outputs)
        size = len(counts), (self._source if backward else self._target).rows
        table = torch.full(size, -1, dtype=torch.int32, device=counts.device)
        table[torch.repeat_interleave(counts), rows] = values.int()
        return table

    @property
    def pair_fwd(self) -> torch.Tensor:
        """int32 [volume, output rows]: the input row at each offset, or -1."""
        return self._table(False)

    @property
    def pair_bwd(self) -> torch.Tensor:
        """int32 [volume, input rows]: the output row at each offset, or -1."""
        return self._table(True)
