"""Residual U-Nets."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..operators import cat
from .modules.blocks import SparseConvBlock, SparseConvTransposeBlock, SparseResBlock

__all__ = ["SparseResUNet", "SparseResUNet42"]


def _two_blocks(before: int, width: int) -> list[nn.Module]:
    return [SparseResBlock(before, width, 3), SparseResBlock(width, width, 3)]


class SparseResUNet(nn.Module):
    """Returns the outputs of its stem, of each encoder and of each decoder."""

    def __init__(
        self,
        stem_channels: int,
        encoder_channels: list[int],
        decoder_channels: list[int],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.stem_channels, self.in_channels = stem_channels, in_channels
        self.encoder_channels, self.decoder_channels = encoder_channels, decoder_channels
        self.width_multiplier = width_multiplier
        width, skips = int(stem_channels * width_multiplier), []
        self.stem = nn.Sequential(
            *SparseConvBlock(in_channels, width, 3), *SparseConvBlock(width, width, 3)
        )
        self.encoders, self.decoders = nn.ModuleList(), nn.ModuleList()
        for channels in encoder_channels:
            skips.append(width)
            before, width = width, int(channels * width_multiplier)
            down = SparseConvBlock(before, before, 2, 2)
            self.encoders.append(nn.Sequential(down, *_two_blocks(before, width)))
        for channels, skip in zip(decoder_channels, reversed(skips), strict=True):
            before, width = width, int(channels * width_multiplier)
            up = SparseConvTransposeBlock(before, width, 2, 2)
            fuse = nn.Sequential(*_two_blocks(width + skip, width))
            self.decoders.append(nn.ModuleDict({"upsample": up, "fuse": fuse}))

    def forward(self, x: Any) -> list[Any]:
        outputs = [self.stem(x)]
        for encoder in self.encoders:
            outputs.append(encoder(outputs[-1]))
        decoder: Any
        for decoder, skip in zip(self.decoders, outputs[-2::-1], strict=True):
            outputs.append(decoder["fuse"](cat([decoder["upsample"](outputs[-1]), skip])))
        return outputs


class SparseResUNet42(SparseResUNet):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(32, [32, 64, 128, 256], [256, 128, 96, 96], **kwargs)
