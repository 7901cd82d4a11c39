"""Chooses the back end for a tensor."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from . import compiled, cpu, native, portable
from .protocol import GemmBackend, RowBackend


class Backends(NamedTuple):
    gemm: GemmBackend
    rows: RowBackend
    obstacles: tuple[str, ...] = ()  # What keeps a fast path from running, and the remedy.


_HOST = Backends(cpu, compiled)
_host = _HOST
_warned: set[str] = set()


def _triton() -> tuple[GemmBackend, Callable[[torch.device], None]]:
    """The back end and its probe. Importing Triton takes long, and may fail."""
    from . import triton

    return triton, triton.probe


def _load_triton(device: torch.device) -> GemmBackend | str:
    """The Triton back end if it runs on this card, or else why it does not."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need an NVIDIA card of compute capability 8.0 or more"
    try:
        backend, probe = _triton()
        probe(device)
    except torch.OutOfMemoryError:
        raise  # It may pass, so it must not be remembered.
    except Exception as error:  # Triton has no one type for a missing compiler, header or driver.
        return (
            f"Triton cannot run ({type(error).__name__}: {error}); install the version that your "
            "torch asks for, a C compiler and Python's headers"
        )
    return backend


@functools.cache
def backends_for(device: torch.device) -> Backends:
    """The best that a device other than the CPU can run."""
    if device.type != "cuda":
        obstacle = "It has fast kernels only for CPUs and NVIDIA GPUs."
        return Backends(portable, portable, (obstacle,))
    rows: RowBackend = compiled
    gemm, obstacles = _load_triton(device), []
    if isinstance(reason := native.load_cuda(device.index), str):
        rows = portable
        remedy = (
            " With nvcc on PATH, reinstall by `SPARSEENGINE_CUDA=1 pip install --force-reinstall "
            "--no-deps --no-cache-dir .` in sparseengine's source folder."
        ) * (sys.platform == "linux")
        obstacles.append(f"Maps are built on the CPU, because {reason.rstrip('.')}.{remedy}")
    if isinstance(gemm, str):
        obstacles.append(f"Convolutions run as plain torch calls, because {gemm}.")
        gemm = portable
    return Backends(gemm, rows, tuple(obstacles))


def _off_host(device: torch.device) -> Backends:
    backends = backends_for(device)
    if backends.obstacles and device.type not in _warned:
        _warned.add(device.type)
        warnings.warn(
            f"sparseengine gives right results on {device}, but by a slow path. "
            + " ".join(backends.obstacles),
            stacklevel=2,
        )
    return backends


def gemm_backend(features: torch.Tensor) -> GemmBackend:
    return (_host if features.is_cpu else _off_host(features.device)).gemm


def row_backend(features: torch.Tensor) -> RowBackend:
    return (_host if features.is_cpu else _off_host(features.device)).rows


@contextlib.contextmanager
def simulated(path: str) -> Iterator[None]:
    """For tests: sends CPU tensors down a GPU's path.

    "shuffled" runs the functors as a GPU's executor does. "triton" adds the Triton kernels, and
    needs TRITON_INTERPRET=1 to be set before Triton is imported. "portable" is the path of a GPU
    with neither Triton nor the CUDA module.
    """
    global _host
    outer = _host
    if path == "triton":
        _host = Backends(_triton()[0], compiled)
    else:
        _host = {"shuffled": _HOST, "portable": Backends(portable, portable)}[path]
    native.host.set_shuffled(path != "portable")
    try:
        yield
    finally:
        _host = outer
        native.host.set_shuffled(False)
