"""Operations."""

from ....torchsparse.nn.functional import (  # noqa: F401
    activation,
    count,
    crop,
    global_avg_pool,
    global_max_pool,
    leaky_relu,
    pooling,
    query,
    relu,
    spcount,
    spcrop,
    sphashquery,
    spvoxelize,
    voxelize,
)  # fmt: skip
from .conv import conv3d
from .devoxelize import calc_ti_weights, spdevoxelize
from .downsample import spdownsample
from .hash import sphash

__all__ = [
    "calc_ti_weights", "conv3d", "global_avg_pool", "global_max_pool", "leaky_relu", "relu",
    "spcount", "spcrop", "spdevoxelize", "spdownsample", "sphash", "sphashquery", "spvoxelize",
]  # fmt: skip
