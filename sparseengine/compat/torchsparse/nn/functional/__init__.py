"""Operations."""

from .activation import leaky_relu, relu, silu
from .conv import *  # noqa: F403
from .conv import __all__ as _convolution_names
from .count import spcount
from .crop import spcrop
from .devoxelize import calc_ti_weights, spdevoxelize
from .hash import sphash
from .pooling import global_avg_pool, global_max_pool
from .query import sphashquery
from .voxelize import spvoxelize

__all__ = [
    "calc_ti_weights", "global_avg_pool", "global_max_pool", "leaky_relu", "relu", "silu",
    "spcount", "spcrop", "spdevoxelize", "sphash", "sphashquery", "spvoxelize",
]  # fmt: skip
__all__ += _convolution_names
