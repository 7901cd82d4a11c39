"""Residual blocks, with the attribute names that subclasses and checkpoints rely on."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...._compat_api import fusing
from ..._shared import TORCH_NORMS, fused_norm
from .._convolution import MinkowskiConvolution
from .._nonlinearity import MinkowskiReLU
from .._normalization import MinkowskiBatchNorm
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

    def _stage(self, conv: Any, norm: Any, x: SparseTensor, skip: Any = None) -> SparseTensor:
        """relu(norm(conv(x)) + shortcut(skip)), in one kernel where that gives the same."""
        slope = None if norm.training else fusing.negative_slope(self.relu)
        if slope is None or not fusing.is_stock(conv, fusing.CONVOLUTIONS):
            # In variables: torch 2.9 recompiles at each call if a graph ends among the arguments.
            y = conv(x)
            added = None if skip is None else self._shortcut(skip)
            return self._activate(norm, y, added)
        added = None if skip is None else self._shortcut(skip)
        if added is None or isinstance(added, SparseTensor):
            fused = fusing.fused_call(conv, norm, x, added, slope)
            if fused is not None:
                return fused
        y = conv(x)
        return self._activate(norm, y, added)

    def _activate(self, norm: Any, x: SparseTensor, skip: Any) -> Any:
        """relu(norm(x) + skip), in one pass if none of the modules was replaced or is watched."""
        inner = fusing.unwrapped(norm)
        if (
            inner is not norm
            and fusing.is_stock(inner, TORCH_NORMS)
            and fusing.negative_slope(self.relu) == 0
            and (
                skip is None
                or (
                    isinstance(skip, SparseTensor)
                    and skip._key._set == x._key._set
                    and skip.shape == x.shape
                )
            )
        ):
            return x._like(fused_norm(inner, x, None if skip is None else skip._F, True))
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

    def _body(self: Any, x: SparseTensor) -> tuple[Any, Any, SparseTensor]:
        """The last convolution, its norm and its input."""
        return self.conv2, self.norm2, self._stage(self.conv1, self.norm1, x)

    def forward(self, x: SparseTensor) -> SparseTensor:
        conv, norm, y = self._body(x)
        return self._stage(conv, norm, y, x)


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

    def _body(self: Any, x: SparseTensor) -> tuple[Any, Any, SparseTensor]:
        y = self._stage(self.conv1, self.norm1, x)
        return self.conv3, self.norm3, self._stage(self.conv2, self.norm2, y)

    def forward(self, x: SparseTensor) -> SparseTensor:
        conv, norm, y = self._body(x)
        return self._stage(conv, norm, y, x)
