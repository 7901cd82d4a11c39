"""The residual U-Net for segmentation."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from ..functional import cat
from ..nn import BasicBlock, Conv, ConvNorm, ConvTranspose
from ..tensor import SparseTensor

_USUAL_WIDTHS = (32, 32, 64, 128, 256, 256, 128, 96, 96)
# Widths, blocks per stage and the stem's kernel size.
_SIZES: dict[int | str, tuple[Sequence[int], Sequence[int], int]] = {
    "small": ((16, 32, 48, 64, 64, 64, 48, 32, 32), (1,) * 8, 3),
    14: (_USUAL_WIDTHS, (1,) * 8, 5),
    18: (_USUAL_WIDTHS, (2,) * 8, 5),
    34: (_USUAL_WIDTHS, (2, 3, 4, 6, 2, 2, 2, 2), 5),
}


def _stage(in_channels: int, out_channels: int, blocks: int, ndim: int) -> nn.Sequential:
    if blocks < 1:
        raise ValueError(f"every stage needs at least one block, got {blocks}")
    return nn.Sequential(
        *(
            BasicBlock(out_channels if i else in_channels, out_channels, ndim=ndim)
            for i in range(blocks)
        )
    )


class UNetStages(nn.Module):
    """The layers that `MinkUNet` and `SPVCNN` share."""

    def _add_stages(
        self,
        in_channels: int,
        size: int | str,
        widths: Sequence[int] | None,
        blocks: Sequence[int] | None,
        stem_size: int | None,
        ndim: int,
    ) -> list[int]:
        """Returns the widths, with their default filled in."""
        if size not in _SIZES:
            raise ValueError(f"size must be one of {list(_SIZES)}, got {size!r}")
        usual_widths, usual_blocks, usual_stem = _SIZES[size]
        widths = list(usual_widths if widths is None else widths)
        width, *stages = widths
        if blocks is None:
            usual = len(stages) == len(usual_blocks)
            blocks = usual_blocks if usual else [usual_blocks[-1]] * len(stages)
        if len(stages) % 2 or len(blocks) != len(stages):
            raise ValueError(
                "L levels need 2 L + 1 widths and 2 L block counts, "
                f"got {len(stages) + 1} and {len(blocks)}"
            )
        levels = len(stages) // 2
        self.coarsest_stride = 2**levels

        self.stem = ConvNorm(
            Conv(
                in_channels,
                width,
                usual_stem if stem_size is None else stem_size,
                bias=False,
                ndim=ndim,
            )
        )
        self.downs, self.encoders, self.ups, self.decoders = (nn.ModuleList() for _ in range(4))
        skips = []
        for wider, depth in zip(stages[:levels], blocks[:levels], strict=True):
            skips.append(width)
            self.downs.append(ConvNorm(Conv(width, width, 2, 2, bias=False, ndim=ndim)))
            self.encoders.append(_stage(width, wider, depth, ndim))
            width = wider
        for narrower, depth in zip(stages[levels:], blocks[levels:], strict=True):
            self.ups.append(ConvNorm(ConvTranspose(width, narrower, 2, 2, bias=False, ndim=ndim)))
            self.decoders.append(_stage(narrower + skips.pop(), narrower, depth, ndim))
            width = narrower
        return widths


class MinkUNet(UNetStages):
    """A U-Net of residual blocks, which gives scores on each site of its input.

    Args:
        in_channels: The channels of the input.
        out_channels: The scores per site, usually the number of classes.
        size: "small", 14, 18 or 34, which sets the defaults of the next three arguments. 34 has the
            layers of MinkUNet34C.
        widths: For L levels, 2 L + 1 channel counts: the stem, L stages down and L stages up.
        blocks: The number of residual blocks in each of those 2 L stages.
        stem_size: The kernel size of the first convolution.
        ndim: The number of spatial axes.

    Attributes:
        coarsest_stride: 2^L.

    >>> x = se.SparseTensor(torch.ones(2, 3), torch.tensor([[0, 0, 0, 0], [0, 40, 2, 1]]))
    >>> MinkUNet(3, 20, "small")(x).features.shape
    torch.Size([2, 20])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int | str = 34,
        *,
        widths: Sequence[int] | None = None,
        blocks: Sequence[int] | None = None,
        stem_size: int | None = None,
        ndim: int = 3,
    ) -> None:
        super().__init__()
        widths = self._add_stages(in_channels, size, widths, blocks, stem_size, ndim)
        self.head = Conv(widths[-1], out_channels, 1, ndim=ndim)

    def forward(self, x: SparseTensor) -> SparseTensor:
        """Score each site of `x`.

        Args:
            x: A sparse tensor with float features [N, in_channels].

        Returns:
            A sparse tensor with logits [N, out_channels], on the same sites in the same order.
        """
        x, skips = self.stem(x), []
        for down, encoder in zip(self.downs, self.encoders, strict=True):
            skips.append(x)
            x = encoder(down(x))
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(cat(up(x), skips.pop()))
        return self.head(x)
