"""torchsparse 1.4: the batch index comes last, and coordinates are multiples of the stride.

Only the modules that differ from those of version 2.1 are here.
"""

from ..torchsparse import backend, operators  # noqa: F401
from ..torchsparse.operators import cat
from . import nn, utils  # noqa: F401
from .tensor import PointTensor, SparseTensor
from .version import __version__

__all__ = ["PointTensor", "SparseTensor", "__version__", "cat"]
