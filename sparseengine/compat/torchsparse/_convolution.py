"""The convolution of both versions, once a version has chosen its window."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import nn

from ... import functional
from ..._compat_api import (
    QUANTIZABLE,
    Cells,
    Epilogue,
    WeightStandIn,
    checks,
    convolve,
    divided,
    scaled,
)
from ...kernel_shape import KernelShape
from ...tensor import SparseTensor as NativeTensor
from ._maps import Joint, Window, joint_for
from ._sites import ONES, Sites
from ._tensor_base import Voxels, check_sparse
from .utils.utils import make_ntuple


def applied(
    joint: Joint, x: Voxels, weight: Any, bias: Any, epilogue: Epilogue | None, backwards: bool
) -> torch.Tensor:
    """The output's features."""
    start, end = (joint.target, joint.source) if backwards else (joint.source, joint.target)
    feats = checks.row_features(x.feats, len(start.snapshot), start.key.device, "coordinates")
    if not isinstance(weight, WeightStandIn):
        weight = checks.as_tensor(weight, "weight")
        weight = weight[None] if weight.ndim == 2 else weight
    bias = None if bias is None else checks.as_tensor(bias, "bias").flatten()
    offsets = joint.offsets().reverse() if backwards else joint.offsets()
    return end.spread(convolve(start.distinct(feats), weight, bias, offsets, 1, epilogue))


def _undone(x: Voxels, window: Window, known: Any, finer: Any) -> Joint:
    """For a transposed layer, from what `kmaps` and `cmaps` have for the layer that it undoes."""
    if isinstance(known, Joint):
        if known.target.holds(x.coords):
            return known
        source, window = known.source, known.window
    elif window.stride == ONES:
        return Joint(Sites.given(x.coords, x._batch_last), window)
    elif finer is not None:
        source = Sites.given(finer[0] if isinstance(finer, tuple | list) else finer, x._batch_last)
    else:
        raise ValueError(
            f"a transposed layer with kernel_size={window.kernel_size} and stride={window.stride} "
            f"returns to the sites of an earlier strided layer, but this tensor of stride "
            f"{x.stride} has passed none; a tensor made by hand needs the caches of its source"
        )
    step = ONES if x._batch_last else scaled(source.key.stride, window.stride)
    return Joint(source, window, Sites.given(x.coords, x._batch_last, step))


def convolved(
    x: Voxels,
    caches: Any,
    window: Window,
    weight: Any,
    bias: torch.Tensor | None,
    dilation: Any,
    transposed: bool,
    epilogue: Epilogue | None,
    output_coords: torch.Tensor | None = None,
) -> Any:
    """`caches` has `cmaps` and `kmaps`. The result shares them; `cmaps` is the caller's to fill."""
    size, stride, dilation = window.kernel_size, window.stride, make_ntuple(dilation, 3)
    if size == stride == ONES:
        weight = checks.as_tensor(weight, "weight")
        matrix = weight[0] if weight.ndim == 3 and len(weight) == 1 else weight
        if matrix.ndim != 2 or x.feats.shape[-1:] != matrix.shape[:1]:
            raise ValueError(
                f"a layer of size 1 needs a weight [in, out] for features [rows, in], got "
                f"{list(weight.shape)} for {list(x.feats.shape)}"
            )
        return x._with_feats(nn.functional.linear(x.feats, matrix.T, bias))
    if dilation != window.dilation:
        warnings.warn(
            "dilation has no effect, as in torchsparse 1.4.0 and 2.1. The builds between them, "
            "which apply it, are named torchsparse==1.4.post",
            stacklevel=1,
        )
    own_stride = make_ntuple(x.stride, 3)
    if transposed:
        new_stride = divided(own_stride, stride)
        known = caches.kmaps.get((new_stride, size, stride, dilation))
        joint = _undone(x, window, known, caches.cmaps.get(new_stride))
    else:
        new_stride, name = scaled(own_stride, stride), (own_stride, size, stride, dilation)
        joint = joint_for(x.coords, x._batch_last, window, caches.kmaps, name, output_coords)
    result = x._with_feats(applied(joint, x, weight, bias, epilogue, transposed))
    if stride != ONES:
        result.coords = (joint.source if transposed else joint.target).coords()
        result.stride = new_stride
    return result


def times_slices(feats: torch.Tensor, slices: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """feats[i] @ weight[slices[i]]: a convolution along one column of sites for each row."""
    zeros = torch.zeros_like(slices)
    rows = torch.arange(len(slices), dtype=slices.dtype, device=slices.device)
    x = NativeTensor(feats, torch.stack([zeros, rows, slices], 1), batch_size=1)
    column = KernelShape([[0, place] for place in range(len(weight))])
    feet = torch.stack([zeros, rows, zeros], 1)
    return functional.conv(x, weight, kernel_size=column, sites=feet).features


class Convolution(nn.Module):
    """The parameters of `Conv3d`: `kernel` is [volume, in, out], or a matrix, and `bias` [out]."""

    kernel_size: Cells
    stride: Cells
    generative = False

    def _set_window(self, kernel_size: Any, stride: Any, dilation: Any, transposed: bool) -> None:
        self.kernel_size = checks.per_axis(kernel_size, 3, "kernel_size")
        self.stride = checks.per_axis(stride, 3, "stride")
        checks.per_axis(dilation, 3, "dilation")
        self.dilation, self.transposed = dilation, transposed
        self.kernel_volume = math.prod(self.kernel_size)

    def _set_parameters(self, in_channels: int, out_channels: int, bias: bool, flat: bool) -> None:
        self.in_channels = checks.integer(in_channels, "in_channels")
        self.out_channels = checks.integer(out_channels, "out_channels")
        shape = self.kernel_volume, self.in_channels, self.out_channels
        self.kernel = nn.Parameter(torch.empty(shape[1:] if flat else shape))
        self.bias: torch.Tensor | None
        self.register_parameter("bias", nn.Parameter(torch.empty(shape[2])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        width = self.out_channels if self.transposed else self.in_channels
        bound = 1 / math.sqrt(width * self.kernel_volume)
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Any) -> Any:
        return self._convolved(check_sparse(input, "Conv3d"), None)

    def _convolved(self, x: Any, epilogue: Epilogue | None) -> Any:
        raise NotImplementedError

    def _is_matrix_product(self) -> bool:
        return self.kernel_size == self.stride == ONES

    def _forward_with(self, x: Any, epilogue: Epilogue, residual: Any) -> Any:
        wants_gradient = check_sparse(x, "Conv3d").feats.requires_grad and torch.is_grad_enabled()
        if wants_gradient or residual is not None or self._is_matrix_product():
            return None
        return self._convolved(x, epilogue)

    def _grouped_weight(self) -> torch.Tensor:
        """[volume, in, 1, out]. That of a matrix product is empty, which keeps it out of int8."""
        grouped = self.kernel.view(self.kernel_volume, self.in_channels, 1, self.out_channels)
        return grouped[:, :0] if self._is_matrix_product() else grouped

    def extra_repr(self) -> str:
        usual = {"kernel_size": None, "stride": ONES, "dilation": 1}
        usual |= {"transposed": False, "generative": False}
        shown = [
            f"{name}={getattr(self, name)}" for name in usual if getattr(self, name) != usual[name]
        ]
        bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_channels}, {self.out_channels}, {', '.join(shown)}{bias}"


QUANTIZABLE[Convolution] = "kernel"
