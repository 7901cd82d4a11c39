"""Convolution layers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from ...._compat_api import (
    QUANTIZABLE,
    Epilogue,
    WeightStandIn,
    checks,
    convolve,
    float_weight,
    fusing,
    recording,
    tracing,
)
from ...cumm.tensorview.gemm import Activation
from .._sites import Grid
from .._windows import IndiceData
from ..core import _OLD_PICKLE, ConvAlgo
from ._layer import WindowLayer, is_spconv_1
from ._layouts import KRSC_VERSION, as_krsc, fitting_layouts
from .core import SparseConvTensor
from .modules import _Convolution

__all__ = [
    "SparseConv1d", "SparseConv2d", "SparseConv3d", "SparseConv4d", "SparseConvTranspose1d",
    "SparseConvTranspose2d", "SparseConvTranspose3d", "SparseConvTranspose4d", "SparseConvolution",
    "SparseInverseConv1d", "SparseInverseConv2d", "SparseInverseConv3d", "SparseInverseConv4d",
    "SubMConv1d", "SubMConv2d", "SubMConv3d", "SubMConv4d",
]  # fmt: skip


def _centre(weight: torch.Tensor | WeightStandIn) -> torch.Tensor:
    """[in, out]"""
    return weight.centre() if isinstance(weight, WeightStandIn) else weight[len(weight) // 2, :, 0]


class SparseConvolution(WindowLayer, _Convolution):
    """The base of all convolutions. `weight` is [out, *kernel_size, in] and `bias` is [out].

    A layer of size 1 and stride 1 reads the memory of `weight` as [in, out], as the original does.
    `algo`, `fp32_accum`, `large_kernel_fast_algo` and `use_hash` are tuning hints without effect.

    >>> x = SparseConvTensor(torch.ones(1, 4), torch.tensor([[0, 1]]).int(), [8], batch_size=1)
    >>> y = SparseConv1d(4, 2, 3, stride=2, padding=1)(x)
    >>> y.indices.tolist(), y.spatial_shape
    ([[0, 0], [0, 1]], [4])
    """

    _version = KRSC_VERSION
    _activation = "None_"
    act_alpha: float = 0

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Any = None,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        use_hash: bool = False,
    ) -> None:
        super().__init__(name)
        if groups != 1:
            raise ValueError(f"spconv has no groups={groups}; the native nn.Conv does")
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
        self.transposed, self.inverse = transposed, inverse
        self._set_window(ndim, kernel_size, stride, padding, dilation, output_padding, subm)
        self._set_options(indice_key, algo, record_voxel_count)
        self.in_channels = checks.integer(in_channels, "in_channels")
        self.out_channels = checks.integer(out_channels, "out_channels")
        self.groups, self.fp32_accum = groups, fp32_accum
        self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
        self.weight_shape = [self.out_channels, *self.kernel_size, self.in_channels]
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(self.out_channels)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(volume * in_channels)."""
        limit = 1 / math.sqrt(math.prod(self.kernel_size) * self.in_channels)
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -limit, limit)

    @property
    def act_type(self) -> Any:
        """The activation that follows the bias. A leaky ReLU's slope is `act_alpha`."""
        return getattr(Activation, self._activation)

    @act_type.setter
    def act_type(self, kind: Any) -> None:
        name = "None_" if kind is None else getattr(kind, "name", None)  # It may be cumm's own.
        if name not in Activation._NAMES:
            raise ValueError(f"act_type must be a cumm.tensorview.gemm.Activation, got {kind!r}")
        self._activation = name

    def _activated(self, y: SparseConvTensor) -> SparseConvTensor:
        if self._activation == "None_":
            return y
        if self._activation == "LeakyReLU":
            return y._with_features(nn.functional.leaky_relu(y._features, self.act_alpha))
        return y._with_features(getattr(y._features, self._activation.lower())())

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def _native_weight(self) -> torch.Tensor:
        """[volume, in, out]"""
        weight = float_weight(self.weight)
        if self.conv1x1:
            return weight.reshape(1, weight.shape[-1], weight.shape[0])
        return weight.flatten(1, -2).permute(1, 2, 0)

    @tracing.untraced_if_live
    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        """`add_input` is added to the result, row by row, and the activation is applied again."""
        y = self._activated(self._convolved(input, self._input_grid(input), None))
        if add_input is None:
            return y
        # Format version 1 folded norms into the weights, and left what they owed to `add_input`.
        scale = getattr(self, "_addend_scale", None)
        return self._activated(y + (add_input if scale is None else add_input.features * scale))

    def _forward_with(self, x: Any, epilogue: Epilogue, residual: Any) -> SparseConvTensor | None:
        grid = self._input_grid(x)
        return (
            self._convolved(x, grid, epilogue)
            if residual is None and grid.inverse is None and self._activation == "None_"
            else None
        )

    def _grouped_weight(self) -> torch.Tensor | WeightStandIn:
        """[volume, in, 1, out]"""
        weight = self.weight
        if isinstance(weight, WeightStandIn):
            return weight
        is_strided = not (self.conv1x1 or torch.is_grad_enabled() or recording.is_recording())
        if not (is_strided and weight.is_contiguous()):
            return self._native_weight().unsqueeze(2)
        # One view in place of three, each of which costs as much as a small convolution.
        shape = weight.shape
        width, depth = shape[0], shape[-1]
        row = weight.numel() // width
        return weight.as_strided((row // depth, depth, 1, width), (depth, 1, 1, row))

    def _convolved(
        self, x: SparseConvTensor, grid: Grid, epilogue: Epilogue | None
    ) -> SparseConvTensor:
        features, weight, bias = x._features, self._grouped_weight(), self.bias
        pointwise = self.conv1x1 and not any(self.padding + self.output_padding)
        if pointwise or self.subm:
            joint, offsets = self._submanifold(x, grid)
            if is_spconv_1() and offsets.volume < math.prod(self.kernel_size):
                weight = self._native_weight()[: offsets.volume].unsqueeze(2)
            if grid.inverse is None:
                out = convolve(features, weight, bias, offsets, None, epilogue)
            else:  # A repeated index reads itself at the centre, and the first row elsewhere.
                distinct = grid.merge(features, "first")
                out = grid.spread(convolve(distinct, weight, bias, offsets, None))
                out = out + (features - grid.spread(distinct)) @ _centre(weight)
            return x._with_features(out) if pointwise else self._output(x, out, joint)
        if self.inverse:
            joint = self._partner(x, grid)
            out = convolve(features, weight, bias, joint._offsets().reverse(), None, epilogue)
            y = x._with_features(joint._source.spread(out))
            y._sites, y.spatial_shape = joint._input_sites(), joint.spatial_shape
            return y
        joint = IndiceData(x._sites, grid, self._window())
        out = convolve(grid.merge(features, "sum"), weight, bias, joint._offsets(), None, epilogue)
        return self._output(x, out, joint)

    def _partner(self, x: SparseConvTensor, grid: Grid) -> IndiceData:
        """The record of the layer that this one undoes."""
        joint, name = x.find_indice_pair(self.indice_key), f"indice_key={self.indice_key!r}"
        if joint is None or joint.is_subm:
            raise ValueError(
                f"an inverse layer needs an earlier regular or pooling layer with {name}; the "
                f"input has passed {[key for key, j in x.indice_dict.items() if not j.is_subm]}"
            )
        if joint.ksize != self.kernel_size:
            raise ValueError(
                f"the layer with {name} has kernel_size={joint.ksize}, "
                f"but its inverse has {self.kernel_size}"
            )
        made = joint._target
        if made.shape != grid.shape or not (
            made.key == grid.key or torch.equal(made.indices(), grid.indices())
        ):
            raise ValueError(
                f"an inverse layer needs the indices that the layer with {name} made ({made.rows} "
                f"rows in {list(made.shape)}), but they have changed ({grid.rows} rows in "
                f"{list(grid.shape)})"
            )
        return joint

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        name, metadata, errors = prefix + "weight", args[0], args[-1]
        if name in state_dict:
            state_dict[name] = as_krsc(self, state_dict[name], name, metadata.get("version"))
        earlier = len(errors)
        super()._load_from_state_dict(state_dict, prefix, *args)
        fitting = fitting_layouts(self, state_dict.get(name))
        if len(errors) > earlier and fitting and "KRSC" not in fitting:
            errors.append(
                f"{name} fits an older layout: set spconv.constants.SAVED_WEIGHT_LAYOUT to 'RSCK' "
                "for a checkpoint of spconv 1, or to 'RSKC' for one of 2.0 or 2.1."
            )

    def _load_weight_different_layout(self, *args: Any) -> None:
        """The hook that spconv's pickles hold. `_load_from_state_dict` does its work."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not state.keys() & {"act_type", "weight_shape"}:
            raise ValueError(_OLD_PICKLE)
        super().__setstate__(state)
        if "act_type" in state:  # Pickled by spconv.
            self.act_type = vars(self).pop("act_type")

    def extra_repr(self) -> str:
        bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{bias}"


class _Regular(SparseConvolution):
    """Makes every site whose window touches an input, inside the dense layer's output shape."""

    _ndim: int
    _subm = _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        *,
        output_padding: Any = 0,
        use_hash: bool = False,
    ) -> None:
        super().__init__(
            self._ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups,
            bias, self._subm, output_padding, self._transposed, False, indice_key, algo, fp32_accum,
            record_voxel_count, name=name,
        )  # fmt: skip


class _Submanifold(_Regular):
    """Keeps the input's indices. The kernel is centred, whatever the padding and the stride."""

    _subm = True


class _Transposed(_Regular):
    """Makes every site that an input's window reaches, inside the dense layer's output shape."""

    _transposed = True


class _Inverse(SparseConvolution):
    """Returns to the input rows of the layer that has the same `indice_key`, in their order."""

    _ndim: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._ndim, in_channels, out_channels, kernel_size, bias=bias, inverse=True,
            indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name,
        )  # fmt: skip


class SubMConv1d(_Submanifold):
    _ndim = 1


class SubMConv2d(_Submanifold):
    _ndim = 2


class SubMConv3d(_Submanifold):
    _ndim = 3


class SubMConv4d(_Submanifold):
    _ndim = 4


class SparseConv1d(_Regular):
    _ndim = 1


class SparseConv2d(_Regular):
    _ndim = 2


class SparseConv3d(_Regular):
    _ndim = 3


class SparseConv4d(_Regular):
    _ndim = 4


class SparseConvTranspose1d(_Transposed):
    _ndim = 1


class SparseConvTranspose2d(_Transposed):
    _ndim = 2


class SparseConvTranspose3d(_Transposed):
    _ndim = 3


class SparseConvTranspose4d(_Transposed):
    _ndim = 4


class SparseInverseConv1d(_Inverse):
    _ndim = 1


class SparseInverseConv2d(_Inverse):
    _ndim = 2


class SparseInverseConv3d(_Inverse):
    _ndim = 3


class SparseInverseConv4d(_Inverse):
    _ndim = 4


QUANTIZABLE[SparseConvolution] = "weight"
fusing.CONVOLUTIONS.extend(globals()[name] for name in __all__)
