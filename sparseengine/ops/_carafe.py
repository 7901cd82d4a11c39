"""CARAFE: content-aware reassembly of features (Wang et al., 2019)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..amp import float_function
from ._arguments import Shapes, integer, result_dtype, widened
from ._library import backward_operator, differentiate, empty, launch, operator
from ._module import OpModule

_MAX_SIDE = 1023


@operator
def _carafe(features: Tensor, masks: Tensor, size: int, groups: int, scale: int) -> Tensor:
    images, height, width, channels = features.shape
    out = empty(features, (images, height * scale, width * scale, channels))
    launch("carafe", features, masks, size, groups, scale, out)
    return out


@backward_operator
def _carafe_backward(
    grad: Tensor, features: Tensor, masks: Tensor, size: int, groups: int, scale: int
) -> tuple[Tensor, Tensor]:
    grads = empty(features, features.shape), empty(masks, masks.shape)
    launch("carafe_backward", grad, features, masks, size, groups, scale, *grads)
    return grads


differentiate(_carafe, lambda _, *arguments: arguments, _carafe_backward)


def _checked(channels: int, kernel_size: int, groups: int, scale: int) -> tuple[int, int, int]:
    size, groups = (
        integer("kernel_size", kernel_size, 1, _MAX_SIDE),
        integer("group_size", groups, 1),
    )
    if size % 2 == 0:
        raise ValueError(f"carafe: kernel_size must be odd, got {size}")
    if channels % groups:
        raise ValueError(f"carafe: {groups} groups do not divide {channels} channels")
    return size, groups, integer("scale_factor", scale, 1, _MAX_SIDE)


@float_function
def carafe(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> Tensor:
    """Upsample a feature map with a separate k x k kernel for each output pixel.

    With r = k // 2, g = c // (C / G) and zeros beyond the border, out[n, c, y, x] sums over i and j
    masks[n, (g * k + i) * k + j, y, x] * features[n, c, y // s + i - r, x // s + j - r]. Both
    tensors get gradients.

    Args:
        features: Float [N, C, H, W].
        masks: Float [N, G * k * k, s * H, s * W], the kernel of each output pixel and group.
        kernel_size: k, odd and at most 1,023.
        group_size: G, the number of channel groups, which must divide C. Each has its own masks.
        scale_factor: s, the upsampling factor, at most 1,023.

    Returns:
        Float [N, C, s * H, s * W], in the promoted dtype of the inputs.

    >>> carafe(torch.tensor([[[[1.0, 2]]]]), torch.ones(1, 1, 2, 4), 1, 1, 2)[0, 0, 0]
    tensor([1., 1., 2., 2.])
    """
    shapes = Shapes("carafe")
    shapes.check("features", features, "N", "C", "H", "W")
    _, channels, height, width = features.shape
    size, groups, scale = _checked(channels, kernel_size, group_size, scale_factor)
    shapes.check("masks", masks, "N", groups * size * size, height * scale, width * scale)
    image, kernels = widened(features, masks)
    out = _carafe(image.permute(0, 2, 3, 1), kernels, size, groups, scale)
    return out.permute(0, 3, 1, 2).contiguous().to(result_dtype(features, masks))


class CARAFE(OpModule):
    """`carafe` as a module, called as `module(features, masks)`.

    Args:
        kernel_size: k, odd and at most 1,023.
        group_size: G, the number of channel groups. Each has its own masks.
        scale_factor: s, the upsampling factor, at most 1,023.

    >>> CARAFE(3, 1, 2)(torch.ones(1, 4, 5, 5), torch.ones(1, 9, 10, 10)).shape
    torch.Size([1, 4, 10, 10])
    """

    _settings = ("kernel_size", "group_size", "scale_factor")

    def __init__(self, kernel_size: int, group_size: int, scale_factor: int) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.group_size = group_size
        self.scale_factor = scale_factor

    def forward(self, features: Tensor, masks: Tensor) -> Tensor:
        """Upsample `features` with the given masks.

        Args:
            features: Float [N, C, H, W].
            masks: Float [N, G * k * k, s * H, s * W], the kernel of each output pixel and group.

        Returns:
            Float [N, C, s * H, s * W], in the promoted dtype of the inputs.
        """
        return carafe(features, masks, *self._values())


class CARAFEPack(OpModule):
    """CARAFE upsampling with masks that it predicts from its input. Loads mmcv's weights.

    A 1x1 convolution compresses the channels, a second convolution predicts the masks, and a
    softmax makes each mask sum to 1.

    Args:
        channels: The channels of the input and of the output.
        scale_factor: The upsampling factor.
        up_kernel: The side of each mask, an odd number.
        up_group: The number of channel groups with masks of their own. It must divide `channels`.
        encoder_kernel: The kernel size of the convolution that predicts the masks.
        encoder_dilation: The dilation of that convolution.
        compressed_channels: The channels between the two convolutions.

    >>> CARAFEPack(8, scale_factor=2)(torch.ones(1, 8, 5, 5)).shape
    torch.Size([1, 8, 10, 10])
    """

    _settings = ("up_kernel", "up_group", "scale_factor")

    def __init__(
        self,
        channels: int,
        scale_factor: int,
        up_kernel: int = 5,
        up_group: int = 1,
        encoder_kernel: int = 3,
        encoder_dilation: int = 1,
        compressed_channels: int = 64,
    ) -> None:
        super().__init__()
        self.up_kernel, self.up_group, self.scale_factor = _checked(
            channels, up_kernel, up_group, scale_factor
        )
        self.channel_compressor = nn.Conv2d(channels, compressed_channels, 1)
        self.content_encoder = nn.Conv2d(
            compressed_channels,
            up_group * (up_kernel * scale_factor) ** 2,
            encoder_kernel,
            padding="same",
            dilation=encoder_dilation,
        )
        self.init_weights()

    def init_weights(self) -> None:
        """Start from nearly uniform masks."""
        nn.init.xavier_uniform_(self.channel_compressor.weight)
        nn.init.normal_(self.content_encoder.weight, std=1e-3)
        for layer in (self.channel_compressor, self.content_encoder):
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Predict the masks, and upsample `x` with them.

        Args:
            x: Float [N, channels, H, W].

        Returns:
            Float [N, channels, scale_factor * H, scale_factor * W].
        """
        logits = self.content_encoder(self.channel_compressor(x))
        logits = torch.pixel_shuffle(logits, self.scale_factor)
        masks = logits.unflatten(1, (self.up_group, self.up_kernel**2)).softmax(2).flatten(1, 2)
        return carafe(x, masks, *self._values())
