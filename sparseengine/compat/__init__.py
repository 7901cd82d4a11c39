"""Runs programs written for MinkowskiEngine 0.5.4 and spconv 2.3 on sparseengine."""

from __future__ import annotations

import importlib as _importlib
import sys as _sys
import types as _types
import typing as _typing

from ._startup.sitecustomize import ALIASES as _ALIASES

if _typing.TYPE_CHECKING:
    from . import minkowski, spconv

__all__ = ["install", "minkowski", "spconv"]


def install(*libraries: str) -> None:
    """Make `import MinkowskiEngine` and `import spconv` give the layers of this package.

    Call it before those imports. It lasts for this process and its forks, and may be called again.

    Args:
        *libraries: The libraries to replace, "minkowski" or "spconv". Defaults to both.

    Raises:
        RuntimeError: If an original has been imported already. Nothing is replaced then.
    """
    modules = {}
    for library in libraries or _ALIASES:
        if library not in _ALIASES:
            raise ValueError(f"a library must be 'minkowski' or 'spconv', got {library!r}")
        for alias, target in _ALIASES[library].items():
            modules[alias] = _importlib.import_module(f"{__name__}.{library}{target}")
    for alias, module in modules.items():
        if _sys.modules.get(alias) not in (None, module):
            origin = getattr(_sys.modules[alias], "__file__", None)
            raise RuntimeError(
                f"{alias} is already imported{f' from {origin}' if origin else ''}, and its "
                "classes cannot be mixed with sparseengine's; call sparseengine.compat.install() "
                "before the first import, or run `python -m sparseengine.compat script.py`"
            )
    _sys.modules.update(modules)


def __getattr__(name: str) -> _types.ModuleType:
    if name in _ALIASES:
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
