"""Each entry's share of its group, and the log of that."""

from __future__ import annotations

from torch import Tensor

from ....functional import segment_softmax
from .._groups import Groups
from .logsumexp import peaks_and_logs

__all__ = ["scatter_log_softmax", "scatter_softmax"]


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    groups = Groups(src, index, dim, dim_size)
    shares = segment_softmax(groups.rows(src), groups.segments, num_segments=groups.count)
    return groups.restore(shares, groups.length)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    groups = Groups(src, index, dim, dim_size)
    peaks, logs = peaks_and_logs(groups, src, eps)
    return src - groups.spread(peaks) - groups.spread(logs)
