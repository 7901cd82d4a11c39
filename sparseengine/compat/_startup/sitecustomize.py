"""The original module names, and a start-up hook that redirects them in a child process.

Python runs this file in every process that has its folder on PYTHONPATH, so it imports nothing
heavy until one of the names is asked for.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

# MinkowskiEngine puts its own folder on sys.path, so each of its modules has two names.
_MINKOWSKI_FILES = {
    **{
        f"Minkowski{name}": f".Minkowski{name}"
        for name in ("Functional", "KernelGenerator", "Ops", "Pooling")
    },
    **dict.fromkeys(
        [
            "MinkowskiBroadcast", "MinkowskiChannelwiseConvolution", "MinkowskiCommon",
            "MinkowskiConvolution", "MinkowskiCoordinateManager", "MinkowskiInterpolation",
            "MinkowskiNetwork", "MinkowskiNonlinearity", "MinkowskiNormalization",
            "MinkowskiPruning", "MinkowskiSparseTensor", "MinkowskiTensor", "MinkowskiTensorField",
            "MinkowskiUnion",
        ],
        "",
    ),
}  # fmt: skip
_MINKOWSKI_PACKAGES = [
    "", ".modules", ".modules.resnet_block", ".modules.senet_block",
    ".utils", ".utils.collation", ".utils.init", ".utils.quantization",
]  # fmt: skip
_SPCONV_FILES = [
    "conv",
    "core",
    "functional",
    "identity",
    "modules",
    "ops",
    "pool",
    "tables",
    "utils",
]

# For each layer: the original's module name, and the submodule that stands in for it.
ALIASES = {
    "minkowski": {
        **{f"MinkowskiEngine{name}": name for name in _MINKOWSKI_PACKAGES},
        **{f"MinkowskiEngine.{name}": target for name, target in _MINKOWSKI_FILES.items()},
        **_MINKOWSKI_FILES,
        "MinkowskiEngine.sparse_matrix_functions": "",
        "MinkowskiEngineBackend": "",
        "MinkowskiEngineBackend._C": "",
    },
    "spconv": {
        **{f"spconv{name}": name for name in ("", ".constants", ".core", ".pytorch", ".utils")},
        **{f"spconv.pytorch.{name}": f".pytorch.{name}" for name in _SPCONV_FILES},
        **{f"spconv.{name}": f".pytorch.{name}" for name in ("conv", "functional", "modules")},
    },
}

FOLDER = os.path.dirname(os.path.abspath(__file__))


class _Redirect:
    """An import finder and loader that calls `install` at the first use of an original name."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        for library, aliases in ALIASES.items():
            if name in aliases:
                return importlib.machinery.ModuleSpec(name, self, loader_state=library)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        del sys.modules[module.__name__]
        if importlib.util.find_spec("sparseengine") is None:  # The parent ran from a checkout.
            sys.path.append(os.path.normpath(os.path.join(FOLDER, *[os.pardir] * 3)))
        importlib.import_module("sparseengine.compat").install(module.__spec__.loader_state)


def _run_hidden_sitecustomize() -> None:
    others = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Redirect())
    _run_hidden_sitecustomize()
