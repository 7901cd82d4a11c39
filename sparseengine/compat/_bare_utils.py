"""`import utils`, which MinkowskiEngine answers because it appends its folder to `sys.path`."""

from __future__ import annotations

import sys
import traceback
from importlib.machinery import ModuleSpec
from types import ModuleType

_PREFIX = "MinkowskiEngine."


class BareUtils:
    """An import finder and loader for the end of `sys.meta_path`, where it hides nothing."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        # The stand-in is always loaded, so look for code that names it, as the original needs.
        used = (used for frame, _ in traceback.walk_stack(None) for used in frame.f_code.co_names)
        wanted = name == "utils" and _PREFIX + name in sys.modules
        wanted = wanted and any(module.startswith("MinkowskiEngine") for module in used)
        return ModuleSpec(name, cls) if wanted else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        for name in [name for name in sys.modules if name.startswith(f"{_PREFIX}utils")]:
            sys.modules[name.removeprefix(_PREFIX)] = sys.modules[name]
