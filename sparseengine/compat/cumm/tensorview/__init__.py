"""Arrays for spconv's voxelizers.

>>> import numpy as np
>>> points = from_numpy(np.zeros((5, 3), np.float32))
>>> points.shape, points.dtype == float32
([5, 3], True)
"""

from ..core_cc.tensorview_bind import Tensor, from_numpy
from . import gemm

__all__ = [
    "Tensor", "bfloat16", "bool_", "float16", "float32", "float64", "from_numpy", "gemm", "int8",
    "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip

float32, int32, int16, int8, float64, bool_, uint8, float16, int64 = range(9)
uint16, uint32, uint64, bfloat16 = range(9, 13)
