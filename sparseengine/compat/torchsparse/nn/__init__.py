"""Layers."""

from . import functional, modules, utils  # noqa: F401
from .modules import *  # noqa: F403
from .modules import __all__ as __all__
