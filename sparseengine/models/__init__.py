"""Ready-made networks."""

from ._unet import MinkUNet

__all__ = ["MinkUNet"]
