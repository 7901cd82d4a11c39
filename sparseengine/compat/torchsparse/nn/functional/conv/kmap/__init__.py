"""The output sites and maps of layers."""

from .build_kmap import build_kernel_map
from .downsample import spdownsample
from .upsample import spupsample_generative

__all__ = ["build_kernel_map", "spdownsample", "spupsample_generative"]
