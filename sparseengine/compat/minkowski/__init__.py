"""The API of MinkowskiEngine 0.5.4, on the native coordinate manager and kernels."""

import sys as _sys
import types as _types

from .._startup.sitecustomize import ALIASES as _ALIASES
from . import (
    MinkowskiFunctional,
    MinkowskiKernelGenerator,
    MinkowskiOps,
    MinkowskiPooling,
    _backend,
    modules,
    utils,
)
from ._broadcast import (
    MinkowskiBroadcast,
    MinkowskiBroadcastAddition,
    MinkowskiBroadcastBase,
    MinkowskiBroadcastConcatenation,
    MinkowskiBroadcastFunction,
    MinkowskiBroadcastMultiplication,
)
from ._common import (
    MinkowskiModuleBase,
    MinkowskiNetwork,
    StrideType,
    convert_to_int_list,
    convert_to_int_tensor,
    cuda_version,
    get_gpu_memory_info,
    is_cuda_available,
    print_diagnostics,
    set_coordinate_map_type,
    set_gpu_allocator,
)
from ._convolution import (
    MinkowskiChannelwiseConvolution,
    MinkowskiConvolution,
    MinkowskiConvolutionBase,
    MinkowskiConvolutionFunction,
    MinkowskiConvolutionTranspose,
    MinkowskiConvolutionTransposeFunction,
    MinkowskiDepthwiseConvolution,
    MinkowskiGenerativeConvolutionTranspose,
)
from ._enums import (
    BroadcastMode,
    ConvolutionMode,
    CoordinateMapType,
    GlobalPoolingMode,
    GPUMemoryAllocatorType,
    MinkowskiAlgorithm,
    PoolingMode,
    RegionType,
    SparseTensorOperationMode,
    SparseTensorQuantizationMode,
)
from ._key import CoordinateMapKey
from ._manager import (
    CoordinateManager,
    clear_global_coordinate_manager,
    global_coordinate_manager,
    set_global_coordinate_manager,
    set_sparse_tensor_operation_mode,
    sparse_tensor_operation_mode,
)
from ._native import from_native, native_layer, native_weight, to_native
from ._nonlinearity import (
    MinkowskiAdaptiveLogSoftmaxWithLoss,
    MinkowskiAlphaDropout,
    MinkowskiCELU,
    MinkowskiDropout,
    MinkowskiELU,
    MinkowskiGELU,
    MinkowskiGLU,
    MinkowskiHardshrink,
    MinkowskiHardsigmoid,
    MinkowskiHardswish,
    MinkowskiHardtanh,
    MinkowskiLeakyReLU,
    MinkowskiLogSigmoid,
    MinkowskiLogSoftmax,
    MinkowskiMish,
    MinkowskiNonlinearityBase,
    MinkowskiPReLU,
    MinkowskiReLU,
    MinkowskiReLU6,
    MinkowskiRReLU,
    MinkowskiSELU,
    MinkowskiSigmoid,
    MinkowskiSiLU,
    MinkowskiSinusoidal,
    MinkowskiSoftmax,
    MinkowskiSoftmin,
    MinkowskiSoftplus,
    MinkowskiSoftshrink,
    MinkowskiSoftsign,
    MinkowskiTanh,
    MinkowskiTanhshrink,
    MinkowskiThreshold,
)
from ._normalization import (
    MinkowskiBatchNorm,
    MinkowskiInstanceNorm,
    MinkowskiInstanceNormFunction,
    MinkowskiStableInstanceNorm,
    MinkowskiSyncBatchNorm,
)
from ._resampling import (
    MinkowskiInterpolation,
    MinkowskiInterpolationFunction,
    MinkowskiPruning,
    MinkowskiPruningFunction,
    MinkowskiUnion,
    MinkowskiUnionFunction,
)
from ._spmm import (
    MinkowskiDirectMaxPoolingFunction,
    MinkowskiSPMMAverageFunction,
    MinkowskiSPMMFunction,
    spmm,
    spmm_average,
)
from ._tensor_base import Tensor
from ._tensors import SparseTensor, TensorField
from ._tensors import _get_coordinate_map_key as _get_coordinate_map_key
from .MinkowskiKernelGenerator import (
    KernelGenerator,
    KernelRegion,
    convert_region_type,
    get_kernel_volume,
)
from .MinkowskiOps import (
    MinkowskiLinear,
    MinkowskiStackCat,
    MinkowskiStackMean,
    MinkowskiStackSum,
    MinkowskiStackVar,
    MinkowskiToDenseTensor,
    MinkowskiToFeature,
    MinkowskiToSparseTensor,
    cat,
    dense_coordinates,
    mean,
    to_sparse,
    to_sparse_all,
    var,
)
from .MinkowskiOps import _sum as sum
from .MinkowskiPooling import (
    MinkowskiAvgPooling,
    MinkowskiGlobalAvgPooling,
    MinkowskiGlobalMaxPooling,
    MinkowskiGlobalPooling,
    MinkowskiGlobalPoolingFunction,
    MinkowskiGlobalSumPooling,
    MinkowskiLocalPoolingFunction,
    MinkowskiLocalPoolingTransposeFunction,
    MinkowskiMaxPooling,
    MinkowskiPoolingBase,
    MinkowskiPoolingTranspose,
    MinkowskiSumPooling,
)

