"""MinkowskiEngine's enumerations. Those that only tune its kernels have no effect here."""

from __future__ import annotations

from enum import Enum, IntEnum


class RegionType(IntEnum):
    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2
    HYBRID = 3  # Version 0.4's mix of cube axes and cross axes.
    HYPERCUBE = 0
    HYPERCROSS = 1


class SparseTensorOperationMode(Enum):
    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class SparseTensorQuantizationMode(Enum):
    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


class PoolingMode(IntEnum):
    LOCAL_SUM_POOLING = 0
    LOCAL_AVG_POOLING = 1
    LOCAL_MAX_POOLING = 2
    GLOBAL_SUM_POOLING_DEFAULT = 3
    GLOBAL_AVG_POOLING_DEFAULT = 4
    GLOBAL_MAX_POOLING_DEFAULT = 5
    GLOBAL_SUM_POOLING_KERNEL = 6
    GLOBAL_AVG_POOLING_KERNEL = 7
    GLOBAL_MAX_POOLING_KERNEL = 8
    GLOBAL_SUM_POOLING_PYTORCH_INDEX = 9
    GLOBAL_AVG_POOLING_PYTORCH_INDEX = 10
    GLOBAL_MAX_POOLING_PYTORCH_INDEX = 11


class GlobalPoolingMode(Enum):
    """Version 0.4's choice of algorithm, which leaves the reduction to the layer."""

    AUTO = 0
    INDEX_SELECT = 1
    SPARSE = 2


class BroadcastMode(IntEnum):
    ELEMENTWISE_ADDITON = 0  # Spelled so in the original.
    ELEMENTWISE_MULTIPLICATION = 1
    ELEMENTWISE_ADDITION = 0
    ADDITION = 0
    MULTIPLICATION = 1


class ConvolutionMode(IntEnum):
    DEFAULT = 0
    DIRECT_GEMM = 1
    COPY_GEMM = 2


class MinkowskiAlgorithm(IntEnum):
    DEFAULT = 0
    MEMORY_EFFICIENT = 1
    SPEED_OPTIMIZED = 2


class GPUMemoryAllocatorType(IntEnum):
    PYTORCH = 0
    CUDA = 1


class CoordinateMapType(IntEnum):
    CPU = 0
    CUDA = 1


def pooling_reduction(mode: PoolingMode) -> str:
    return ("sum", "mean", "max")[PoolingMode(mode) % 3]


def merge_reduction(mode: SparseTensorQuantizationMode) -> str:
    """How rows that fall on one site are merged."""
    if not isinstance(mode, SparseTensorQuantizationMode):
        raise TypeError(f"quantization_mode must be a SparseTensorQuantizationMode, got {mode!r}")
    if mode is SparseTensorQuantizationMode.SPLAT_LINEAR_INTERPOLATION:
        raise ValueError(f"{mode.name} is not a way to merge rows; call TensorField.splat()")
    return ("first", "mean", "sum", "first", "max")[mode.value]
