"""The row kernels that the CPU and CUDA modules share: those in csrc/kernels."""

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


def _grouped(rows: RowMap) -> tuple[torch.Tensor | int | None, ...]:
    return rows.sources, *rows.groups(), rows.pairs, rows.most_pairs[1]


def gather_sum(
    features: torch.Tensor,
    rows: RowMap,
    weights: torch.Tensor | None,
    winners: torch.Tensor | None,
    mean: bool,
) -> torch.Tensor:
    values = prepared(features)
    out = _rows_like(values, rows.target_rows)
    _module(values).gather_sum(values, *_grouped(rows), prepared(weights), winners, mean, out)
    return out


def gather_max(
    features: torch.Tensor, rows: RowMap, smallest: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    values = prepared(features)
    out = _rows_like(values, rows.target_rows)
    winners = _rows_like(values, rows.target_rows, torch.int32)
    _module(values).gather_max(values, *_grouped(rows), out, winners, smallest)
    return out, winners


def column_sums(values: torch.Tensor) -> torch.Tensor:
    """[C] from contiguous float32 or float64 [rows, C]."""
    rows = values.shape[0]
    if rows == 1:
        return values[0]
    out = _rows_like(values, 1)
    _module(values).gather_sum(values, None, None, None, rows, rows, None, None, False, out)
    return out[0]


def pair_dot(
    sources: torch.Tensor, targets: torch.Tensor, rows: RowMap, heads: int
) -> torch.Tensor:
    out = native.empty((rows.pairs, heads), accumulator(sources.dtype), sources.device)
    _module(sources).pair_dot(prepared(sources), rows.sources, prepared(targets), rows.targets, out)
    return out


# Below, `items` carries each row to its batch item; None makes all rows one segment.


def _segments(items: RowMap | None) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    return (None, None) if items is None else items.groups()


def _statistics_like(x: torch.Tensor, items: RowMap | None, planes: int = 2) -> torch.Tensor:
    segments = 1 if items is None else items.target_rows
    return torch.empty(planes, segments, x.shape[1], dtype=torch.float64, device=x.device)


def moments(x: torch.Tensor, items: RowMap | None, counts: bool = False) -> torch.Tensor:
    out = _statistics_like(x, items, 2 + counts)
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
    return out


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
    return out, gated


def standardize(
    x: torch.Tensor,
    items: RowMap | None,
    moments: torch.Tensor,  # [ranks, 3, segments, C]
    shared: int,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    running: tuple[torch.Tensor, torch.Tensor, float] | None,  # Mean, variance and momentum.
    residual: torch.Tensor | None,
    relu: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and the statistics for `standardize_backward`, of which the first is the mean."""
    values = prepared(x)
    out, statistics = _rows_like(values, x.shape[0]), _statistics_like(x, items, 4)
    mean, variance, momentum = running or (None, None, 0.0)
    updated = prepared(mean), prepared(variance)
    _module(x).standardize(
        values,
        items and items.targets,
        moments,
        shared,
        prepared(weight),
        prepared(bias),
        eps,
        *updated,
        momentum,
        prepared(residual),
        relu,
        statistics,
        out,
    )
    for given, copy in zip((mean, variance), updated, strict=True):
        if given is not None and copy is not None and copy is not given:
            given.data.copy_(copy)  # As in torch, the update does not count as a new version.
    return out, statistics


def standardize_backward(
    grad: torch.Tensor,  # These three are prepared.
    gate: torch.Tensor | None,
    x: torch.Tensor,
    items: RowMap | None,
    sums: torch.Tensor,  # [ranks, 2, segments, C]
    rank: int,
    shared: int,
    statistics: torch.Tensor,
    vector_dtype: torch.dtype,
    wants_x: bool,
    keep_gated: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """The gradient of x and `grad` after the gate; then per segment, of the weight and the bias."""
    out = _rows_like(x, x.shape[0]) if wants_x or keep_gated else None
    gated = _rows_like(x, x.shape[0]) if keep_gated else None
    of_weight, of_bias = (_rows_like(x, statistics.shape[1], vector_dtype) for _ in range(2))
    targets = items and items.targets
    _module(x).standardize_backward(
        grad, gate, x, targets, sums, rank, shared, statistics, of_weight, of_bias, out, gated
    )
    return out, gated, of_weight, of_bias
