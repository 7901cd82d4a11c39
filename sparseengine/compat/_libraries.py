"""Chooses libraries by the names that users give, and puts their stand-ins into `sys.modules`."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from collections.abc import Iterable
from importlib.machinery import ModuleSpec

from ._bare_utils import BareUtils
from ._startup.sitecustomize import ALIASES, _Redirect

ENGINES = {"minkowski": "MinkowskiEngine", "spconv": "spconv"}
_OLD_TORCHSPARSE = "torchsparse==1.4"
_SPELLINGS = {
    "minkowskiengine": "minkowski",
    "torchsparse==2.1": "torchsparse",
    "torchsparse==2.1.0": "torchsparse",
    "torchsparse==1.4.0": _OLD_TORCHSPARSE,
    "cumm.tensorview": "cumm",
    "openpcdet": "pcdet",
}


def chosen(names: Iterable[str]) -> list[str]:
    """The keys of `ALIASES` that the names stand for. A name may be a list with commas."""
    libraries = set()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a library is named by a string, got {name!r}")
        for part in name.split(","):
            spelling = part.strip().lower().replace("-", "_")
            library = _SPELLINGS.get(spelling, spelling)
            if library not in (*ALIASES, "all"):
                raise ValueError(
                    f"there is no stand-in for {part!r}; choose from {', '.join(ALIASES)} and all"
                )
            libraries.add(library)
    if {"torchsparse", _OLD_TORCHSPARSE} <= libraries:
        raise ValueError(f"torchsparse (which means 2.1) and {_OLD_TORCHSPARSE} exclude each other")
    if "all" in libraries:
        libraries |= ALIASES.keys() - {_OLD_TORCHSPARSE}
    if _OLD_TORCHSPARSE in libraries:
        libraries.discard("torchsparse")
    return [library for library in ALIASES if library in libraries]


def absent_engines() -> list[str]:
    """Those whose stand-ins hide nothing."""
    return [
        library
        for library, name in ENGINES.items()
        if name not in sys.modules and importlib.util.find_spec(name) is None
    ]


class _ForPickles(_Redirect):
    """The last finder: where cumm is absent, it answers `torch.load`, and not the program."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        return spec if (spec := super().find_spec(name)) and "find_class" in callers else None


_CUMM_FOR_PICKLES = _ForPickles(["cumm"])  # Every layer that spconv pickled names a class of cumm.


def redirect(libraries: Iterable[str]) -> None:
    """Replaces all of the libraries, or none if one of them is imported already."""
    modules = {
        alias: importlib.import_module(f"{__package__}.{target}")
        for library in libraries
        for alias, target in ALIASES[library].items()
    }
    for alias, module in modules.items():
        if sys.modules.get(alias) not in (None, module):
            origin = getattr(sys.modules[alias], "__file__", None)
            raise RuntimeError(
                f"{alias} is already imported{f' from {origin}' if origin else ''}, and its "
                "classes cannot be mixed with sparseengine's; call sparseengine.compat.install() "
                "before the first import, or run `python -m sparseengine.compat script.py`"
            )
    sys.modules.update(modules)
    if "MinkowskiEngine" in modules and BareUtils not in sys.meta_path:
        sys.meta_path.append(BareUtils)
    if "spconv" in modules and _CUMM_FOR_PICKLES not in sys.meta_path:
        sys.meta_path.append(_CUMM_FOR_PICKLES)
