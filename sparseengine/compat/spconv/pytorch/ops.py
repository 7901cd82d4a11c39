"""Output shapes and index pairs, for programs that build layers of their own."""

from __future__ import annotations

from typing import Any

import torch

from ...._compat_api import checks, tracing
from .._sites import Sites
from .._windows import IndiceData, Window
from ..core import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size", "get_indice_pairs"]


def _window(
    ndim: int, size: Any, stride: Any, padding: Any, dilation: Any, extra: Any, *kind: bool
) -> Window:
    return Window(
        checks.per_axis(size, ndim, "kernel_size"),
        checks.per_axis(stride, ndim, "stride"),
        checks.per_axis(padding, ndim, "padding", 0),
        checks.per_axis(dilation, ndim, "dilation"),
        checks.per_axis(extra, ndim, "output_padding", 0),
        *kind,
    )


def get_conv_output_size(
    input_size: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any
) -> list[int]:
    """The spatial shape after a regular layer."""
    window = _window(len(input_size), kernel_size, stride, padding, dilation, 0, False, False)
    return list(window.output_shape(input_size))


def get_deconv_output_size(
    input_size: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any, output_padding: Any
) -> list[int]:
    """The spatial shape after a transposed layer."""
    window = _window(
        len(input_size), kernel_size, stride, padding, dilation, output_padding, False, True
    )
    return list(window.output_shape(input_size))


@tracing.untraced
def get_indice_pairs(
    indices: torch.Tensor,
    batch_size: int,
    spatial_shape: Any,
    algo: ConvAlgo,
    ksize: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    out_padding: Any,
    subm: bool = False,
    transpose: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """(output indices, `IndiceData.indice_pairs`, `IndiceData.indice_pair_num`)."""
    window = _window(
        len(spatial_shape), ksize, stride, padding, dilation, out_padding, subm, transpose
    )
    sites = Sites(indices)
    joint = IndiceData(sites, sites.grid(spatial_shape, batch_size), window)
    return joint.out_indices, joint.indice_pairs, joint.indice_pair_num
