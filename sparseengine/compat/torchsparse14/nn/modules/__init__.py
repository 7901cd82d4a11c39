"""Layers."""

from ....torchsparse.nn.modules import *  # noqa: F403
from ....torchsparse.nn.modules import __all__ as __all__
from ....torchsparse.nn.modules import activation, bev, crop, norm, pooling  # noqa: F401
from .conv import Conv3d as Conv3d  # type: ignore[assignment]
