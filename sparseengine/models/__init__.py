"""Ready-made networks."""

from ._completion import CompletionNet
from ._detector import BevDetector
from ._resnet import ResNet
from ._unet import MinkUNet

__all__ = ["BevDetector", "CompletionNet", "MinkUNet", "ResNet"]
