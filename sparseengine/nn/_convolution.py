"""Convolution layers."""

from __future__ import annotations

import math

import torch
from torch import nn

from .._arguments import MAX_AXES, Ints, integer, per_axis
from .._coords.geometry import Geometry, footprint, geometry
from .._torch.tracing import untraced_if_live
from ..functional._convolution import apply_conv
from ..functional._gemm import Epilogue, convolve, float_weight
from ..functional._operands import check_sparse
from ..functional._sites import GivenSites, output_sites
from ..functional._union import features_at
from ..kernel_shape import KernelShape, KernelSize, kernel_size_for
from ..tensor import SparseTensor
from ._fusing import CONVOLUTIONS
from ._geometry import SpatialLayer, check_given, check_rule
from ._int8 import QUANTIZABLE


class _ConvBase(SpatialLayer):
    _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: KernelSize,
        stride: Ints,
        padding: Ints,
        output_padding: Ints,
        dilation: Ints,
        groups: int,
        bias: bool,
        sites: str | None,
        ndim: int | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        if ndim is None:
            ndim = (
                kernel_size.ndim
                if isinstance(kernel_size, KernelShape)
                else len(kernel_size)
                if isinstance(kernel_size, tuple | list)
                else 3
            )
        self.ndim = integer(ndim, "ndim", 1, MAX_AXES)
        self.in_channels = integer(in_channels, "in_channels")
        self.out_channels = integer(out_channels, "out_channels")
        self.groups = integer(groups, "groups")
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"{groups} groups must divide both in_channels={in_channels} and "
                f"out_channels={out_channels}"
            )
        self.kernel_size = kernel_size_for(kernel_size, self.ndim)
        self.stride = per_axis(stride, self.ndim, "stride")
        self.padding = per_axis(padding, self.ndim, "padding", 0)
        self.output_padding = per_axis(output_padding, self.ndim, "output_padding", 0)
        self.dilation = per_axis(dilation, self.ndim, "dilation")
        self.sites = check_rule(sites)
        volume = footprint(self._geometry(self.ndim)).offsets.volume
        shape = volume, self.in_channels // self.groups, self.out_channels
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(self.out_channels)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(fan in), as in torch."""
        limit = 1 / math.sqrt(math.prod(float_weight(self.weight).shape[:2]))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -limit, limit)

    def _grouped_weight(self) -> torch.Tensor:
        return self.weight.unflatten(2, (self.groups, -1))

    def _work_out_geometry(self, ndim: int) -> Geometry:
        return geometry(
            ndim,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.sites,
            self._transposed,
            self.output_padding,
        )

    @untraced_if_live
    def forward(self, x: SparseTensor, sites: GivenSites | None = None) -> SparseTensor:
        """Convolve `x`.

        Args:
            x: A sparse tensor with features [rows, in_channels]. In the dtype of `weight`, unless
                autocast is on.
            sites: A sparse tensor, a key or distinct integer coordinates [output rows, 1 + D], at
                the output's stride. They replace the sites that the layer's rule would give; the
                kernel's offsets stay the same.

        Returns:
            A sparse tensor with features [output rows, out_channels] in the dtype of `x`, or in
            that of autocast.
        """
        check_sparse(x, type(self).__name__)
        check_given(sites)
        return apply_conv(x, self._geometry(self.ndim), sites, self.weight, self.bias, self.groups)

    def _forward_with(
        self,
        x: SparseTensor,
        epilogue: Epilogue,
        residual: SparseTensor | None,
        sites: GivenSites | None = None,
    ) -> SparseTensor:
        check_sparse(x, type(self).__name__)
        source, layer = x._sites, self._geometry(self.ndim)
        target = output_sites(source, layer, sites)
        if residual is not None:
            check_sparse(residual, "residual=")
            if (width := self.weight.shape[2]) != (added := residual.features.shape[1]):
                raise ValueError(
                    f"cannot combine features of {width} channels with features of {added} channels"
                )
            epilogue = Epilogue(*epilogue[:2], features_at(target, residual), epilogue[3])
        offsets = source.offset_map(target, layer)
        out = convolve(x.features, self.weight, self.bias, offsets, self.groups, epilogue)
        return x._on_sites(target, out)

    def extra_repr(self) -> str:
        ones, zeros = (1,) * self.ndim, (0,) * self.ndim
        defaults = dict(
            kernel_size=None,
            stride=ones,
            padding=zeros,
            output_padding=zeros,
            dilation=ones,
            groups=1,
            sites=None,
        )
        options = [
            f"{name}={getattr(self, name)!r}"
            for name, default in defaults.items()
            if getattr(self, name) != default
        ]
        return ", ".join(
            [str(self.in_channels), str(self.out_channels), *options]
            + ["bias=False"] * (self.bias is None)
        )


class Conv(_ConvBase):
    """Sparse convolution; `functional.conv` gives the formula and the rules for `sites`.

    `weight` is [volume, in_channels / groups, out_channels].

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: One size, one per axis, or a `KernelShape`.
        stride: The factor by which the tensor's stride grows, for all axes or per axis.
        padding: As in a dense convolution, for all axes or per axis. Only with sites="window".
        dilation: The spacing of the kernel's offsets, for all axes or per axis.
        groups: The number of channel groups. It must divide both channel counts. If it equals both,
            a depthwise kernel runs.
        bias: Whether to learn a `bias` [out_channels].
        sites: The rule for the output sites: "strided" (the default), "same", "window" or
            "generative". Actual sites go to `forward`.
        ndim: The number of spatial axes. Defaults to that of `kernel_size`, or to 3.
        device: The device of the parameters.
        dtype: The float dtype of the parameters.

    >>> x = se.SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 1]]))
    >>> Conv(4, 8, kernel_size=2, stride=2)(x).features.shape
    torch.Size([1, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: KernelSize = 3,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        sites: str | None = None,
        ndim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            0,
            dilation,
            groups,
            bias,
            sites,
            ndim,
            device,
            dtype,
        )


class ConvTranspose(_ConvBase):
    """Transposed convolution, by default back onto the sites that its input came from.

    `weight` is [volume, in_channels / groups, out_channels]; see `functional.conv_transpose`.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: One size, one per axis, or a `KernelShape`.
        stride: The factor by which the tensor's stride shrinks, for all axes or per axis. It must
            divide the stride of the input.
        padding: As in a dense transposed convolution, for all axes or per axis. Only with
            sites="window".
        output_padding: Cells added at the upper end of the output's bounds. Only with
            sites="window".
        groups: The number of channel groups. It must divide both channel counts.
        bias: Whether to learn a `bias` [out_channels].
        dilation: The spacing of the kernel's offsets, for all axes or per axis.
        sites: The rule for the output sites: "parent" (the default), "same", "window" or
            "generative". Actual sites go to `forward`.
        ndim: The number of spatial axes. Defaults to that of `kernel_size`, or to 3.
        device: The device of the parameters.
        dtype: The float dtype of the parameters.

    >>> x = se.SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 1]]))
    >>> ConvTranspose(8, 4, 2, 2)(Conv(4, 8, 2, 2)(x)).key == x.key
    True
    """

    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: KernelSize = 3,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        *,
        sites: str | None = None,
        ndim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            output_padding,
            dilation,
            groups,
            bias,
            sites,
            ndim,
            device,
            dtype,
        )


CONVOLUTIONS.extend([Conv, ConvTranspose])
QUANTIZABLE[_ConvBase] = "weight"
