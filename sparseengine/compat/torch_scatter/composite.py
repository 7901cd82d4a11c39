"""Statistics of groups, with the original's small constants."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..._compat_api import checks
from ...functional import segment_softmax
from ._groups import Groups, grouped, written

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]

_STD_COUNT_EPS = 1e-6


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    groups = Groups(src, index, dim, dim_size)
    shares = segment_softmax(groups.rows(src), groups.segments, num_segments=groups.count)
    return groups.restore(shares, groups.length)


def _peaks_and_logs(groups: Groups, src: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each group's maximum, and the log of its sum of powers once that is taken off."""
    checks.check_floating(src, "a logarithm over groups")
    peaks = groups.reduce(src.detach(), "max").nan_to_num(neginf=0.0)
    return peaks, (groups.reduce((src - groups.spread(peaks)).exp(), "sum") + eps).log()


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    groups = Groups(src, index, dim, dim_size)
    peaks, logs = _peaks_and_logs(groups, src, eps)
    return src - groups.spread(peaks) - groups.spread(logs)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """A group without a finite entry gives 0, or what `out` held."""
    groups = grouped(src, index, dim, out, dim_size)
    peaks, logs = _peaks_and_logs(groups, src, eps)
    is_filled, result = groups.reduce(src != -math.inf, "max"), peaks + logs
    if out is None:
        return result.where(is_filled, 0)
    return written(torch.logaddexp(result, out.clone()).where(is_filled, out), out)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """As in the original, `out` gains the sums of squares, and the result is a new tensor."""
    src = src if src.is_floating_point() else src.to(torch.get_default_dtype())
    groups = grouped(src, index, dim, out, dim_size)
    squares = groups.reduce((src - groups.spread(groups.reduce(src, "mean"))).square(), "sum")
    freedom = (groups.members() - int(unbiased)).clamp(min=1).to(src.dtype)
    return ((squares if out is None else out.add_(squares)) / (freedom + _STD_COUNT_EPS)).sqrt()
