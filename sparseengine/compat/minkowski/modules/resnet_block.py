"""Residual blocks, with the attribute names that subclasses and checkpoints rely on."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..._shared import fused_norm, is_plain, is_plain_norm
from .._convolution import MinkowskiConvolution
from .._nonlinearity import MinkowskiReLU
from .._normalization import MinkowskiBatchNorm, MinkowskiSyncBatchNorm
from .._tensors import SparseTensor

__all__ = ["BasicBlock", "Bottleneck"]


class _Residual(nn.Module):
    relu: Any
    downsample: Any

    def _add_stages(
        self,
        widths: list[int],
        kernels: list[tuple[int, Any, Any]],
        momentum: float,
        dimension: int,
    ) -> None:
        """Stage i is conv{i} and norm{i}; a kernel is (size, stride, dilation)."""
        for i, kernel in enumerate(kernels, 1):
            conv = MinkowskiConvolution(widths[i - 1], widths[i], *kernel, dimension=dimension)
            self.add_module(f"conv{i}", conv)
            self.add_module(f"norm{i}", MinkowskiBatchNorm(widths[i], momentum=momentum))
        self.relu = MinkowskiReLU(inplace=True)

    def _shortcut(self, x: SparseTensor) -> SparseTensor:
        return x if self.downsample is None else self.downsample(x)

    # Its arguments are computed first: torch 2.9 recompiles at each call if a graph ends in them.
    def _activate(self, norm: Any, x: SparseTensor, skip: SparseTensor | None = None) -> Any:
        """relu(norm(x) + skip), in one pass if none of the modules was replaced or is watched."""
        if (
            isinstance(x, SparseTensor)  # Else `fuse` is tracing, and has to see each layer.
            and is_plain(norm, MinkowskiBatchNorm, MinkowskiSyncBatchNorm)
            and is_plain_norm(norm.bn)
            and is_plain(self.relu, MinkowskiReLU)
            and is_plain(self.relu.module, nn.ReLU)
            and (skip is None or (skip._key._sites == x._key._sites and skip.shape == x.shape))
        ):
            return x._like(fused_norm(norm.bn, x._F, None if skip is None else skip._F, True))
        y = norm(x)
        if skip is not None:
            y += skip
        return self.relu(y)


class BasicBlock(_Residual):
    """Two 3^D convolutions and a shortcut, through `downsample` if there is one.

    >>> x = SparseTensor(torch.randn(2, 4), torch.tensor([[0, 0], [0, 1]]))
    >>> BasicBlock(4, 4, dimension=1)(x).shape
    torch.Size([2, 4])
    """

    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        kernels = [(3, stride, dilation), (3, 1, dilation)]
        self._add_stages([inplanes, planes, planes], kernels, bn_momentum, dimension)
        self.downsample = downsample

    def _body(self: Any, x: SparseTensor) -> tuple[Any, SparseTensor]:
        """The last norm, and its input."""
        y = self.conv1(x)
        return self.norm2, self.conv2(self._activate(self.norm1, y))

    def forward(self, x: SparseTensor) -> SparseTensor:
        operands = *self._body(x), self._shortcut(x)
        return self._activate(*operands)


class Bottleneck(_Residual):
    """Convolutions of size 1, 3 and 1, ending in `planes * expansion` channels; a shortcut."""

    expansion = 4

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        widths = [inplanes, planes, planes, planes * self.expansion]
        self._add_stages(
            widths, [(1, 1, 1), (3, stride, dilation), (1, 1, 1)], bn_momentum, dimension
        )
        self.downsample = downsample

    def _body(self: Any, x: SparseTensor) -> tuple[Any, SparseTensor]:
        y = self.conv1(x)
        y = self.conv2(self._activate(self.norm1, y))
        return self.norm3, self.conv3(self._activate(self.norm2, y))

    def forward(self, x: SparseTensor) -> SparseTensor:
        operands = *self._body(x), self._shortcut(x)
        return self._activate(*operands)
