"""Both back-end protocols in plain torch calls, for any device and dtype."""

from .gemm import gather_gemm, weight_gradient
from .norm import gradient_sums, moments, normalize, normalize_backward
from .quantized import quantized_gemm
from .reduce import gather_max, gather_sum, pair_dot

__all__ = [
    "gather_gemm",
    "gather_max",
    "gather_sum",
    "gradient_sums",
    "moments",
    "normalize",
    "normalize_backward",
    "pair_dot",
    "quantized_gemm",
    "weight_gradient",
]
