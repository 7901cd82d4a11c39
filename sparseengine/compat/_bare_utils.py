"""`import utils`, which MinkowskiEngine answers because it appends its folder to `sys.path`."""

from __future__ import annotations

import sys
import traceback
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_PREFIX = "MinkowskiEngine."


class BareUtils(Loader):
    """An import finder and loader for the end of `sys.meta_path`, where it hides nothing."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        # The stand-in is always loaded, so look for code that names it, as the original needs.
        used = (used for frame, _ in traceback.walk_stack(None) for used in frame.f_code.co_names)
        wanted = name == "utils" and _PREFIX + name in sys.modules
        wanted = wanted and any(module.startswith("MinkowskiEngine") for module in used)
        return ModuleSpec(name, self) if wanted else None

    def exec_module(self, module: ModuleType) -> None:
        for name in [name for name in sys.modules if name.startswith(f"{_PREFIX}utils")]:
            sys.modules[name.removeprefix(_PREFIX)] = sys.modules[name]
