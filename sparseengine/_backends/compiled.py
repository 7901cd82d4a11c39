"""The row kernels that the CPU and CUDA modules share: csrc/kernels/reduce.h and normalize.h."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

import torch

from . import native
from .layout import accumulator, prepared

if TYPE_CHECKING:
    from .._coords.row_map import RowMap


def _module(tensor: torch.Tensor) -> ModuleType:
    return native.home_of(tensor.device)[0]


def _rows_like(values: torch.Tensor, rows: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    return native.empty((rows, values.shape[1]), dtype or values.dtype, values.device)


def gather_sum(
    features: torch.Tensor,
    rows: RowMap,
    weights: torch.Tensor | None,
    winners: torch.Tensor | None,
    mean: bool,
) -> torch.Tensor:
    values = prepared(features)
    out = _rows_like(values, rows.target_rows)
    _module(values).gather_sum(
        values, rows.sources, *rows.groups(), rows.pairs, prepared(weights), winners, mean, out
    )
    return out.to(features.dtype)


def gather_max(features: torch.Tensor, rows: RowMap) -> tuple[torch.Tensor, torch.Tensor]:
    values = prepared(features)
    out = _rows_like(values, rows.target_rows)
    winners = _rows_like(values, rows.target_rows, torch.int32)
    _module(values).gather_max(values, rows.sources, *rows.groups(), rows.pairs, out, winners)
    return out.to(features.dtype), winners


def pair_dot(
    sources: torch.Tensor, targets: torch.Tensor, rows: RowMap, heads: int
) -> torch.Tensor:
    out = native.empty((rows.pairs, heads), accumulator(sources.dtype), sources.device)
    _module(sources).pair_dot(prepared(sources), rows.sources, prepared(targets), rows.targets, out)
    return out


# Below, `items` carries each row to its batch item; None makes all rows one segment.


def _segments(items: RowMap | None) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    return (None, None) if items is None else items.groups()


def _statistics_like(x: torch.Tensor, items: RowMap | None) -> torch.Tensor:
    segments = 1 if items is None else items.target_rows
    return torch.empty(2, segments, x.shape[1], dtype=torch.float64, device=x.device)


def moments(x: torch.Tensor, items: RowMap | None) -> torch.Tensor:
    out = _statistics_like(x, items)
    _module(x).moments(prepared(x), *_segments(items), out)
    return out


def normalize(
    x: torch.Tensor,
    items: RowMap | None,
    mean: torch.Tensor,
    scale: torch.Tensor,
    shift: torch.Tensor,
    residual: torch.Tensor | None,
    relu: bool,
) -> torch.Tensor:
    values = prepared(x)
    out = _rows_like(values, x.shape[0])
    _module(x).normalize(
        values,
        items and items.targets,
        prepared(mean),
        prepared(scale),
        prepared(shift),
        prepared(residual),
        relu,
        out,
    )
    return out.to(x.dtype)


def gradient_sums(
    grad: torch.Tensor,
    gate: torch.Tensor | None,
    x: torch.Tensor,
    items: RowMap | None,
    mean: torch.Tensor,
) -> torch.Tensor:
    out = _statistics_like(x, items)
    _module(x).gradient_sums(
        prepared(grad), prepared(gate), prepared(x), *_segments(items), prepared(mean), out
    )
    return out


def normalize_backward(
    grad: torch.Tensor,
    gate: torch.Tensor | None,
    x: torch.Tensor,
    items: RowMap | None,
    mean: torch.Tensor,
    scale: torch.Tensor,
    slope: torch.Tensor,
    shift: torch.Tensor,
    keep_gated: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The input gradient and, if asked for, the gradient after the gate."""
    values = prepared(x)
    out = _rows_like(values, x.shape[0])
    gated = _rows_like(values, x.shape[0]) if keep_gated else None
    _module(x).normalize_backward(
        prepared(grad),
        prepared(gate),
        values,
        items and items.targets,
        *map(prepared, (mean, scale, slope, shift)),
        out,
        gated,
    )
    return out.to(x.dtype), None if gated is None else gated.to(x.dtype)
