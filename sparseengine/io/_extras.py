"""Lazy imports of optional libraries."""

from __future__ import annotations

import importlib
from typing import Any

__all__ = ["require"]


def require(module: str, purpose: str, extra: str = "io") -> Any:
    """Import `module`, or raise an ImportError that says how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{purpose} needs {error.name or module}: pip install 'sparseengine[{extra}]'"
        ) from error
