"""Global pooling, into a plain tensor [batch size, C]."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..functional.pooling import global_avg_pool, global_max_pool

__all__ = ["GlobalAvgPool", "GlobalMaxPool"]


class GlobalAvgPool(nn.Module):
    def forward(self, input: Any) -> torch.Tensor:
        return global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    def forward(self, input: Any) -> torch.Tensor:
        return global_max_pool(input)
