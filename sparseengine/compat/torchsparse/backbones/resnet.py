"""Residual encoders."""

from __future__ import annotations

from typing import Any

from torch import nn

from .modules.blocks import SparseConvBlock, SparseResBlock

__all__ = ["SparseResNet", "SparseResNet21D"]


class SparseResNet(nn.ModuleList):
    """Has a stage for each (depth, channels, kernel size, stride). Returns their outputs."""

    def __init__(self, blocks: Any, *, in_channels: int = 4, width_multiplier: float = 1.0) -> None:
        super().__init__()
        self.blocks, self.in_channels, self.width_multiplier = blocks, in_channels, width_multiplier
        widths = [in_channels, *(int(stage[1] * width_multiplier) for stage in blocks)]
        for (depth, _, size, stride), before, width in zip(
            blocks, widths, widths[1:], strict=False
        ):
            entry = SparseConvBlock(before, width, size, stride)
            rest = [SparseResBlock(width, width, size) for _ in range(depth - 1)]
            self.append(nn.Sequential(entry, *rest))

    def forward(self, x: Any) -> list[Any]:
        return [x := stage(x) for stage in self]


class SparseResNet21D(SparseResNet):
    def __init__(self, **kwargs: Any) -> None:
        strided = [(3, width, 3, 2) for width in (32, 64, 128)]
        super().__init__([(3, 16, 3, 1), *strided, (1, 128, (1, 3, 1), (1, 2, 1))], **kwargs)
