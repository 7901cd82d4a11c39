"""The log of each group's sum of powers."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...._compat_api import checks
from .._groups import Groups, grouped, written

__all__ = ["scatter_logsumexp"]


def peaks_and_logs(groups: Groups, src: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each group's maximum, and the log of its sum of powers once that is taken off."""
    checks.check_floating(src, "a logarithm over groups")
    peaks = groups.reduce(src.detach(), "max").nan_to_num(neginf=0.0)
    return peaks, (groups.reduce((src - groups.spread(peaks)).exp(), "sum") + eps).log()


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
    peaks, logs = peaks_and_logs(groups, src, eps)
    is_filled, result = groups.reduce(src != -math.inf, "max"), peaks + logs
    if out is None:
        return result.where(is_filled, 0)
    return written(torch.logaddexp(result, out.clone()).where(is_filled, out), out)
