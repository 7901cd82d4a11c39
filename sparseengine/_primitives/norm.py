"""Normalization as operators.

`items` gives each row's segment, or is None for one segment. Statistics are float64 [segments, C].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.dispatch import row_backend
from .._backends.layout import accumulator
from .._backends.maps import RowMap
from .checks import check, check_features
from .library import Gradient, differentiate, is_fake, register, register_backward
from .rows import checked_rows, pair_counts


def _checked_items(x: Tensor, items: Tensor | None, segments: int) -> RowMap | None:
    if items is not None:
        return checked_rows(x, None, items, segments, lowest=0)
    check_features(x, "x")
    if segments != 1:
        raise ValueError(f"without items there is one segment, got {segments}")
    return None


def _items_for(x: Tensor, items: Tensor | None, mean: Tensor) -> RowMap | None:
    check_features(x, "x")
    check(mean, "mean", [None, x.shape[1]], x, torch.float64)
    return _checked_items(x, items, mean.shape[0])


def _moments(x: Tensor, items: Tensor | None, segments: int) -> Tensor:
    row_map = _checked_items(x, items, segments)
    if is_fake(x):
        return x.new_empty(2, segments, x.shape[1], dtype=torch.float64)
    return row_backend(x).moments(x, row_map)


def _normalize(
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    shift: Tensor,
    residual: Tensor | None,
    items: Tensor | None,
    relu: bool,
) -> Tensor:
    row_map = _items_for(x, items, mean)
    check(scale, "scale", mean.shape, mean)
    check(shift, "shift", mean.shape, mean)
    check(residual, "residual", x.shape, x)
    if is_fake(x):
        return x.new_empty(x.shape)
    return row_backend(x).normalize(x, row_map, mean, scale, shift, residual, relu)


def _normalize_backward(
    grad: Tensor, gate: Tensor | None, x: Tensor, mean: Tensor, items: Tensor | None
) -> Tensor:
    row_map = _items_for(x, items, mean)
    check(grad, "grad", x.shape, x)
    check(gate, "gate", x.shape, x)
    if is_fake(x):
        return mean.new_empty(2, *mean.shape)
    return row_backend(x).gradient_sums(grad, gate, x, row_map, mean)


moments = register(_moments)
normalize = register(_normalize)
normalize_backward = register_backward(_normalize_backward)


def row_counts(x: Tensor, items: Tensor | None, segments: int) -> Tensor:
    """float64 [segments, 1]. A tensor, so that no graph is tied to a row count."""
    if items is None:
        return x.new_full((1, 1), x.shape[0], dtype=torch.float64)
    return pair_counts(items, segments).double()


# The gradients of x are in plain torch operations, which a compiler joins into one pass.


def _per_row(values: Tensor, x: Tensor, items: Tensor | None) -> Tensor:
    values = values.to(accumulator(x.dtype))
    return values if items is None else values.index_select(0, items)


def _moments_backward(grad: Tensor, x: Tensor, out: Tensor, items: Any) -> Sequence[Gradient]:
    shares = grad / row_counts(x, items, out.shape[1]).clamp(min=1)
    mean, shift, slope = (_per_row(v, x, items) for v in (out[0], shares[0], 2 * shares[1]))
    return (((x - mean) * slope + shift).to(x.dtype),)


def _backward(
    grad: Tensor, gate: Any, x: Tensor, mean: Tensor, scale: Tensor, items: Any
) -> Sequence[Gradient]:
    total, centred = normalize_backward(grad, gate, x, mean, items)
    gated = grad if gate is None else torch.where(gate > 0, grad, 0)
    return (
        lambda: (gated * _per_row(scale, x, items)).to(x.dtype),
        -scale * total,
        centred,
        total,
        lambda: gated,
    )


differentiate(moments, lambda out, x, items, _: (x, out, items), _moments_backward)
differentiate(
    normalize,
    lambda out, x, mean, scale, shift, residual, items, relu: (
        out if relu else None,
        x,
        mean,
        scale,
        items,
    ),
    _backward,
)
