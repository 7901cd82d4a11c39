"""Convolution layers. `kernel` is used as it is: the native map has its offset order."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from ..._compat_api import QUANTIZABLE, Epilogue, WeightStandIn, checks, convolve, fusing, tracing
from ._common import MinkowskiModuleBase, checked_dimension, old_spellings
from ._enums import ConvolutionMode
from ._key import CoordinateMapKey, fill
from ._manager import CoordinateManager
from ._maps import offset_map
from ._tensors import SparseTensor, check_sparse, given_sites, sparse_on
from .MinkowskiKernelGenerator import KernelGenerator

_old_spellings = old_spellings(has_bias="bias", generate_new_coords="expand_coordinates")


def kernel_or_new(
    generator: KernelGenerator | None, kernel_size: Any, stride: Any, dilation: Any, dimension: Any
) -> KernelGenerator:
    """A generator overrides the layer's own size, stride and dilation."""
    if generator is None:
        return KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
    if not isinstance(generator, KernelGenerator):
        raise TypeError(f"kernel_generator must be a KernelGenerator, got {generator!r}")
    if dimension not in (None, -1) and checked_dimension(dimension) != generator.dimension:
        raise ValueError(f"got a {generator.dimension}D kernel_generator and dimension={dimension}")
    return generator


@tracing.untraced_if_live
def _convolved(
    x: SparseTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    kernel: KernelGenerator,
    transposed: bool,
    sites: Any,
    groups: int = 1,
    epilogue: Epilogue | None = None,
    residual: SparseTensor | None = None,
) -> Any:
    """None if the residual does not fit the output row by row."""
    pointwise = weight.ndim == 2
    if pointwise and not isinstance(weight, WeightStandIn):
        weight = weight[None]
    if pointwise and sites is None and kernel.dimension == x.D:
        key = x._key
    else:
        key = x._manager._output(x._key, kernel, transposed, kernel.expand_coordinates, sites)
    if epilogue is not None and residual is not None:
        if not (residual._key._set == key._set and residual._F.shape[1] == weight.shape[-1]):
            return None
        epilogue = Epilogue(*epilogue[:2], residual._rows(), epilogue[3])
    offsets = offset_map(x._key, key, kernel, transposed)
    bias = None if bias is None else bias.flatten()
    return sparse_on(
        key, x._manager, convolve(x._kept_rows(), weight, bias, offsets, groups, epilogue)
    )


class MinkowskiConvolutionFunction:
    """`apply` convolves bare features, and fills in a blank output key."""

    _transposed = False

    @classmethod
    def apply(
        cls,
        input_features: torch.Tensor,
        kernel_weights: torch.Tensor,
        kernel_generator: KernelGenerator,
        convolution_mode: ConvolutionMode,
        in_coordinate_map_key: CoordinateMapKey,
        out_coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
    ) -> torch.Tensor:
        x = SparseTensor(input_features, None, 1, in_coordinate_map_key, coordinate_manager)
        y = _convolved(
            x, kernel_weights, None, kernel_generator, cls._transposed, out_coordinate_map_key
        )
        fill(out_coordinate_map_key, y._key)
        return y._F


class MinkowskiConvolutionTransposeFunction(MinkowskiConvolutionFunction):
    """As `MinkowskiConvolutionFunction`, transposed."""

    _transposed = True


class _Weighted(MinkowskiModuleBase):
    in_channels: int
    out_channels: int
    kernel_generator: KernelGenerator

    def _make_parameters(self, shape: tuple[int, ...], bias: bool) -> None:
        self.dimension = self.kernel_generator.dimension
        self.kernel = nn.Parameter(torch.zeros(shape))
        self.bias = nn.Parameter(torch.zeros(1, self.out_channels)) if bias else None

    def reset_parameters(self, is_transpose: bool = False) -> None:
        """Uniform within 1 / sqrt(volume * in_channels), or out_channels if `is_transpose`."""
        channels = self.out_channels if is_transpose else self.in_channels
        limit = 1 / math.sqrt(channels * self.kernel_generator.kernel_volume)
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -limit, limit)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {self.kernel_generator._summary()}"


