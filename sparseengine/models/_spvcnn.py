"""The sparse point-voxel network (Tang et al., ECCV 2020)."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import nn

from .._arguments import Floats, Origins, floats_per_axis
from ..field import TensorField
from ..functional import cat, interpolate, voxelize
from ..nn import BatchNorm, Dropout, Linear, ReLU, Sequential
from ..tensor import SparseTensor
from ._unet import UNetStages


def _at_points(x: SparseTensor, field: TensorField) -> TensorField:
    return interpolate(x, field, "linear", normalize=True)


class SPVCNN(UNetStages):
    """A U-Net on voxels beside an MLP on points, which gives scores on each point.

    The two branches are added after the stem, at the coarsest level, halfway up and at the end.
    Voxels reach points by linear interpolation, and points reach voxels by their mean.

    Args:
        in_channels: The channels of the input.
        out_channels: The scores per point, usually the number of classes.
        voxel_size: In the units of the points, for all axes or per axis.
        size: "small", 14, 18 or 34, which sets the defaults of `widths` and `blocks` as in
            `MinkUNet`. 18 has the paper's.
        widths: For L levels, 2 L + 1 channel counts: the stem, L stages down and L stages up.
        blocks: The number of residual blocks in each of those 2 L stages.
        dropout: The share of voxel features that training drops before each half of the way up.
        ndim: The number of spatial axes.

    Attributes:
        coarsest_stride: 2^L.

    >>> field = se.TensorField(torch.ones(50, 4), torch.rand(50, 3))
    >>> SPVCNN(4, 20, 0.05, "small")(field).features.shape
    torch.Size([50, 20])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        voxel_size: Floats,
        size: int | str = 18,
        *,
        widths: Sequence[int] | None = None,
        blocks: Sequence[int] | None = None,
        dropout: float = 0.3,
        ndim: int = 3,
    ) -> None:
        super().__init__()
        widths = self._add_stages(in_channels, size, widths, blocks, 3, ndim)
        self.voxel_size = floats_per_axis(voxel_size, ndim, "voxel_size", True)
        levels = len(self.downs)
        if not levels:
            raise ValueError("SPVCNN needs at least one level, which is three widths")
        # The numbers of stages after which the branches meet.
        self.meetings = sorted({0, levels, levels + levels // 2, 2 * levels})
        met = [widths[stage] for stage in self.meetings]
        self.point_layers = nn.ModuleList(
            Sequential(Linear(before, after, bias=False), BatchNorm(after), ReLU())
            for before, after in itertools.pairwise(met)
        )
        self.dropout = Dropout(dropout)
        self.head = Linear(met[-1], out_channels)

    def forward(self, field: TensorField, origin: Origins = 0.0) -> TensorField:
        """Score each point of `field`.

        Args:
            field: Points [N, ndim] with float features [N, in_channels].
            origin: The lower corner of voxel 0, as in `functional.voxelize`.

        Returns:
            A field on the same points, with logits [N, out_channels].
        """
        x = self.stem(voxelize(field, self.voxel_size, origin=origin))
        points, skips = _at_points(x, field), []
        levels = len(self.downs)
        for layer, (first, end) in zip(
            self.point_layers, itertools.pairwise(self.meetings), strict=True
        ):
            shortcut, x = x, voxelize(points, sites=x)
            if first:
                x = self.dropout(x)
            for stage in range(first, end):
                if stage < levels:
                    skips.append(x if stage else shortcut)
                    x = self.encoders[stage](self.downs[stage](x))
                else:
                    up, decoder = self.ups[stage - levels], self.decoders[stage - levels]
                    x = decoder(cat(up(x), skips.pop()))
            points = _at_points(x, field) + layer(points)
        return self.head(points)
