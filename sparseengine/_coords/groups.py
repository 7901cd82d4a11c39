"""Lays groups of rows out as dense batches, each of groups with nearly equal lengths."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .row_map import RowMap

# Lengths that agree in this many leading bits share a batch, so padding adds under a quarter.
_SIGNIFICANT_BITS = 3


class GroupBatch(NamedTuple):
    rows: Tensor  # int32 [groups, length]; -1 is padding.
    is_padded: bool


class Layout(NamedTuple):
    """A slot is an entry of a batch's `rows`, counted through all batches."""

    batches: list[GroupBatch]
    to_slots: RowMap
    to_rows: RowMap


def _length_classes(lengths: Tensor) -> Tensor:
    powers = 1 << torch.arange(_SIGNIFICANT_BITS, 32, device=lengths.device)
    dropped_bits = torch.searchsorted(powers, lengths - 1, right=True)
    return ((lengths - 1 >> dropped_bits) + 1) << dropped_bits


def lay_out(order: Tensor, starts: Tensor, lengths: Tensor, borrowed: Tensor) -> Layout:
    """Group g has lengths[g] > 0 rows of `order` from starts[g]. Its first borrowed[g] rows get
    their results from another group, and so each row belongs to exactly one."""
    classes, by_class = _length_classes(lengths).sort(stable=True)
    counts = classes.unique_consecutive(return_counts=True)[1].tolist()
    parts = by_class.split(counts) if counts else ()
    ranges = [torch.stack(lengths[groups].aminmax()) for groups in parts]
    limits = torch.stack(ranges).tolist() if parts else []
    order = torch.cat([order.int(), order.new_full((1,), -1, dtype=torch.int32)])
    batches, owners = [], [order[:0]]
    for groups, (shortest, longest) in zip(parts, limits, strict=True):
        places = torch.arange(longest, device=order.device)
        rows = order[(starts[groups, None] + places).where(places < lengths[groups, None], -1)]
        batches.append(GroupBatch(rows, shortest < longest))
        owners.append(rows.where(places >= borrowed[groups, None], -1).view(-1))
    sources, count = torch.cat([order[:0], *(rows.view(-1) for rows, _ in batches)]), len(order) - 1
    slots = torch.arange(len(sources), dtype=torch.int32, device=order.device)
    # Slots that own no row write to a spare last entry.
    own_slots = torch.empty_like(order).index_put_((torch.cat(owners),), slots)[:-1]
    return Layout(
        batches,
        RowMap(sources, None, count, len(sources), (2, 1)),
        RowMap(own_slots, None, len(sources), count, (1, 1)),
    )
