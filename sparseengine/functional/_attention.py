"""Self-attention within patches of a curve, and within windows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .._arguments import (
    MAX_ROWS,
    MAX_STRIDE,
    Ints,
    as_tensor,
    check_device,
    check_floating,
    choice,
    describe,
    integer,
    per_axis,
    real,
)
from .._coords.grid import Cells, Grid
from .._coords.groups import Layout, lay_out
from .._coords.live import LiveSites, insert
from .._coords.row_map import RowMap
from .._coords.views import cached
from .._primitives.reduce import move_rows
from .._torch.tracing import untraced_if_live
from ._dense import cells_of
from ._operands import check_sparse
from ._serialization import CURVES, curve_order

if TYPE_CHECKING:
    from ..tensor import SparseTensor

MOST_GROUPS = 2**16 - 1  # In one call: the limit of torch's CUDA kernels.
_MOST_BIASES = 2**24  # In one call, to bound their memory.


def _patches(sites: LiveSites, size: int, curve: str) -> Layout:
    bounds, _ = sites.items().listed_groups()
    rows = bounds.diff()
    counts = -(-rows // size)
    items = torch.repeat_interleave(counts)
    numbers = torch.arange(len(items), device=sites.device) - (counts.cumsum(0) - counts)[items]
    lengths = rows[items].clamp(max=size)
    borrowed = (numbers * size + lengths - rows[items]).clamp(min=0)
    starts = bounds[items] + numbers * size - borrowed
    return lay_out(curve_order(sites, curve), starts, lengths, borrowed)


def _windows(sites: LiveSites, size: Cells, shift: Cells) -> Layout:
    cells = cells_of(sites)
    windows = (cells - cells.new_tensor(shift)) // cells.new_tensor(size)
    rows = torch.cat([sites.coordinates()[:, :1], windows.int()], 1)
    distinct, _, inverse = insert(sites.manager, rows, Grid((1,) * len(size), sites.batch_size))
    if inverse is None:
        inverse = torch.arange(sites.rows, dtype=torch.int32, device=sites.device)
    bounds, order = RowMap(None, inverse, sites.rows, distinct.rows).listed_groups()
    return lay_out(order, bounds[:-1], bounds.diff(), torch.zeros_like(bounds[:-1]))


def _checked_bias(value: object, qkv: SparseTensor, heads: int) -> Tensor:
    table = as_tensor(value, "position_bias")
    check_device(table, "position_bias", qkv.device, "the features are")
    shape = table.shape
    if not (
        table.is_floating_point()
        and len(shape) == 3
        and (shape[0], shape[1] % 2, shape[2]) == (qkv.ndim, 1, heads)
    ):
        raise ValueError(
            f"position_bias must be float [{qkv.ndim} axes, an odd number of offsets, {heads} "
            f"heads], got {describe(table)}"
        )
    return table


def _biases(table: Tensor, cells: Tensor) -> Tensor:
    """[groups, heads, length, length], for the cells [groups, length, D] of each group."""
    (groups, length, _), reach, total = cells.shape, table.shape[1] // 2, table.new_zeros(())
    for axis_table, along in zip(table, cells.unbind(2), strict=True):
        entries = (
            ((along[:, :, None] - along[:, None]).clamp(-reach, reach) + reach).int().flatten()
        )
        total = total + move_rows(axis_table, RowMap(entries, None, len(axis_table), len(entries)))
    return total.view(groups, length, length, table.shape[2]).permute(0, 3, 1, 2)


def _attend(
    qkv: SparseTensor, layout: Layout, heads: int, scale: Any, dropout_p: float, position_bias: Any
) -> SparseTensor:
    heads, channels = integer(heads, "heads"), qkv.shape[1]
    check_floating(qkv.features, "attention")
    if not channels or channels % (3 * heads):
        raise ValueError(
            f"attention got {channels} channels, which are not a query, a key and a value for "
            f"each of {heads} heads"
        )
    options: dict[str, Any] = {
        "dropout_p": real(dropout_p, "dropout_p", 0, 1),
        "scale": None if scale is None else real(scale, "scale"),
    }
    if position_bias is not None:
        position_bias, cells = _checked_bias(position_bias, qkv, heads), cells_of(qkv._sites.live())
    if not len(qkv):  # Still with gradients, which other ranks of a DDP run wait for.
        tie = 0 if position_bias is None else position_bias.sum()
        return qkv.with_features(qkv.features[:, : channels // 3] + tie)
    calls = []
    for rows, is_padded in layout.batches:
        most = MOST_GROUPS
        if position_bias is not None:
            most = min(most, max(_MOST_BIASES // (heads * rows.shape[1] ** 2), 1))
        calls += [(part, is_padded) for part in rows.split(most)]
    slots = move_rows(qkv.features, layout.to_slots).split([rows.numel() for rows, _ in calls])
    results = []
    for values, (rows, is_padded) in zip(slots, calls, strict=True):
        by_head = values.view(*rows.shape, 3, heads, channels // (3 * heads))
        query, key, value = (part.transpose(1, 2) for part in by_head.unbind(2))
        mask = (rows >= 0)[:, None, None] if is_padded else None
        if position_bias is not None:
            biases = _biases(position_bias, cells[rows]).to(values.dtype)
            mask = biases if mask is None else biases.where(mask, -torch.inf)
        mixed = scaled_dot_product_attention(query, key, value, mask, **options)
        results.append(mixed.transpose(1, 2).reshape(rows.numel(), channels // 3))
    joined = torch.cat(results) if len(results) > 1 else results[0]
    return qkv.with_features(move_rows(joined, layout.to_rows))


@untraced_if_live
def patch_attention(
    qkv: SparseTensor,
    heads: int,
    patch_size: int,
    curve: str = "z",
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    position_bias: Tensor | None = None,
) -> SparseTensor:
    """Self-attention within patches of consecutive rows along a space-filling curve.

    Each batch item is cut into patches by itself. The rows left over at its end attend to its last
    `patch_size` rows, and an item with fewer rows is one patch. Patches are cached with the key.

    Args:
        qkv: A sparse tensor with float features [rows, 3 * C]: the queries, then the keys, then the
            values. In each, a head has C / heads consecutive channels.
        heads: The number of heads.
        patch_size: The number of rows in a patch.
        curve: The order, as in `serialize`.
        scale: The factor on the scores. Defaults to 1 / sqrt(C / heads).
        dropout_p: The share of attention weights to drop. Pass 0 outside training.
        position_bias: Float [D, 2 R + 1, heads]. For each axis a, a score gains
            position_bias[a, R + d], where d is the query's cell minus the key's, clamped to R.

    Returns:
        A sparse tensor on the same sites, with features [rows, C].

    >>> features = torch.tensor([[0.0, 0, 2], [0, 0, 4]])
    >>> qkv = se.SparseTensor(features, torch.tensor([[0, 0], [0, 9]]))
    >>> patch_attention(qkv, 1, patch_size=2).features.tolist()
    [[3.0], [3.0]]
    """
    check_sparse(qkv, "patch_attention")
    sites, size = qkv._sites.live(), integer(patch_size, "patch_size", 1, MAX_ROWS)
    name = "patches", size, choice(curve, "curve", CURVES)
    layout = cached(sites.state.views, name, lambda: _patches(sites, size, curve))
    return _attend(qkv, layout, heads, scale, dropout_p, position_bias)


@untraced_if_live
def window_attention(
    qkv: SparseTensor,
    heads: int,
    window_size: Ints,
    shift: Ints = 0,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    position_bias: Tensor | None = None,
) -> SparseTensor:
    """Self-attention among the sites of each window of a regular grid.

    Windows of like occupancy run together, so padding adds less than a quarter to any of them.
    Windows are cached with the key.

    Args:
        qkv: A sparse tensor with float features [rows, 3 * C], as in `patch_attention`.
        heads: The number of heads.
        window_size: In cells of the tensor's stride, for all axes or per axis.
        shift: The cell at which a window begins, for all axes or per axis. Alternate 0 and half the
            size between layers. Windows do not wrap around.
        scale: The factor on the scores. Defaults to 1 / sqrt(C / heads).
        dropout_p: The share of attention weights to drop. Pass 0 outside training.
        position_bias: Float [D, 2 R + 1, heads], as in `patch_attention`.

    Returns:
        A sparse tensor on the same sites, with features [rows, C].

    >>> features = torch.tensor([[0.0, 0, 2], [0, 0, 4]])
    >>> qkv = se.SparseTensor(features, torch.tensor([[0, 3], [0, 4]]))
    >>> [window_attention(qkv, 1, 4, shift).features.tolist() for shift in (0, 2)]
    [[[2.0], [4.0]], [[3.0], [3.0]]]
    """
    check_sparse(qkv, "window_attention")
    sites, size = qkv._sites.live(), per_axis(window_size, qkv.ndim, "window_size")
    begins = per_axis(shift, qkv.ndim, "shift", -MAX_STRIDE)
    first = tuple(begin % side for begin, side in zip(begins, size, strict=True))
    layout = cached(
        sites.state.views, ("windows", size, first), lambda: _windows(sites, size, first)
    )
    return _attend(qkv, layout, heads, scale, dropout_p, position_bias)