class MinkowskiConvolutionBase(_Weighted):
    """`kernel` is [volume, in, out], or [in, out] at volume and stride 1; `bias` is [1, out]."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = -1,
    ) -> None:
        super().__init__()
        kernel = kernel_or_new(kernel_generator, kernel_size, stride, dilation, dimension)
        kernel.expand_coordinates = expand_coordinates
        self.kernel_generator, self.is_transpose = kernel, is_transpose
        self.in_channels = checks.integer(in_channels, "in_channels")
        self.out_channels = checks.integer(out_channels, "out_channels")
        self.convolution_mode = convolution_mode
        self.conv = (
            MinkowskiConvolutionTransposeFunction if is_transpose else MinkowskiConvolutionFunction
        )()
        self.use_mm = kernel.kernel_volume == 1 and kernel.requires_strided_coordinates
        shape = kernel.kernel_volume, self.in_channels, self.out_channels
        self._make_parameters(shape[self.use_mm :], bias)

    def _grouped_weight(self) -> torch.Tensor:
        """[volume, in, 1, out]"""
        return self.kernel.reshape(-1, self.kernel.shape[-2], 1, self.kernel.shape[-1])

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """`coordinates` (a tensor, a key or [rows, 1 + D]) fixes the output sites."""
        return _convolved(
            check_sparse(input, self),
            self.kernel,
            self.bias,
            self.kernel_generator,
            self.is_transpose,
            given_sites(coordinates),
        )

    def _forward_with(self, x: Any, epilogue: Epilogue, residual: Any) -> SparseTensor | None:
        settings = self.kernel_generator, self.is_transpose, None, 1
        return _convolved(
            check_sparse(x, self), self.kernel, self.bias, *settings, epilogue, residual
        )


class MinkowskiConvolution(MinkowskiConvolutionBase):
    """y[p] = bias + the sum over k of x[p + offset[k] * dilation * x.tensor_stride] @ kernel[k].

    The output sites are the input's, floored to the new tensor stride. With `expand_coordinates`
    they are every input plus every offset that lies on that stride.

    >>> x = SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0], [0, 1, 1]]))
    >>> MinkowskiConvolution(4, 8, kernel_size=2, stride=2, dimension=2)(x).shape
    torch.Size([1, 8])
    """

    _transposed = False

    @_old_spellings
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        MinkowskiConvolutionBase.__init__(
            self, in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator,
            self._transposed, expand_coordinates, convolution_mode, dimension,
        )  # fmt: skip
        self.reset_parameters(*[True] * self._transposed)


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """Each x[p] @ kernel[k] is added to y[p + offset[k] * dilation * y.tensor_stride].

    The output sites are the manager's unnamed set at the finer stride. If there is none, or with
    `expand_coordinates`, they are every input plus every offset.
    """

    # Not a subclass of MinkowskiConvolution: programs tell the two apart with isinstance.
    _transposed = True
    __init__ = MinkowskiConvolution.__init__


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """A transposed convolution that always makes every input plus every offset."""

    @_old_spellings
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator,
            True, True, convolution_mode, dimension,
        )  # fmt: skip
        self.reset_parameters(True)


class MinkowskiChannelwiseConvolution(_Weighted):
    """Convolves each channel by itself. `kernel` is [volume, channels]; `bias` is [1, channels]."""

    @_old_spellings
    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = -1,
    ) -> None:
        super().__init__()
        kernel = kernel_or_new(kernel_generator, kernel_size, stride, dilation, dimension)
        self.kernel_generator = kernel
        self.in_channels = self.out_channels = checks.integer(in_channels, "in_channels")
        self.kernel_shape = kernel.kernel_volume, self.in_channels
        self._make_parameters(self.kernel_shape, bias)
        self.reset_parameters()

    def forward(self, input: SparseTensor, coords: Any = None) -> SparseTensor:
        return _convolved(
            check_sparse(input, self),
            self.kernel[:, None],
            self.bias,
            self.kernel_generator,
            False,
            given_sites(coords),
            self.in_channels,
        )

    def _forward_with(self, x: Any, epilogue: Epilogue, residual: Any) -> SparseTensor | None:
        settings = self.kernel_generator, False, None, self.in_channels
        return _convolved(
            check_sparse(x, self), self.kernel[:, None], self.bias, *settings, epilogue, residual
        )


class MinkowskiDepthwiseConvolution(MinkowskiChannelwiseConvolution):
    """The name that the ConvNeXt V2 fork has for the channelwise convolution."""

    @_old_spellings
    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = -1,
    ) -> None:
        super().__init__(
            in_channels, kernel_size, stride, dilation, bias, kernel_generator, dimension
        )


QUANTIZABLE[MinkowskiConvolutionBase] = "kernel"
fusing.CONVOLUTIONS.extend(
    [
        MinkowskiConvolution,
        MinkowskiConvolutionTranspose,
        MinkowskiGenerativeConvolutionTranspose,
        MinkowskiChannelwiseConvolution,
        MinkowskiDepthwiseConvolution,
    ]
)
