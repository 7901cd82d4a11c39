"""Runs programs written for MinkowskiEngine, spconv and torchsparse on sparseengine."""

from __future__ import annotations

import importlib as _importlib
import sys as _sys
import types as _types
import typing as _typing

from . import _libraries

if _typing.TYPE_CHECKING:
    from . import flash_attn, minkowski, spconv, torch_scatter, torchsparse, torchsparse14

__all__ = [
    "flash_attn", "install", "minkowski", "spconv", "torch_scatter", "torchsparse", "torchsparse14",
]  # fmt: skip


def install(*libraries: str, cpu: bool = False) -> None:
    """Make `import MinkowskiEngine`, `import spconv` and others give the stand-ins of this package.

    Call it before those imports. It lasts for this process and its forks, and may be called again.

    Args:
        *libraries: "minkowski", "spconv", "torchsparse" (2.1), "torchsparse==1.4",
            "torchsparse==1.4.post", "torch_scatter", "flash_attn", "cumm", "pcdet" or "all".
            Defaults to the first two. If neither of those is named, they are still provided where
            no original is installed.
        cpu: Also send the program's requests for CUDA to the CPU, and say so on standard error.

    Raises:
        RuntimeError: If an original has been imported already. Nothing is replaced then.
    """
    chosen = _libraries.chosen(libraries or _libraries.ENGINES)
    if not _libraries.ENGINES.keys() & chosen:
        chosen += _libraries.absent_engines()
    _libraries.redirect(chosen)
    if cpu:
        from .._compat_api import cuda_on_cpu

        if not cuda_on_cpu.is_enabled():
            cuda_on_cpu.enable()
            print("sparseengine: requests for CUDA run on the CPU", file=_sys.stderr)


def __getattr__(name: str) -> _types.ModuleType:
    if name in __all__:
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
