"""Convolutions with batch norm and ReLU."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...nn.modules import BatchNorm, Conv3d, ReLU

__all__ = ["SparseConvBlock", "SparseConvTransposeBlock", "SparseResBlock"]


def _normed(*shape: Any, **options: Any) -> tuple[Conv3d, BatchNorm]:
    conv = Conv3d(*shape, **options)
    return conv, BatchNorm(conv.out_channels)


class _Block(nn.Sequential):
    _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        dilation: int = 1,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride
        super().__init__(
            *_normed(*shape, dilation=dilation, transposed=self._transposed), ReLU(True)
        )


class SparseConvBlock(_Block):
    """Convolution, batch norm and ReLU."""


class SparseConvTransposeBlock(_Block):
    """Transposed convolution, batch norm and ReLU."""

    _transposed = True


class SparseResBlock(nn.Module):
    """relu(main(x) + shortcut(x)), with two convolutions in `main`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        first = _normed(in_channels, out_channels, kernel_size, stride, dilation=dilation)
        second = _normed(out_channels, out_channels, kernel_size, dilation=dilation)
        self.main = nn.Sequential(*first, ReLU(True), *second)
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels or max(first[0].stride) > 1:
            self.shortcut = nn.Sequential(*_normed(in_channels, out_channels, 1, stride))
        self.relu = ReLU(True)

    def forward(self, x: Any) -> Any:
        return self.relu(self.main(x) + self.shortcut(x))
