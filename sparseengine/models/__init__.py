"""Ready-made networks."""

from ._completion import CompletionNet
from ._detector import BevDetector
from ._resnet import ResNet
from ._spvcnn import SPVCNN
from ._transformer import PointTransformer
from ._transformer_weights import load_point_transformer
from ._unet import MinkUNet

__all__ = [
    "SPVCNN",
    "BevDetector",
    "CompletionNet",
    "MinkUNet",
    "PointTransformer",
    "ResNet",
    "load_point_transformer",
]
