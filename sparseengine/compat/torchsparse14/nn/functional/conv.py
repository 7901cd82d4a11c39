"""Convolution."""

from __future__ import annotations

from typing import Any

import torch

from ..... import functional
from ....._compat_api import Epilogue, checks, divided, scaled, tracing
from ....torchsparse._convolution import convolved, times_slices
from ....torchsparse._sites import ONES
from ....torchsparse._tensor_base import check_sparse
from ... import _build
from ..._windows import window_of
from ...tensor import SparseTensor

__all__ = ["ConvolutionFunction", "conv3d"]


class ConvolutionFunction:
    """`apply` convolves bare features along a map that the program made."""

    @staticmethod
    @tracing.untraced
    def apply(
        input: torch.Tensor,
        weight: torch.Tensor,
        nbmaps: torch.Tensor,
        nbsizes: torch.Tensor,
        sizes: tuple[int, int],
        transposed: bool = False,
    ) -> torch.Tensor:
        """`nbmaps` [pairs, 2] has `nbsizes[k]` input and output rows for each offset k in turn, and
        `sizes` the numbers of input and output rows. A transposed layer swaps the sides."""
        if len(nbsizes) != len(weight) or nbmaps.shape != (int(nbsizes.sum()), 2):
            raise ValueError(
                f"a weight of {len(weight)} offsets does not fit nbsizes {nbsizes.tolist()} and "
                f"nbmaps of shape {list(nbmaps.shape)}"
            )
        read, written = (1, 0) if transposed else (0, 1)
        checks.check_range(nbmaps[:, read], "the rows that nbmaps reads", 0, len(input))
        offsets = torch.repeat_interleave(nbsizes.to(input.device))
        products = times_slices(input[nbmaps[:, read]], offsets, weight)
        return functional.segment_reduce(products, nbmaps[:, written], num_segments=sizes[written])


@tracing.untraced
def conv3d(
    input: SparseTensor,
    weight: Any,
    kernel_size: Any,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    dilation: Any = 1,
    transposed: bool = False,
    *,
    _epilogue: Epilogue | None = None,
) -> SparseTensor:
    """`nn.Conv3d` as a function. `weight` is [volume, in, out], or [in, out] at size 1."""
    x = check_sparse(input, "conv3d")
    window = window_of(kernel_size, stride, x.stride, dilation)
    if transposed:
        finer = tuple(map(max, divided(window.tensor_stride, window.stride), ONES))
        window = window._replace(tensor_stride=finer)
    # Later builds give a strided layer the sites that its output's stride has already.
    reuses = _build.is_later and window.stride != ONES
    sites = x.cmaps.get(scaled(window.tensor_stride, window.stride)) if reuses else None
    y = convolved(x, x, window, weight, bias, dilation, transposed, _epilogue, sites)
    x.cmaps.setdefault(tuple(x.stride), x.coords)
    x.cmaps.setdefault(y.stride, y.coords)
    return y