__version__ = "0.5.4"

CoordsKey, CoordsManager, OperationType = CoordinateMapKey, CoordinateManager, BroadcastMode
cudart_version, set_memory_manager_backend = cuda_version, set_gpu_allocator
_C = _backend  # This package is also `MinkowskiEngineBackend`.

__all__ = [
    "BroadcastMode", "ConvolutionMode", "CoordinateManager", "CoordinateMapKey",
    "CoordinateMapType", "CoordsKey", "CoordsManager", "GPUMemoryAllocatorType",
    "GlobalPoolingMode", "KernelGenerator", "KernelRegion", "MinkowskiAdaptiveLogSoftmaxWithLoss",
    "MinkowskiAlgorithm", "MinkowskiAlphaDropout", "MinkowskiAvgPooling", "MinkowskiBatchNorm",
    "MinkowskiBroadcast", "MinkowskiBroadcastAddition", "MinkowskiBroadcastBase",
    "MinkowskiBroadcastConcatenation", "MinkowskiBroadcastFunction",
    "MinkowskiBroadcastMultiplication", "MinkowskiCELU", "MinkowskiChannelwiseConvolution",
    "MinkowskiConvolution", "MinkowskiConvolutionBase", "MinkowskiConvolutionFunction",
    "MinkowskiConvolutionTranspose", "MinkowskiConvolutionTransposeFunction",
    "MinkowskiDepthwiseConvolution", "MinkowskiDirectMaxPoolingFunction", "MinkowskiDropout",
    "MinkowskiELU", "MinkowskiFunctional", "MinkowskiGELU", "MinkowskiGLU",
    "MinkowskiGenerativeConvolutionTranspose", "MinkowskiGlobalAvgPooling",
    "MinkowskiGlobalMaxPooling", "MinkowskiGlobalPooling", "MinkowskiGlobalPoolingFunction",
    "MinkowskiGlobalSumPooling", "MinkowskiHardshrink", "MinkowskiHardsigmoid",
    "MinkowskiHardswish", "MinkowskiHardtanh", "MinkowskiInstanceNorm",
    "MinkowskiInstanceNormFunction", "MinkowskiInterpolation", "MinkowskiInterpolationFunction",
    "MinkowskiKernelGenerator", "MinkowskiLeakyReLU", "MinkowskiLinear",
    "MinkowskiLocalPoolingFunction", "MinkowskiLocalPoolingTransposeFunction",
    "MinkowskiLogSigmoid", "MinkowskiLogSoftmax", "MinkowskiMaxPooling", "MinkowskiMish",
    "MinkowskiModuleBase", "MinkowskiNetwork", "MinkowskiNonlinearityBase", "MinkowskiOps",
    "MinkowskiPReLU", "MinkowskiPooling", "MinkowskiPoolingBase", "MinkowskiPoolingTranspose",
    "MinkowskiPruning", "MinkowskiPruningFunction", "MinkowskiRReLU", "MinkowskiReLU",
    "MinkowskiReLU6", "MinkowskiSELU", "MinkowskiSPMMAverageFunction", "MinkowskiSPMMFunction",
    "MinkowskiSiLU", "MinkowskiSigmoid", "MinkowskiSinusoidal", "MinkowskiSoftmax",
    "MinkowskiSoftmin", "MinkowskiSoftplus", "MinkowskiSoftshrink", "MinkowskiSoftsign",
    "MinkowskiStableInstanceNorm", "MinkowskiStackCat", "MinkowskiStackMean", "MinkowskiStackSum",
    "MinkowskiStackVar", "MinkowskiSumPooling", "MinkowskiSyncBatchNorm", "MinkowskiTanh",
    "MinkowskiTanhshrink", "MinkowskiThreshold", "MinkowskiToDenseTensor", "MinkowskiToFeature",
    "MinkowskiToSparseTensor", "MinkowskiUnion", "MinkowskiUnionFunction", "OperationType",
    "PoolingMode", "RegionType", "SparseTensor", "SparseTensorOperationMode",
    "SparseTensorQuantizationMode", "StrideType", "Tensor", "TensorField", "__version__", "cat",
    "clear_global_coordinate_manager", "convert_region_type", "convert_to_int_list",
    "convert_to_int_tensor", "cuda_version", "cudart_version", "dense_coordinates", "from_native",
    "get_gpu_memory_info", "get_kernel_volume", "global_coordinate_manager", "is_cuda_available",
    "mean", "modules", "native_layer", "native_weight", "print_diagnostics",
    "set_coordinate_map_type", "set_global_coordinate_manager", "set_gpu_allocator",
    "set_memory_manager_backend", "set_sparse_tensor_operation_mode",
    "sparse_tensor_operation_mode", "spmm", "spmm_average", "sum", "to_native", "to_sparse",
    "to_sparse_all", "utils", "var",
]  # fmt: skip


def __getattr__(name: str) -> _types.ModuleType:
    # The original's other files have no counterpart, so the package stands in for each.
    if _ALIASES["minkowski"].get(f"MinkowskiEngine.{name}") == "minkowski":
        return _sys.modules[__name__]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
