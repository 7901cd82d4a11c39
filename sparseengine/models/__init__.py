"""Ready-made networks."""

from ._detector import BevDetector
from ._unet import MinkUNet

__all__ = ["BevDetector", "MinkUNet"]
