"""torchsparse 2.1: the batch index comes first, and coordinates are divided by the stride.

Its modules also serve `torchsparse14`, wherever a tensor's class tells the two conventions apart.
"""

from . import backbones, backend, backends, nn, utils  # noqa: F401
from .operators import cat, generative_add
from .tensor import PointTensor, SparseTensor
from .utils import collate as _collate  # noqa: F401 (`utils` cannot import what needs tensors.)
from .utils.tune import tune
from .version import __version__

__all__ = ["PointTensor", "SparseTensor", "__version__", "cat", "generative_add", "tune"]
