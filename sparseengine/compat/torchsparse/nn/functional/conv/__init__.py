"""Convolution, its settings and its maps."""

from . import conv_config, conv_mode
from .conv import conv3d
from .conv_config import *  # noqa: F403
from .conv_mode import *  # noqa: F403
from .kmap import build_kernel_map, spdownsample, spupsample_generative

__all__ = [
    "build_kernel_map", "conv3d", "conv_config", "conv_mode", "spdownsample",
    "spupsample_generative",
]  # fmt: skip
__all__ += conv_config.__all__
__all__ += conv_mode.__all__
