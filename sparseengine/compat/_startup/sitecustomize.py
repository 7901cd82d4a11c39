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

TYPE_CHECKING = False  # Importing `typing` for it would slow the start of every child.
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
LIBRARIES_VARIABLE = "SPARSEENGINE_COMPAT_LIBRARIES"
CPU_VARIABLE = "SPARSEENGINE_COMPAT_CPU"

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
            "MinkowskiUnion", "sparse_matrix_functions",
        ],
        "",
    ),
}  # fmt: skip
# The modules of torchsparse 2.1 that also serve version 1.4.
_TORCHSPARSE_SHARED = [
    "backend", "operators", "utils.collate", "utils.utils", "nn.utils", "nn.utils.apply",
    "nn.utils.kernel", "nn.functional.activation", "nn.functional.count", "nn.functional.crop",
    "nn.functional.pooling", "nn.functional.query", "nn.functional.voxelize",
    "nn.modules.activation", "nn.modules.bev", "nn.modules.crop", "nn.modules.norm",
    "nn.modules.pooling",
]  # fmt: skip
_PCDET_EXTENSIONS = {
    "bev_pool": "bev_pool_ext",
    "ingroup_inds": "ingroup_inds_cuda",
    "iou3d_nms": "iou3d_nms_cuda",
    "pointnet2.pointnet2_batch": "pointnet2_batch_cuda",
    "pointnet2.pointnet2_stack": "pointnet2_stack_cuda",
    "roiaware_pool3d": "roiaware_pool3d_cuda",
    "roipoint_pool3d": "roipoint_pool3d_cuda",
}


def _mirrored(original: str, package: str) -> dict[str, str]:
    """Each module of `package` without an underscore stands in for its namesake in `original`."""
    folder, found = os.path.join(os.path.dirname(FOLDER), package), {}
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("_"))
        prefix = parent.removeprefix(folder).replace(os.sep, ".")
        public = sorted(name for name in files if name.endswith(".py") and name[0] != "_")
        for module in [prefix, *(f"{prefix}.{name.removesuffix('.py')}" for name in public)]:
            found[original + module] = package + module
    return found


# For each library: the original's module names, and the modules of `compat` that stand in for them.
ALIASES = {
    "minkowski": {
        **{name: f"minkowski{target}" for name, target in _MINKOWSKI_FILES.items()},
        **{f"MinkowskiEngine.{name}": f"minkowski{to}" for name, to in _MINKOWSKI_FILES.items()},
        **_mirrored("MinkowskiEngine", "minkowski"),
        "MinkowskiEngine.diagnostics": "minkowski",
        "MinkowskiEngineBackend": "minkowski",
        "MinkowskiEngineBackend._C": "minkowski._backend",
    },
    "spconv": {
        **_mirrored("spconv", "spconv"),
        "spconv.__version__": "spconv",
        **{
            f"spconv.{name}": f"spconv.pytorch.{name}"  # Where spconv 1 had them.
            for name in ("conv", "functional", "identity", "modules", "ops", "pool", "tables")
        },
    },
    "torchsparse": _mirrored("torchsparse", "torchsparse"),
    **dict.fromkeys(
        ["torchsparse==1.4", "torchsparse==1.4.post"],
        {f"torchsparse.{name}": f"torchsparse.{name}" for name in _TORCHSPARSE_SHARED}
        | _mirrored("torchsparse", "torchsparse14"),
    ),
    "torch_scatter": _mirrored("torch_scatter", "torch_scatter"),
    "flash_attn": _mirrored("flash_attn", "flash_attn"),
    "cumm": _mirrored("cumm", "cumm"),
    # OpenPCDet's own Python runs as it is. Only what its setup.py would build is replaced.
    "pcdet": {
        **{f"pcdet.ops.{op}.{name}": f"pcdet.{name}" for op, name in _PCDET_EXTENSIONS.items()},
        "pcdet.version": "pcdet.version",
        "pcdet.datasets.kitti.kitti_object_eval_python.rotate_iou": "pcdet.rotate_iou",
        "pcdet.datasets.once.once_eval.iou_utils": "pcdet.rotate_iou",
    },
}


class _Redirect:
    """An import finder and loader that installs a library at the first use of one of its names."""

    def __init__(self, libraries: list[str]) -> None:
        self.libraries = {name: library for library in libraries for name in ALIASES[library]}

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in self.libraries else None  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        _import("compat._libraries").redirect([self.libraries[module.__name__]])


class _AfterTorch:
    """An import finder that sends CUDA requests to the CPU as soon as torch is imported."""

    def find_spec(self, name: str, *where: Any) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder.find_spec(name, *where) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is not None:
            run_torch = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run_torch(module)
                _import("_torch.cuda_on_cpu").enable()

            spec.loader.exec_module = exec_module
        return spec


def _import(name: str) -> ModuleType:
    if importlib.util.find_spec("sparseengine") is None:  # The parent ran from a checkout.
        sys.path.append(os.path.normpath(os.path.join(FOLDER, *[os.pardir] * 3)))
    return importlib.import_module(f"sparseengine.{name}")


def _run_hidden_sitecustomize() -> None:
    others = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(
        0, _Redirect(os.environ.get(LIBRARIES_VARIABLE, "minkowski,spconv").split(","))
    )
    if os.environ.get(CPU_VARIABLE):
        sys.meta_path.insert(0, _AfterTorch())
    _run_hidden_sitecustomize()
