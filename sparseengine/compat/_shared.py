"""What both compatibility layers share."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .._compat_api import run_batch_norm, tracing

TORCH_NORMS = nn.BatchNorm1d, nn.SyncBatchNorm


@tracing.untraced_if_live
def fused_norm(
    norm: Any, x: Any, residual: torch.Tensor | None = None, relu: bool = False
) -> torch.Tensor:
    """The features of `x` after one of torch's batch norm modules, run by the native kernels."""
    return run_batch_norm(norm, x.features, residual, relu)


def detached_copy(layer: nn.Module, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
    """Fills a native convolution with copies of the given parameters."""
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias.flatten()}))
    return layer
