"""Runs programs written for MinkowskiEngine 0.5.4 and spconv 2.3 on sparseengine."""

from __future__ import annotations

import importlib as _importlib
import types as _types
import typing as _typing

from . import _libraries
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
    _libraries.redirect(_libraries.chosen(libraries or _libraries.ENGINES))


def __getattr__(name: str) -> _types.ModuleType:
    if name in _ALIASES:
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
