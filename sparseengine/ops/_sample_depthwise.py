"""Depthwise convolution with deformable kernels (Gao et al., 2020)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..amp import float_function
from ._arguments import Shapes, integer, integers, result_dtype, widened
from ._library import backward_operator, differentiate, empty, launch, operator
from ._module import OpModule

_Pair = int | Sequence[int]
_MAX_STEP = 2**15


@operator
def _sample_depthwise(
    input: Tensor,
    offset: Tensor | None,
    rotation: Tensor,
    weight: Tensor,
    window: Sequence[int],
    groups: int,
) -> Tensor:
    out = empty(input, (input.shape[0], *rotation.shape[2:], input.shape[3]))
    launch("sample_depthwise", input, offset, rotation, weight, window, groups, out)
    return out


@backward_operator
def _sample_depthwise_backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor | None,
    rotation: Tensor,
    weight: Tensor,
    window: Sequence[int],
    groups: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors = input, offset, rotation, weight
    a, b, c, d = (empty(grad, (0,) if x is None else x.shape) for x in tensors)
    launch("sample_depthwise_backward", grad, *tensors, window, groups, a, b, c, d)
    return a, b, c, d


def _gradients(grad: Tensor, *arguments: Any) -> list[Tensor | None]:
    grads = _sample_depthwise_backward(grad, *arguments)
    return [None if x is None else by_x for x, by_x in zip(arguments, grads, strict=False)]


differentiate(_sample_depthwise, lambda _, *arguments: arguments, _gradients)


def _window(kernel_size: _Pair, stride: _Pair, padding: _Pair, dilation: _Pair) -> list[int]:
    return [
        *integers("kernel_size", kernel_size, 2, 1, _MAX_STEP),
        *integers("stride", stride, 2, 1, _MAX_STEP),
        *integers("padding", padding, 2, 0, _MAX_STEP),
        *integers("dilation", dilation, 2, 1, _MAX_STEP),
    ]


def _output_size(input: Tensor, window: Sequence[int]) -> list[int]:
    sizes = []
    for axis in (0, 1):
        size, stride, padding, dilation = window[axis::2]
        sizes.append(
            (input.shape[2 + axis] + 2 * padding - dilation * (size - 1) - 1) // stride + 1
        )
        if sizes[-1] < 1:
            raise ValueError(f"an input of shape {list(input.shape)} is smaller than the kernel")
    return sizes


def _convolve(
    op: str,
    input: Tensor,
    offset: Tensor | None,
    rotation: Tensor | None,
    weight: Tensor,
    window: Sequence[int],
    rotation_groups: int,
) -> Tensor:
    shapes = Shapes(op)
    shapes.check("input", input, "N", "C", "H", "W")
    shapes.check("weight", weight, "C", 1, "Sh", "Sw")
    groups = integer("rotation_groups", rotation_groups, 1, max(input.shape[1], 1))
    shifts, size = 2 * window[0] * window[1], _output_size(input, window)
    if rotation is None:
        rotation = input.new_zeros(()).expand(input.shape[0], groups * shifts, *size)
    shapes.check("rotation", rotation, "N", groups * shifts, *size)
    tensors = [input, weight, rotation]
    if offset is not None:
        shapes.check("offset", offset, "N", shifts, *size)
        tensors.append(offset)
    image, kernel, rotation, *rest = widened(*tensors)
    image, kernel = image.permute(0, 2, 3, 1), kernel[:, 0].permute(1, 2, 0)
    out = _sample_depthwise(image, rest[0] if rest else None, rotation, kernel, window, groups)
    return out.permute(0, 3, 1, 2).contiguous().to(result_dtype(*tensors))


@float_function
def sample_depthwise(
    input: Tensor,
    rotation: Tensor | None,
    weight: Tensor,
    kernel_size: _Pair = (3, 3),
    stride: _Pair = (1, 1),
    padding: _Pair = (1, 1),
    dilation: _Pair = (1, 1),
    rotation_groups: int = 1,
) -> Tensor:
    """A depthwise convolution whose kernel is resampled for each output pixel.

    Tap (i, j) is read bilinearly from `weight`, at (i + (Sh - kh) / 2, j + (Sw - kw) / 2) plus its
    shift, with zeros beyond the border. Every tensor gets a gradient.

    Args:
        input: Float [N, C, H, W].
        rotation: Float [N, G * kh * kw * 2, Ho, Wo], the shifts at which `weight` is sampled, in
            the order (group, i, j, vertical or horizontal). None means no shift.
        weight: Float [C, 1, Sh, Sw], the grid from which each channel's kernel is sampled.
        kernel_size: (kh, kw), or one size for both.
        stride: An integer or a pair, as in `torch.nn.Conv2d`.
        padding: An integer or a pair: the zeros added on each side.
        dilation: An integer or a pair: the spacing of the kernel's taps on the input.
        rotation_groups: G, the number of channel groups with shifts of their own. Channel c belongs
            to group c % G.

    Returns:
        [N, C, Ho, Wo] in the promoted dtype of the tensors. Ho and Wo are as in `torch.nn.Conv2d`.

    >>> weight = torch.tensor([[[[1.0, 2, 4]]]])
    >>> shift = torch.tensor([0, 0.5]).view(1, 2, 1, 1)
    >>> sample_depthwise(torch.ones(1, 1, 1, 1), shift, weight, kernel_size=1, padding=0)
    tensor([[[[3.]]]])
    """
    window = _window(kernel_size, stride, padding, dilation)
    return _convolve("sample_depthwise", input, None, rotation, weight, window, rotation_groups)


@float_function
def deform_sample_depthwise(
    input: Tensor,
    offset: Tensor | None,
    rotation: Tensor | None,
    weight: Tensor,
    kernel_size: _Pair = (3, 3),
    stride: _Pair = (1, 1),
    padding: _Pair = (1, 1),
    dilation: _Pair = (1, 1),
    rotation_groups: int = 1,
) -> Tensor:
    """`sample_depthwise` with the input also sampled at shifted positions.

    Args:
        input: Float [N, C, H, W].
        offset: Float [N, kh * kw * 2, Ho, Wo], the shifts in pixels at which `input` is sampled, in
            the order (i, j, vertical or horizontal) and for all channels. None means no shift.
        rotation: Float [N, G * kh * kw * 2, Ho, Wo], the shifts at which `weight` is sampled, in
            the order (group, i, j, vertical or horizontal). None means no shift.
        weight: Float [C, 1, Sh, Sw], the grid from which each channel's kernel is sampled.
        kernel_size: (kh, kw), or one size for both.
        stride: An integer or a pair, as in `torch.nn.Conv2d`.
        padding: An integer or a pair: the zeros added on each side.
        dilation: An integer or a pair: the spacing of the kernel's taps on the input.
        rotation_groups: G, the number of channel groups with shifts of their own. Channel c belongs
            to group c % G.

    Returns:
        [N, C, Ho, Wo] in the promoted dtype of the tensors. Ho and Wo are as in `torch.nn.Conv2d`.

    >>> image, shift = torch.tensor([[[[2.0, 4]]]]), torch.tensor([[[[0, 0]], [[0.5, 0.5]]]])
    >>> deform_sample_depthwise(image, shift, None, torch.ones(1, 1, 1, 1), 1, padding=0)
    tensor([[[[3., 2.]]]])
    """
    op, window = "deform_sample_depthwise", _window(kernel_size, stride, padding, dilation)
    return _convolve(op, input, offset, rotation, weight, window, rotation_groups)


class _KernelScope(OpModule):
    _settings = ("kernel_size", "stride", "padding", "dilation", "rotation_groups")

    def __init__(
        self,
        scope_size: _Pair,
        in_channels: int,
        kernel_size: _Pair = 3,
        stride: _Pair = 1,
        padding: _Pair = 1,
        dilation: _Pair = 1,
        rotation_groups: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__()
        window = _window(kernel_size, stride, padding, dilation)
        pairs = [tuple(window[i : i + 2]) for i in range(0, 8, 2)]
        self.kernel_size, self.stride, self.padding, self.dilation = pairs
        channels = integer("in_channels", in_channels, 1)
        self.rotation_groups = integer("rotation_groups", rotation_groups, 1, channels)
        scope = integers("scope_size", scope_size, 2, 1, _MAX_STEP)
        self.weight = nn.Parameter(torch.empty(channels, 1, *scope))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.prod(self.kernel_size) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def _with_bias(self, out: Tensor) -> Tensor:
        return out if self.bias is None else out + self.bias[:, None, None]


class SampleDepthwise(_KernelScope):
    """`sample_depthwise` as a module, called as `module(input, rotation)`.

    Args:
        scope_size: (Sh, Sw), or one size for both. The learned `weight` is [C, 1, Sh, Sw].
        in_channels: C, the channels of the input and of the output.
        kernel_size: (kh, kw), or one size for both.
        stride: An integer or a pair, as in `torch.nn.Conv2d`.
        padding: An integer or a pair: the zeros added on each side.
        dilation: An integer or a pair: the spacing of the kernel's taps on the input.
        rotation_groups: G, the number of channel groups with shifts of their own. Channel c belongs
            to group c % G.
        bias: Whether to add a learned bias [C].

    >>> SampleDepthwise(4, in_channels=8)(torch.ones(1, 8, 5, 5), torch.zeros(1, 18, 5, 5)).shape
    torch.Size([1, 8, 5, 5])
    """

    def forward(self, input: Tensor, rotation: Tensor | None = None) -> Tensor:
        """Convolve `input` with the resampled kernels.

        Args:
            input: Float [N, C, H, W].
            rotation: Float [N, G * kh * kw * 2, Ho, Wo], the shifts at which `weight` is sampled,
                in the order (group, i, j, vertical or horizontal). None means no shift.

        Returns:
            [N, C, Ho, Wo] in the promoted dtype of the tensors. Ho and Wo are as in
            `torch.nn.Conv2d`.
        """
        return self._with_bias(sample_depthwise(input, rotation, self.weight, *self._values()))


class DeformableSampleDepthwise(_KernelScope):
    """`deform_sample_depthwise` as a module, called as `module(input, offset, rotation)`.

    Args:
        scope_size: (Sh, Sw), or one size for both. The learned `weight` is [C, 1, Sh, Sw].
        in_channels: C, the channels of the input and of the output.
        kernel_size: (kh, kw), or one size for both.
        stride: An integer or a pair, as in `torch.nn.Conv2d`.
        padding: An integer or a pair: the zeros added on each side.
        dilation: An integer or a pair: the spacing of the kernel's taps on the input.
        rotation_groups: G, the number of channel groups with shifts of their own. Channel c belongs
            to group c % G.
        bias: Whether to add a learned bias [C].

    >>> shifts = torch.zeros(1, 18, 5, 5)
    >>> DeformableSampleDepthwise(4, in_channels=8)(torch.ones(1, 8, 5, 5), shifts, shifts).shape
    torch.Size([1, 8, 5, 5])
    """

    def forward(
        self, input: Tensor, offset: Tensor | None = None, rotation: Tensor | None = None
    ) -> Tensor:
        """Convolve the resampled `input` with the resampled kernels.

        Args:
            input: Float [N, C, H, W].
            offset: Float [N, kh * kw * 2, Ho, Wo], the shifts in pixels at which `input` is
                sampled, in the order (i, j, vertical or horizontal) and for all channels. None
                means no shift.
            rotation: Float [N, G * kh * kw * 2, Ho, Wo], the shifts at which `weight` is sampled,
                in the order (group, i, j, vertical or horizontal). None means no shift.

        Returns:
            [N, C, Ho, Wo] in the promoted dtype of the tensors. Ho and Wo are as in
            `torch.nn.Conv2d`.
        """
        out = deform_sample_depthwise(input, offset, rotation, self.weight, *self._values())
        return self._with_bias(out)
