"""Convolution."""

from __future__ import annotations

from typing import Any

import torch

from ......_compat_api import Epilogue, WeightStandIn, divided, tracing
from ...._convolution import applied, convolved
from ...._sites import ONES
from ...._tensor_base import check_sparse
from ...._windows import window_of
from ....tensor import SparseTensor
from .conv_config import _modes_of
from .kmap.build_kmap import _generative_joint

__all__ = ["conv3d"]


@tracing.untraced
def conv3d(
    input: SparseTensor,
    weight: Any,
    kernel_size: Any,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    config: Any = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
    *,
    _epilogue: Epilogue | None = None,
) -> SparseTensor:
    """`nn.Conv3d` as a function. `weight` is [volume, in, out], or [in, out] at size 1."""
    x = check_sparse(input, "conv3d")
    window = window_of(kernel_size, stride, padding, x.spatial_range, *_modes_of(config))
    if not isinstance(weight, WeightStandIn) and torch.float16 in (x.feats.dtype, weight.dtype):
        x, weight = x._with_feats(x.feats.half()), weight.half()
        bias = None if bias is None else bias.half()
    cmaps, is_pointwise = x._caches.cmaps, window.kernel_size == window.stride == ONES
    if transposed and generative and not is_pointwise:
        joint = _generative_joint(x.coords, window)
        y = x._with_feats(applied(joint, x, weight, bias, _epilogue, False))
        y.coords, y.stride = joint.target.coords(), divided(x.stride, window.stride)
        y.spatial_range = window.output_range()
        cmaps[y.stride] = y.coords, y.spatial_range
        return y
    is_first = not (x._caches.kmaps or is_pointwise)
    y = convolved(x, x._caches, window, weight, bias, dilation, transposed, _epilogue)
    if is_first:
        window.warn_if_negative(x.coords)
    if not transposed and not is_pointwise:
        cmaps.setdefault(tuple(x.stride), (x.coords, x.spatial_range))
        y.spatial_range = window.output_range()
    elif window.stride != ONES:
        finer = cmaps.get(y.stride)  # Programs written for version 1.4 put bare coords there.
        y.spatial_range = finer[1] if isinstance(finer, tuple | list) else None
    cmaps.setdefault(y.stride, (y.coords, y.spatial_range))
    return y
