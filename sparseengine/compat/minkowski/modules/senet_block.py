"""Residual blocks with squeeze and excitation."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._broadcast import MinkowskiBroadcastMultiplication
from .._common import old_spellings
from .._nonlinearity import MinkowskiReLU, MinkowskiSigmoid
from .._tensors import SparseTensor
from ..MinkowskiOps import MinkowskiLinear
from ..MinkowskiPooling import MinkowskiGlobalPooling
from .resnet_block import BasicBlock, Bottleneck

__all__ = ["SEBasicBlock", "SEBottleneck", "SELayer"]


class SELayer(nn.Module):
    """Scales each channel by a gate computed from the mean of its batch item."""

    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        hidden = channel // reduction
        squeeze, excite = MinkowskiLinear(channel, hidden), MinkowskiLinear(hidden, channel)
        self.fc = nn.Sequential(squeeze, MinkowskiReLU(inplace=True), excite, MinkowskiSigmoid())
        self.pooling = MinkowskiGlobalPooling()
        self.broadcast_mul = MinkowskiBroadcastMultiplication()

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.broadcast_mul(x, self.fc(self.pooling(x)))


def _gated_forward(self: Any, x: SparseTensor) -> SparseTensor:
    conv, norm, y = self._body(x)
    y = conv(y)
    return self.relu(self.se(norm(y)) + self._shortcut(x))


class SEBasicBlock(BasicBlock):
    """`BasicBlock` with an `SELayer`, `se`, before the shortcut is added."""

    @old_spellings(dimension="D")
    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        reduction: int = 16,
        D: int = -1,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes, reduction)

    forward = _gated_forward


class SEBottleneck(Bottleneck):
    """`Bottleneck` with an `SELayer`, `se`, before the shortcut is added."""

    @old_spellings(dimension="D")
    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        D: int = 3,
        reduction: int = 16,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes * self.expansion, reduction)

    forward = _gated_forward
