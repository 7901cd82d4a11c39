"""Gather-GEMM on tensor cores. Importing this package imports Triton.

No kernel uses atomics, reads what another thread of the same launch wrote, or is specialised on a
row count. docs/gpu.md explains the algorithms.
"""

from ..portable import quantized_gemm
from .gemm import gather_gemm, weight_gradient
from .operands import probe

__all__ = ["gather_gemm", "probe", "quantized_gemm", "weight_gradient"]
