"""Orders of sites along space-filling curves."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._arguments import INDEX_DTYPES, MAX_AXES, as_indices, check_range, choice, describe, integer
from .._backends import native
from .._coords.live import LiveSites
from .._coords.views import cached
from .._torch.tracing import untraced, untraced_if_live
from ._dense import cells_of
from ._operands import check_sparse

if TYPE_CHECKING:
    from ..tensor import SparseTensor

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")
_WORD_BITS = 63


def _in_curve_axes(cells: Tensor, curve: str) -> Tensor:
    """Its own inverse."""
    if not curve.endswith("-trans"):
        return cells
    return torch.cat([cells[:, :2].flip(1), cells[:, 2:]], 1)


def _words(cells: Tensor, bits: int, curve: str) -> Tensor:
    """int64 [words, N]: codes of any length, the highest word first."""
    module, home = native.home_of(cells.device)
    count = max(-(-cells.shape[1] * bits // _WORD_BITS), 1)
    words = torch.empty(count, len(cells), dtype=torch.int64, device=home)
    ordered = _in_curve_axes(cells, curve).to(home, torch.int64).contiguous()
    module.encode_curve(ordered, bits, curve.startswith("hilbert"), words)
    return words.to(cells.device)


def _checked_bits(bits: object, ndim: int) -> int:
    return integer(bits, f"bits for {ndim} axes in an int64 code", 0, _WORD_BITS // ndim)


@untraced
def encode_curve(cells: Tensor, bits: int, curve: str = "z") -> Tensor:
    """Give each cell its place along a space-filling curve.

    Args:
        cells: Integer [N, D] from 0 to 2^bits - 1, without a batch index.
        bits: The curve fills a cube of 2^bits cells on each axis. D * bits is at most 63.
        curve: "z" (Morton order, the last axis fastest) or "hilbert". "z-trans" and "hilbert-trans"
            exchange the first two axes.

    Returns:
        int64 [N], from 0 to 2^(D * bits) - 1.

    >>> encode_curve(torch.tensor([[0, 0], [0, 1], [1, 1], [1, 0]]), 1, "hilbert").tolist()
    [0, 1, 2, 3]
    """
    cells = as_indices(cells, "cells")
    if cells.dtype not in INDEX_DTYPES or cells.ndim != 2 or not 1 <= cells.shape[1] <= MAX_AXES:
        raise ValueError(
            f"cells must be integer [N, D] with D from 1 to {MAX_AXES}, got {describe(cells)}"
        )
    bits = _checked_bits(bits, cells.shape[1])
    check_range(cells, f"cells of {bits} bits", 0, 1 << bits)
    return _words(cells, bits, choice(curve, "curve", CURVES))[0]


@untraced
def decode_curve(codes: Tensor, bits: int, curve: str = "z", ndim: int = 3) -> Tensor:
    """Find the cell at each place along a curve: the inverse of `encode_curve`.

    Args:
        codes: Integer [N], from 0 to 2^(ndim * bits) - 1.
        bits: As in `encode_curve`.
        curve: As in `encode_curve`.
        ndim: The number of axes.

    Returns:
        int64 [N, ndim].

    >>> decode_curve(torch.arange(4), 1, "z", ndim=2).tolist()
    [[0, 0], [0, 1], [1, 0], [1, 1]]
    """
    codes, ndim = as_indices(codes, "codes"), integer(ndim, "ndim", 1, MAX_AXES)
    if codes.dtype not in INDEX_DTYPES or codes.ndim != 1:
        raise ValueError(f"codes must be integer [N], got {describe(codes)}")
    bits, curve = _checked_bits(bits, ndim), choice(curve, "curve", CURVES)
    check_range(codes, f"codes of {ndim} axes and {bits} bits", 0, 1 << ndim * bits)
    module, home = native.home_of(codes.device)
    cells = torch.empty(len(codes), ndim, dtype=torch.int64, device=home)
    places = codes.to(home, torch.int64).contiguous()
    module.decode_curve(places, bits, curve.startswith("hilbert"), cells)
    return _in_curve_axes(cells.to(codes.device), curve)


def curve_order(sites: LiveSites, curve: str) -> Tensor:
    """int64 [rows], as `serialize` describes it. Cached, so never to be changed."""

    def build() -> Tensor:
        cells, batch = cells_of(sites), sites.coordinates()[:, 0].long()
        lowest = cells.new_zeros(sites.batch_size, cells.shape[1])
        lowest.scatter_reduce_(0, batch[:, None].expand_as(cells), cells, "amin")
        cells = cells - lowest[batch]
        bits = int(cells.max()).bit_length() if sites.rows else 0
        keys = [batch] * (sites.batch_size > 1) + list(_words(cells, bits, curve))
        order = keys.pop().argsort(stable=True)
        for key in reversed(keys):
            order = order[key[order].argsort(stable=True)]
        return order

    return cached(sites.state.views, ("curve", curve), build)


@untraced_if_live
def serialize(x: SparseTensor, curve: str = "z") -> tuple[Tensor, Tensor]:
    """Sort the rows along a space-filling curve, one batch item after another.

    The curve runs through the cells, which are the coordinates divided by the stride. It starts at
    0, or on an axis where an item has negative cells, at its lowest. Its cube is the smallest that
    holds the whole batch, and a Hilbert curve's orientation depends on that size.

    Args:
        x: The sites. Its features are not read.
        curve: "z", "z-trans", "hilbert" or "hilbert-trans", as in `encode_curve`.

    Returns:
        `order` and `inverse`, both int64 [rows]: `x.features[order]` is sorted, and indexing that
        with `inverse` restores it.

    >>> x = se.SparseTensor(torch.ones(3, 1), torch.tensor([[0, 2, 0], [0, 0, 0], [0, 1, 1]]))
    >>> [part.tolist() for part in serialize(x)]
    [[1, 2, 0], [2, 0, 1]]
    """
    check_sparse(x, "serialize")
    order = curve_order(x._sites.live(), choice(curve, "curve", CURVES))
    places = torch.arange(len(order), device=order.device)
    return order.clone(), torch.empty_like(order).index_put_((order,), places)
