"""The file that OpenPCDet's setup.py writes, for a checkout in which that has not been run."""

from __future__ import annotations

import importlib.util
import re
import runpy
from pathlib import Path

__all__ = ["__version__"]
__version__: str

_NEWEST = "0.6.0"


def _version_of(package: Path) -> str:
    written, setup = package / "version.py", package.parent / "setup.py"
    if written.is_file():
        return runpy.run_path(str(written))["__version__"]
    text = setup.read_text("utf-8", "replace") if setup.is_file() else ""
    declared = re.search(r"""\bversion\s*=\s*['"](\d+(?:\.\d+)+)""", text)
    return declared[1] if declared else _NEWEST


def __getattr__(name: str) -> str:
    # Looked up late, because scripts put the checkout on sys.path themselves.
    spec = importlib.util.find_spec("pcdet") if name == "__version__" else None
    if spec is None or not spec.submodule_search_locations:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    version = _version_of(Path(next(iter(spec.submodule_search_locations))))
    if version.startswith("0.1."):
        raise ImportError(
            f"PCDet {version} gives other meanings to the columns of a box; sparseengine stands "
            "in for OpenPCDet 0.2 and later"
        )
    return version
