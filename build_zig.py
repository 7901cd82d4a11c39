"""Compiles `sparseengine._C` with Zig's clang, for setup.py: on Windows, and for other systems.

The kernels are written with GCC's vector extensions, which Microsoft's compiler lacks. Zig comes
from PyPI, and brings the headers and libraries of every target.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from setuptools.errors import CompileError, PlatformError


class Zig:
    """`target` is a Zig triple, and `python` the prefix of a Python for that system."""

    def __init__(self, target: str, python: Path) -> None:
        if importlib.util.find_spec("ziglang") is None:
            raise PlatformError(f"a build for {target} needs Zig's compiler: pip install ziglang")
        self.machine, self._system = target.split("-")[:2]
        self._command = [sys.executable, "-m", "ziglang", "c++", "-target", target]
        if self._system == "windows":  # Python's headers define it only for Microsoft's compiler.
            self._command.append("-DMS_WIN64")
        version = "{}.{}".format(*sys.version_info)
        self._headers = (
            python / "include" / ("" if self._system == "windows" else f"python{version}")
        )
        if not (self._headers / "Python.h").is_file():
            raise PlatformError(f"{python} has no headers of Python {version}")
        self._link_flags = {
            "windows": [f"-L{python / 'libs'}", f"-lpython{version.replace('.', '')}"],
            "macos": ["-undefined", "dynamic_lookup"],
        }.get(self._system.partition(".")[0], [])

    @classmethod
    def if_wanted(cls) -> Zig | None:
        if target := os.environ.get("SPARSEENGINE_TARGET"):
            return cls(target, Path(os.environ.get("SPARSEENGINE_TARGET_PYTHON", sys.base_prefix)))
        if sys.platform != "win32":
            return None
        if sysconfig.get_platform() != "win-amd64":
            raise PlatformError("on Windows, sparseengine needs a 64-bit x86 Python")
        return cls("x86_64-windows-gnu", Path(sys.base_prefix))

    def _run(self, *arguments: str | Path) -> None:
        command = [*self._command, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise CompileError(f"{subprocess.list2cmdline(command)} failed:\n{done.stderr[-4000:]}")

    def compile(
        self, source: str, folder: Path, includes: Sequence[str], flags: Sequence[str]
    ) -> str:
        built = (folder / source).with_suffix(".o")
        built.parent.mkdir(parents=True, exist_ok=True)
        paths = [f"-I{path}" for path in (*includes, self._headers)]
        # Zig would otherwise add traps for undefined behaviour.
        self._run(
            "-c",
            "-fPIC",
            "-DNDEBUG",
            "-fno-sanitize=undefined",
            *flags,
            *paths,
            source,
            "-o",
            built,
        )
        return str(built)

    def link(self, objects: Sequence[str], module: Path, folder: Path) -> None:
        """In `folder`, since the linker leaves an import library beside its result."""
        self._run("-shared", "-O2", "-s", *objects, *self._link_flags, "-o", folder / module.name)
        module.parent.mkdir(parents=True, exist_ok=True)
        module.write_bytes((folder / module.name).read_bytes())
