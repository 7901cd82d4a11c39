"""A layer's sites and neighbours where indices lie beyond `spatial_shape`, or below 0.

spconv does not check them, and networks have been trained so. It numbers the cells of the shape
row by row, which gives an index beyond the end of one row the number of a cell in the next. In a
submanifold layer each site then looks up the second half of its window, inside the shape, and is
paired both ways with the first site that has the number.
"""

from __future__ import annotations

import math

import torch

from ..._compat_api import Cells, Geometry, Pairs, divided, footprint, scaled
from ...kernel_shape import KernelShape
from ...key import CoordinateKey
from ._sites import Grid


def sites_inside(grid: Grid, layer: Geometry, output_shape: Cells) -> CoordinateKey:
    """The cells of the output whose window covers a site."""
    key, window = grid.key, footprint(layer).offsets
    step = (divided if layer.transposed else scaled)(key.stride, layer.stride)
    reach = window if layer.transposed else KernelShape(-window.offsets)
    bounds = (0,) * len(step), scaled(output_shape, step)
    return key.manager.expand(key, reach, tensor_stride=step, bounds=bounds)


def pairs_by_number(grid: Grid, layer: Geometry) -> Pairs:
    cells, window = grid.cells().long(), footprint(layer).offsets.offsets
    steps = window[len(window) // 2 + 1 :, None].to(cells.device)
    spans = cells.new_tensor([math.prod(grid.shape[axis:]) for axis in range(cells.shape[1])])
    numbers, order = (cells * spans).sum(1).sort(stable=True)
    ranks = torch.arange(len(order), device=order.device)

    targets = cells[order, 1:] + steps
    wanted = numbers + (steps * spans[1:]).sum(2)
    found = torch.searchsorted(numbers, wanted).clamp(max=len(order) - 1)
    hit = ((targets >= 0) & (targets < cells.new_tensor(grid.shape))).all(2)
    hit &= numbers[found] == wanted

    seekers, centre = ranks.expand_as(found), ranks[None]
    used = torch.cat([hit.flip(0), centre >= 0, hit])
    inputs = torch.cat([seekers, centre, found])[used]
    outputs = torch.cat([found.flip(0), centre, seekers])[used]
    starts = torch.nn.functional.pad(used.sum(1).cumsum(0), (1, 0))
    return Pairs(inputs.int(), outputs.int(), starts, order.int(), order.int())
