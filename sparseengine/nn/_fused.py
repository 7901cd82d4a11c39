"""The layers that `fuse` left in models of format version 1, whose pickles name them."""

from __future__ import annotations

from torch import nn

from .._torch.tracing import untraced_if_live
from ..functional._gemm import Epilogue
from ..functional._sites import GivenSites
from ..tensor import SparseTensor
from ._convolution import Conv, ConvTranspose
from ._geometry import check_given


class FusedConv(nn.Module):
    """A convolution and the leaky ReLU after it; a slope of None leaves that out."""

    conv: Conv | ConvTranspose
    negative_slope: float | None

    def forward(self, x: SparseTensor, sites: GivenSites | None = None) -> SparseTensor:
        check_given(sites)
        return self._run(x, None, sites)

    @untraced_if_live
    def _run(
        self, x: SparseTensor, residual: SparseTensor | None, sites: GivenSites | None
    ) -> SparseTensor:
        epilogue = Epilogue(None, 0.0, None, self.negative_slope)
        return self.conv._forward_with(x, epilogue, residual, sites)

    def extra_repr(self) -> str:
        return f"negative_slope={self.negative_slope}"


class FusedConvNorm(FusedConv):
    """A `ConvNorm` with its norm folded into the weights."""

    def forward(self, x: SparseTensor, residual: SparseTensor | None = None) -> SparseTensor:  # type: ignore[override]
        return self._run(x, residual, None)
