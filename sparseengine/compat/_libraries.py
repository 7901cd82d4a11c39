"""Chooses libraries by the names that users give, and puts their stand-ins into `sys.modules`."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from typing import Any

from ._bare_utils import BareUtils
from ._startup.sitecustomize import ALIASES, _Redirect
from .pcdet._uncovered import UncoveredModules

ENGINES = {"minkowski": "MinkowskiEngine", "spconv": "spconv"}
_TORCHSPARSES = [library for library in ALIASES if library.startswith("torchsparse")]
_SPELLINGS = {
    "minkowskiengine": "minkowski",
    "torchsparse==2.1": "torchsparse",
    "torchsparse==2.1.0": "torchsparse",
    "torchsparse==1.4.0": "torchsparse==1.4",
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
    versions = [library for library in _TORCHSPARSES if library in libraries]
    if len(versions) > 1:
        raise ValueError(f"{' and '.join(versions)} exclude each other; the plain name means 2.1")
    if "all" in libraries:
        libraries |= (ALIASES.keys() - _TORCHSPARSES) | set(versions or ["torchsparse"])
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


# They answer imports that would otherwise fail.
_LAST_FINDERS: dict[str, Any] = {
    "minkowski": BareUtils(),
    "spconv": _ForPickles(["cumm"]),  # Every layer that spconv pickled names a class of cumm.
    "pcdet": UncoveredModules(),
}


def _choose_build(library: str) -> None:
    """The builds of torchsparse 1.4 share their modules, so a switch would change live layers."""
    build: Any = importlib.import_module(f"{__package__}.torchsparse14._build")
    is_later = library.endswith("post")
    if "torchsparse" in sys.modules and build.is_later != is_later:
        raise RuntimeError(
            f"{library} was asked for, but the other build of 1.4 is installed in this process, "
            "and their results differ; choose one of torchsparse==1.4 and torchsparse==1.4.post"
        )
    build.is_later = is_later


def redirect(libraries: list[str]) -> None:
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
    for library in libraries:
        if library.startswith("torchsparse==1.4"):
            _choose_build(library)
    sys.modules.update(modules)
    for library in libraries:
        if library in _LAST_FINDERS and _LAST_FINDERS[library] not in sys.meta_path:
            sys.meta_path.append(_LAST_FINDERS[library])
