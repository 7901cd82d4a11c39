"""The offsets of a kernel."""

from __future__ import annotations

from typing import Any

import torch

from ....._compat_api import checks, scaled
from ..._maps import centred, kernel_offsets

__all__ = ["get_kernel_offsets"]


def get_kernel_offsets(
    size: Any, stride: Any = 1, dilation: Any = 1, device: Any = "cpu"
) -> torch.Tensor:
    """int32 [volume, 3], in the order of the weights.

    >>> get_kernel_offsets(3)[:2].tolist(), get_kernel_offsets(2)[:2].tolist()
    ([[-1, -1, -1], [0, -1, -1]], [[0, 0, 0], [0, 0, 1]])
    """
    size = checks.per_axis(size, 3, "size")
    step = scaled(checks.per_axis(stride, 3, "stride"), checks.per_axis(dilation, 3, "dilation"))
    offsets = [scaled(offset, step) for offset in kernel_offsets(size, centred(size))]
    return torch.tensor(offsets, dtype=torch.int32, device=device)
