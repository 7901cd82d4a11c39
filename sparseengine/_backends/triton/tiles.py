"""Cuts a map's output rows into tiles whose rows have neighbours at much the same offsets."""

# mypy: allow-untyped-defs, allow-incomplete-defs
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton.language as tl

from .launch import kernel, launch
from .rules import TILE_ROWS, ceil_div

if TYPE_CHECKING:
    from ..._coords.offset_map import OffsetMap

_PATTERN_ROWS = 256


class Tiles(NamedTuple):
    """All int32. A tile has one slot for each offset at which any of its rows has a neighbour."""

    order: torch.Tensor  # [tiles, TILE_ROWS]: the output rows, or -1.
    slot_counts: torch.Tensor  # [tiles]
    slot_offsets: torch.Tensor  # [tiles, volume]; set for the tile's slots only, as is the next.
    neighbours: torch.Tensor  # [tiles, volume, TILE_ROWS]: the input rows, or -1.


@kernel
def find_patterns(table, commonest_first, patterns, rows: int, volume: int, BLOCK: tl.constexpr):
    """One bit per offset, the rarest highest. Beyond 31 offsets, several share a bit."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    per_bit = (volume + 30) // 31
    pattern = tl.zeros([BLOCK], tl.int32)
    for place in range(volume):
        offset = tl.load(commonest_first + place)
        found = tl.load(table + offset * rows + row, row < rows, -1)
        pattern |= (found >= 0).to(tl.int32) << (place // per_bit)
    # Its place in the Gray code, in which consecutive patterns differ in one bit.
    for doubling in tl.static_range(5):
        pattern ^= pattern >> (1 << doubling)
    tl.store(patterns + row, pattern, row < rows)


@kernel
def fill_tiles(
    table,
    sorted_rows,
    order,
    slot_counts,
    slot_offsets,
    neighbours,
    rows: int,
    volume: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OFFSETS: tl.constexpr,
):
    tile = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, BLOCK_ROWS)
    place = tile * BLOCK_ROWS + lane
    row = tl.load(sorted_rows + place, place < rows, -1)
    tl.store(order + place, row.to(tl.int32))
    count = 0
    for first in range(0, volume, BLOCK_OFFSETS):
        offset = first + tl.arange(0, BLOCK_OFFSETS)
        inside = (offset < volume)[:, None] & (row >= 0)[None, :]
        found = tl.load(table + offset.to(tl.int64)[:, None] * rows + row[None, :], inside, -1)
        used = (tl.max(found, 1) >= 0).to(tl.int32)
        slot = tile * volume + count + tl.cumsum(used, 0) - 1
        tl.store(slot_offsets + slot, offset, used > 0)
        tl.store(neighbours + slot[:, None] * BLOCK_ROWS + lane[None, :], found, used[:, None] > 0)
        count += tl.sum(used, 0)
    tl.store(slot_counts + tile, count)


def _tiles_of(table: torch.Tensor) -> Tiles:
    volume, rows = table.shape
    commonest_first = (table >= 0).sum(1, dtype=torch.int32).argsort(descending=True, stable=True)
    patterns = table.new_empty(rows)
    grid = (ceil_div(rows, _PATTERN_ROWS),)
    launch(find_patterns, grid, table, commonest_first, patterns, rows, volume, _PATTERN_ROWS)
    count = ceil_div(rows, TILE_ROWS)
    shapes = (count, TILE_ROWS), (count,), (count, volume), (count, volume, TILE_ROWS)
    tiles = Tiles(*map(table.new_empty, shapes))
    sorted_rows = patterns.argsort(stable=True)
    launch(fill_tiles, (count,), table, sorted_rows, *tiles, rows, volume, TILE_ROWS, 32)
    return tiles


def tiles_of(offsets: "OffsetMap") -> Tiles:
    return offsets.view("tiles", lambda: _tiles_of(offsets.build_table()))


def probe(device: torch.device) -> None:
    """Raises unless Triton can compile and launch a kernel on the device."""
    _tiles_of(torch.zeros(1, 1, dtype=torch.int32, device=device))
