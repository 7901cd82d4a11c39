"""What a back end implements. A module with these functions is one.

Arguments have been checked by the primitive, whose docstring has the formula. They share a device,
and may have any strides. Every result is a new contiguous tensor, and is the same on each run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from .._coords.offset_map import OffsetMap
    from .._coords.row_map import RowMap

# A batch norm's mean, variance, weight and bias, of any float type: [4, out], or four of [out].
Norm = Tensor | tuple[Tensor, ...]


class GemmBackend(Protocol):
    """For _primitives/gemm.py: `cpu`, `triton` and `portable`."""

    def gather_gemm(
        self,
        features: Tensor,  # [input rows, in]
        weight: Tensor,  # [volume, in / groups, groups, out / groups]
        offsets: OffsetMap,
        bias: Tensor | None,  # [out]
        norm: Norm | None,
        eps: float,
        residual: Tensor | None,  # [output rows, out]
        negative_slope: float | None,
    ) -> Tensor:
        """[output rows, out]"""

    def weight_gradient(
        self, features: Tensor, grad: Tensor, offsets: OffsetMap, groups: int
    ) -> Tensor:
        """[volume, in / groups, groups, out / groups], from `grad` [output rows, out]."""

    def quantized_gemm(
        self,
        features: Tensor,  # float32, float16 or bfloat16 [input rows, in]
        weight: Tensor,  # int8 [volume, in / groups, groups, out / groups]
        offsets: OffsetMap,
        input_factor: Tensor,  # float32 [in]: one over each input channel's step
        zero_point: int,  # 0 to 255
        scale: Tensor,  # float32 [out]
        bias: Tensor | None,
        norm: Norm | None,
        eps: float,
        residual: Tensor | None,
        negative_slope: float | None,
    ) -> Tensor:
        """[output rows, out] in the dtype of `features`, for _primitives/quantized.py."""


class RowBackend(Protocol):
    """For _primitives/reduce.py and norm.py: `compiled` and `portable`."""

    def gather_sum(
        self,
        features: Tensor,  # [source rows, C]
        rows: RowMap,
        weights: Tensor | None,  # [pairs, heads], float32 or for float64 features float64
        winners: Tensor | None,  # int32 [source rows, C]: the one pair that takes each value
        mean: bool,
    ) -> Tensor:
        """[target rows, C]"""

    def gather_max(self, features: Tensor, rows: RowMap, smallest: bool) -> tuple[Tensor, Tensor]:
        """The maxima, or minima, and their int32 winners, both [target rows, C]."""

    def pair_dot(self, sources: Tensor, targets: Tensor, rows: RowMap, heads: int) -> Tensor:
        """[pairs, heads], of the type of `weights`."""

    # Below, `x`, `grad`, `gate` and `residual` are [rows, C], and statistics are [segments, C].

    def moments(self, x: Tensor, items: RowMap | None) -> Tensor:
        """[2, segments, C]"""

    def normalize(
        self,
        x: Tensor,
        items: RowMap | None,
        mean: Tensor,
        scale: Tensor,
        shift: Tensor,
        residual: Tensor | None,
        relu: bool,
    ) -> Tensor:
        """[rows, C]"""

    def gradient_sums(
        self, grad: Tensor, gate: Tensor | None, x: Tensor, items: RowMap | None, mean: Tensor
    ) -> Tensor:
        """[2, segments, C]"""

    def normalize_backward(
        self,
        grad: Tensor,
        gate: Tensor | None,
        x: Tensor,
        items: RowMap | None,
        mean: Tensor,
        scale: Tensor,
        slope: Tensor,
        shift: Tensor,
        keep_gated: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The gradient of `x` and, if asked for, `grad` after the gate."""
