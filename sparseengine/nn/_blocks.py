"""Convolution with batch norm, and the residual blocks made of it."""

from __future__ import annotations

from torch import nn

from .._arguments import Ints, per_axis
from ..kernel_shape import KernelSize
from ..tensor import SparseTensor
from ._convolution import Conv, ConvTranspose
from ._fusing import fused_call
from ._normalization import BatchNorm


class ConvNorm(nn.Module):
    """relu(norm(conv(x)) + residual), where all that follows the convolution is one pass.

    In eval mode, when no gradient is wanted, the convolution's own kernel does all of it.

    Args:
        conv: The convolution. The `BatchNorm` after it takes its output channels, device and dtype.
        relu: Whether to apply ReLU last.

    >>> unit = ConvNorm(Conv(2, 4, bias=False))
    >>> unit(se.SparseTensor(torch.ones(1, 2), torch.tensor([[0, 0, 0, 0]]))).features.shape
    torch.Size([1, 4])
    """

    def __init__(self, conv: Conv | ConvTranspose, relu: bool = True) -> None:
        super().__init__()
        self.conv = conv
        self.norm = BatchNorm(conv.out_channels, device=conv.weight.device, dtype=conv.weight.dtype)
        self.relu = relu

    def forward(self, x: SparseTensor, residual: SparseTensor | None = None) -> SparseTensor:
        """Convolve and normalize `x`, add the residual, and apply ReLU if `relu` is set.

        Args:
            x: A sparse tensor with float features [rows, in_channels].
            residual: A sparse tensor with features [output rows, out_channels], on the output sites
                of the convolution.

        Returns:
            A sparse tensor with features [output rows, out_channels].
        """
        if not self.norm.training:
            fused = fused_call(self.conv, self.norm, x, residual, 0.0 if self.relu else None)
            if fused is not None:
                return fused
        return self.norm(self.conv(x), residual, self.relu)

    def extra_repr(self) -> str:
        return f"relu={self.relu}"


def _unit(
    ndim: int,
    in_channels: int,
    out_channels: int,
    kernel_size: KernelSize,
    stride: Ints = 1,
    dilation: Ints = 1,
) -> ConvNorm:
    return ConvNorm(
        Conv(
            in_channels, out_channels, kernel_size, stride, dilation=dilation, bias=False, ndim=ndim
        )
    )


def _shortcut(ndim: int, in_channels: int, out_channels: int, stride: Ints) -> nn.Module:
    if in_channels == out_channels and max(per_axis(stride, ndim, "stride")) == 1:
        return nn.Identity()
    # A kernel as wide as the stride sees every input; one of size 1 would miss most of them.
    return ConvNorm(
        Conv(in_channels, out_channels, stride, stride, bias=False, ndim=ndim), relu=False
    )


class BasicBlock(nn.Module):
    """Two convolutions with a shortcut around them, projected if the width or the stride changes.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The kernel of both convolutions: one size, one per axis, or a `KernelShape`.
        stride: The stride of the first convolution and of the shortcut, for all axes or per axis.
        dilation: The dilation of both convolutions, for all axes or per axis.
        ndim: The number of spatial axes.

    >>> x = se.SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0, 0], [0, 5, 0, 1]]))
    >>> BasicBlock(4, 8, stride=2)(x).stride
    (2, 2, 2)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: KernelSize = 3,
        stride: Ints = 1,
        dilation: Ints = 1,
        *,
        ndim: int = 3,
    ) -> None:
        super().__init__()
        self.first = _unit(ndim, in_channels, out_channels, kernel_size, stride, dilation)
        self.last = _unit(ndim, out_channels, out_channels, kernel_size, 1, dilation)
        self.shortcut = _shortcut(ndim, in_channels, out_channels, stride)

    def forward(self, x: SparseTensor) -> SparseTensor:
        """Apply both convolutions, add the shortcut, and apply ReLU.

        Args:
            x: A sparse tensor with float features [rows, in_channels].

        Returns:
            A sparse tensor with features [output rows, out_channels], on the sites of `x` floored
            to the new stride.
        """
        return self.last(self.first(x), self.shortcut(x))


class Bottleneck(nn.Module):
    """As `BasicBlock`, with one narrow convolution between two of size 1.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The kernel of the middle convolution: one size, one per axis, or a
            `KernelShape`.
        stride: The stride of the middle convolution and of the shortcut, for all axes or per axis.
        dilation: The dilation of the middle convolution, for all axes or per axis.
        expansion: The middle convolution has out_channels // expansion channels, and at least one.
        ndim: The number of spatial axes.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: KernelSize = 3,
        stride: Ints = 1,
        dilation: Ints = 1,
        *,
        expansion: int = 4,
        ndim: int = 3,
    ) -> None:
        super().__init__()
        narrow = max(out_channels // expansion, 1)
        self.first = _unit(ndim, in_channels, narrow, 1)
        self.middle = _unit(ndim, narrow, narrow, kernel_size, stride, dilation)
        self.last = _unit(ndim, narrow, out_channels, 1)
        self.shortcut = _shortcut(ndim, in_channels, out_channels, stride)

    def forward(self, x: SparseTensor) -> SparseTensor:
        """Apply the three convolutions, add the shortcut, and apply ReLU.

        Args:
            x: A sparse tensor with float features [rows, in_channels].

        Returns:
            A sparse tensor with features [output rows, out_channels], on the sites of `x` floored
            to the new stride.
        """
        return self.last(self.middle(self.first(x)), self.shortcut(x))
