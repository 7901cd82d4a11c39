"""Layers."""

from ...torchsparse.nn import utils  # noqa: F401
from . import functional, modules  # noqa: F401
from .modules import *  # noqa: F403
from .modules import __all__ as __all__
