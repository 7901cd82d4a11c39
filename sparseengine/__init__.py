"""Sparse tensor convolution for PyTorch."""

import importlib as _importlib
import types as _types
import typing as _typing

# `deploy` registers an operator that `torch.export.load` must find.
from . import amp, deploy, functional, nn
from ._quantization import quantize
from ._version import __version__
from .batching import collate
from .field import TensorField
from .functional import cat
from .fusion import fuse
from .kernel_map import KernelMap
from .kernel_shape import KernelShape
from .key import CoordinateKey
from .manager import CoordinateManager
from .tensor import SparseTensor

if _typing.TYPE_CHECKING:
    from . import compat, io, models, ops, segmentation, tiling

__all__ = [
    "CoordinateKey",
    "CoordinateManager",
    "KernelMap",
    "KernelShape",
    "SparseTensor",
    "TensorField",
    "__version__",
    "amp",
    "cat",
    "collate",
    "compat",
    "deploy",
    "functional",
    "fuse",
    "io",
    "models",
    "nn",
    "ops",
    "quantize",
    "segmentation",
    "tiling",
]

_LOADED_AT_FIRST_USE = ("compat", "io", "models", "ops", "segmentation", "tiling")


def __getattr__(name: str) -> _types.ModuleType:
    if name in _LOADED_AT_FIRST_USE:
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
