"""Loads the compiled modules and hands them what they need from torch."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from .._torch.private import COUNTS_STORAGE_USERS
from . import streams
from .output_cache import OutputCache
from .threads import borrow_threads

_PACKAGE = __name__.partition(".")[0]
_CPU = torch.device("cpu")
_REUSED_BYTES = 1 << 20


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
        tensor = torch.empty(count, dtype=dtype, device=device)
    if device_index >= 0:
        streams.claim(tensor)
    return tensor


def _wants_block_cache() -> bool:
    wanted = os.environ.get("SPARSEENGINE_BLOCK_CACHE") or "1"
    if wanted not in ("0", "1"):
        raise ValueError(f"SPARSEENGINE_BLOCK_CACHE must be 0, 1 or unset, got {wanted!r}")
    return wanted == "1"


if TYPE_CHECKING:
    from .. import _C as host
else:
    try:
        host = import_extension("_C")
    except ModuleNotFoundError as error:
        raise ImportError(
            "sparseengine's native module is not built; run `pip install .` in its source folder"
        ) from error

host.connect(allocate, None)
USES_TORCH_THREADS = borrow_threads(host)
if _forced := os.environ.get("SPARSEENGINE_ISA"):
    host.use_instruction_set(_forced)
_REUSES_BLOCKS = _wants_block_cache() and COUNTS_STORAGE_USERS
outputs = OutputCache(host.prepare_pages, host.discard_pages)
# Whether this torch serves GPUs for which there is no compiled module.
LACKS_CUDA_MODULE = bool(
    torch.version.hip
    or (torch.version.cuda and not importlib.util.find_spec(f"{_PACKAGE}._C_cuda"))
)


def cuda_build_note() -> str:
    """What the build said about the CUDA module."""
    note = Path(host.__file__).with_name("_cuda_build.txt")
    return note.read_text(encoding="utf-8") if note.exists() else "not built"


@functools.cache
def load_cuda(device_index: int) -> ModuleType | str:
    """The CUDA module if it runs on this card, or else why it does not."""
    if torch.version.hip:
        return "the CUDA module does not run on ROCm"
    try:
        module = import_extension("_C_cuda")
        module.probe(device_index)
    except ModuleNotFoundError:
        return f"the CUDA module was {cuda_build_note().splitlines()[0]}"
    except (ImportError, RuntimeError) as error:
        return f"the CUDA module ({cuda_build_note()}) cannot run here: {error}"
    module.connect(allocate, streams.current)
    module.on_share(streams.share)
    return module


def module_for(device: torch.device) -> ModuleType | None:
    """The compiled module that serves `device`, or None if the work must be done elsewhere."""
    if device == _CPU:  # Reading `type` builds a string.
        return host
    if device.type != "cuda":
        return host if device.type == "cpu" else None
    loaded = load_cuda(torch.cuda.current_device() if device.index is None else device.index)
    return None if isinstance(loaded, str) else loaded


def home_of(device: torch.device) -> tuple[ModuleType, torch.device]:
    """The module that builds coordinate sets and maps for `device`, and where it keeps them."""
    module = module_for(device)
    return (host, _CPU) if module is None else (module, device)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty` for a kernel's output. Large host tensors reuse memory that is paged in."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not _REUSED_BYTES <= nbytes < 2**60 or device.type != "cpu" or not _REUSES_BLOCKS:
        return torch.empty(size=shape, dtype=dtype, device=device)  # By keyword parses faster.
    # Not a view: autograd forbids changing such an output in place.
    return torch.empty(0, dtype=dtype, device=device).set_(outputs.take(nbytes)).resize_(shape)
