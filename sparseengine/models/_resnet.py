"""The residual network for classification."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from .._arguments import integer
from ..functional import global_avg_pool
from ..nn import BasicBlock, Bottleneck, Conv, ConvNorm
from ..tensor import SparseTensor

_NARROW, _WIDE = (64, 64, 128, 256, 512), (64, 256, 512, 1024, 2048)
# The kind of block, the widths and the blocks per stage.
_SIZES: dict[int | str, tuple[type[BasicBlock | Bottleneck], Sequence[int], Sequence[int]]] = {
    "small": (BasicBlock, (16, 24, 48, 64), (1, 1, 1)),
    14: (BasicBlock, _NARROW, (1, 1, 1, 1)),
    18: (BasicBlock, _NARROW, (2, 2, 2, 2)),
    34: (BasicBlock, _NARROW, (3, 4, 6, 3)),
    50: (Bottleneck, _WIDE, (3, 4, 6, 3)),
    101: (Bottleneck, _WIDE, (3, 4, 23, 3)),
}


class ResNet(nn.Module):
    """A residual network that classifies each batch item.

    Every stage halves the resolution. Global average pooling and a linear layer follow the last.

    Args:
        in_channels: The channels of the input.
        num_classes: The scores per batch item.
        size: "small", 14, 18, 34, 50 or 101, which sets the defaults of `widths` and `blocks`. The
            last two use bottleneck blocks.
        widths: For L stages, L + 1 channel counts: the stem, then each stage.
        blocks: The number of residual blocks in each of the L stages.
        ndim: The number of spatial axes.

    >>> x = se.SparseTensor(torch.ones(2, 3), torch.tensor([[0, 0, 0, 0], [1, 40, 2, 1]]))
    >>> ResNet(3, 10, "small")(x).shape
    torch.Size([2, 10])
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        size: int | str = 18,
        *,
        widths: Sequence[int] | None = None,
        blocks: Sequence[int] | None = None,
        ndim: int = 3,
    ) -> None:
        super().__init__()
        if size not in _SIZES:
            raise ValueError(f"size must be one of {list(_SIZES)}, got {size!r}")
        block, usual_widths, usual_blocks = _SIZES[size]
        widths = usual_widths if widths is None else widths
        if blocks is None:
            usual = len(widths) == len(usual_widths)
            blocks = usual_blocks if usual else [usual_blocks[-1]] * (len(widths) - 1)
        if len(widths) != len(blocks) + 1:
            raise ValueError(
                f"L stages need L + 1 widths and L block counts, "
                f"got {len(widths)} and {len(blocks)}"
            )
        self.stem = ConvNorm(Conv(in_channels, widths[0], bias=False, ndim=ndim))
        self.stages = nn.Sequential()
        for before, width, depth in zip(widths[:-1], widths[1:], blocks, strict=True):
            stage = [block(before, width, stride=2, ndim=ndim)]
            stage += [block(width, width, ndim=ndim) for _ in range(integer(depth, "blocks") - 1)]
            self.stages.append(nn.Sequential(*stage))
        self.head = nn.Linear(widths[-1], integer(num_classes, "num_classes"))

    def forward(self, x: SparseTensor) -> torch.Tensor:
        """Score each batch item of `x`.

        Args:
            x: A sparse tensor with float features [N, in_channels].

        Returns:
            A plain tensor of float logits [batch_size, num_classes].
        """
        return self.head(global_avg_pool(self.stages(self.stem(x))))
