"""Compiled modules and functions that forks of OpenPCDet add. They import, and raise if called."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn


def uncovered_in(module: str) -> Callable[[str], Callable[..., NoReturn]]:
    """A module's `__getattr__`."""

    def function_named(name: str) -> Callable[..., NoReturn]:
        if name.startswith(("_", "pytest")):  # Tools probe modules for these.
            raise AttributeError(f"module {module!r} has no attribute {name!r}")

        def uncovered(*_: object, **__: object) -> NoReturn:
            raise NotImplementedError(
                f"sparseengine has no stand-in for {module.rpartition('.')[2]}.{name}; "
                "choose a config that does not use it, or build it and leave out pcdet from --with"
            )

        return uncovered

    return function_named


class UncoveredModules(Loader):
    """An import finder and loader for the end of `sys.meta_path`, so one that was built wins."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_compiled = re.fullmatch(r"pcdet\..*_(cuda|ext)", name)
        return ModuleSpec(name, self) if is_compiled else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = uncovered_in(module.__name__)
