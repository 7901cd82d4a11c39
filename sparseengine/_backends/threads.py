"""Lends torch's OpenMP threads to the native kernels.

A second pool would compete with them for the cores, and on macOS a second OpenMP runtime crashes.
"""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path
from types import ModuleType

import torch

_INTEL_ENTRIES = "__kmpc_global_thread_num", "__kmpc_push_num_threads", "__kmpc_fork_call"


def _addresses(library: Path, *names: str) -> list[int | None]:
    loaded = ctypes.CDLL(str(library))
    return [ctypes.cast(loaded[name], ctypes.c_void_p).value for name in names]


def borrow_threads(host: ModuleType) -> bool:
    """False if this torch has no OpenMP runtime. The kernels then keep a pool of their own."""
    try:
        if sys.platform == "win32":
            runtime = Path(torch.__file__).with_name("lib") / "libiomp5md.dll"
            host.borrow_intel_openmp(*_addresses(runtime, *_INTEL_ENTRIES))
        else:  # The search for a name covers what the library depends on.
            host.borrow_openmp(*_addresses(Path(torch._C.__file__), "GOMP_parallel"))
    except (OSError, AttributeError):
        return False
    return True
