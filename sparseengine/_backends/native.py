"""Loads the compiled modules and hands them what they need from torch."""

from __future__ import annotations

import ctypes
import importlib
import os
import pkgutil
import sys
from types import ModuleType
from typing import TYPE_CHECKING

import torch

_PACKAGE = __name__.partition(".")[0]
_HUGE_PAGE = 2 << 20


def import_extension(name: str) -> ModuleType:
    """Import a compiled module, also when a source checkout shadows the installed package."""
    try:
        return importlib.import_module(f"{_PACKAGE}.{name}")
    except ModuleNotFoundError:
        package = sys.modules[_PACKAGE]
        package.__path__ = pkgutil.extend_path(package.__path__, _PACKAGE)
        return importlib.import_module(f"{_PACKAGE}.{name}")


def allocate(count: int, dtype: torch.dtype, device_index: int) -> torch.Tensor:
    """Storage for C++. Training cannot save inference tensors, so cached maps must not be such."""
    device = "cpu" if device_index < 0 else f"cuda:{device_index}"
    with torch.inference_mode(False):
        return torch.empty(count, dtype=dtype, device=device)


def _find_openmp() -> int:
    """The address of GOMP_parallel in the OpenMP runtime that torch has loaded, or 0."""
    try:
        entry = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


if TYPE_CHECKING:
    from .. import _C as host
else:
    try:
        host = import_extension("_C")
    except ModuleNotFoundError as error:
        raise ImportError(
            "sparseengine's native module is not built; run `pip install .` in its source folder"
        ) from error

OPENMP_ENTRY = _find_openmp()
host.connect(allocate, None)
host.borrow_openmp(OPENMP_ENTRY)
if _forced := os.environ.get("SPARSEENGINE_ISA"):
    host.use_instruction_set(_forced)


def module_for(device: torch.device) -> ModuleType | None:
    """The compiled module that serves `device`, or None if the work must be done elsewhere."""
    return host if device.type == "cpu" else None


def home_of(device: torch.device) -> tuple[ModuleType, torch.device]:
    """The module that builds coordinate sets and maps for `device`, and where it keeps them."""
    module = module_for(device)
    return (host, torch.device("cpu")) if module is None else (module, device)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty` for a kernel's output: large host tensors get huge pages."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.nbytes >= _HUGE_PAGE and tensor.is_cpu:
        host.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
