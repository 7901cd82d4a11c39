"""`MinkowskiEngineBackend._C`: its quantizers, and the names that it shares with the package."""

from __future__ import annotations

import sys
from typing import Any

from .utils.quantization import quantize, quantize_label

quantize_np = quantize_th = quantize
quantize_label_np = quantize_label_th = quantize_label


def __getattr__(name: str) -> Any:
    package = sys.modules[__name__.rpartition(".")[0]]
    if name in package.__all__:
        return getattr(package, name)
    raise AttributeError(
        f"sparseengine's MinkowskiEngineBackend._C has no {name!r}; in place of the original's "
        "kernels and managers, use the Function classes and CoordinateManager of MinkowskiEngine"
    )
