"""The layers that `fuse` leaves in a model."""

from __future__ import annotations

import torch
from torch import nn

from .._traced.breaks import untraced_if_live
from ..functional._gemm import convolve_and_activate
from ..functional._operands import check_sparse
from ..functional._sites import GivenSites, offset_map, output_key
from ..functional._union import features_on
from ..tensor import SparseTensor
from ._convolution import Conv, ConvTranspose, check_given


class FusedConv(nn.Module):
    """Stands for a convolution and the leaky ReLU after it; a slope of None leaves that out."""

    def __init__(self, conv: Conv | ConvTranspose, negative_slope: float | None) -> None:
        super().__init__()
        self.conv, self.negative_slope = conv, negative_slope

    def forward(self, x: SparseTensor, sites: GivenSites | None = None) -> SparseTensor:
        check_given(sites)
        return self._run(x, sites, None)

    @untraced_if_live
    def _run(
        self, x: SparseTensor, sites: GivenSites | None, residual: SparseTensor | None
    ) -> SparseTensor:
        conv = self.conv
        check_sparse(x, type(conv).__name__)
        layer = conv._geometry()
        key = output_key(x.key, layer, sites)
        added: torch.Tensor | None = None
        if residual is not None:
            added = features_on(x._on(key, x.features.new_empty(key._rows, 0)), residual)
        offsets = offset_map(x.key, key, layer)
        return x._on(
            key,
            convolve_and_activate(
                x.features, conv.weight, conv.bias, offsets, conv.groups, added, self.negative_slope
            ),
        )

    def extra_repr(self) -> str:
        return f"negative_slope={self.negative_slope}"


class FusedConvNorm(FusedConv):
    """Stands for a `ConvNorm`."""

    def forward(self, x: SparseTensor, residual: SparseTensor | None = None) -> SparseTensor:  # type: ignore[override]
        return self._run(x, None, residual)
