"""Runs an untouched MinkowskiEngine, spconv or torchsparse program on sparseengine."""

from __future__ import annotations

import getopt
import os
import runpy
import sys

from . import _libraries, install
from ._startup.sitecustomize import ALIASES, CPU_VARIABLE, FOLDER, LIBRARIES_VARIABLE

_USAGE = (
    "usage: python -m sparseengine.compat [--with NAME[,NAME]] [--cpu] (script.py | -m module) "
    "[ARGS ...]"
)
_HELP = f"""{_USAGE}

{__doc__}

  --with NAME  Replace these libraries too, beside MinkowskiEngine and spconv:
               {", ".join(name for name in ALIASES if name not in _libraries.ENGINES)}, or all.
  --cpu        Send the program's requests for CUDA to the CPU."""


def _main(arguments: list[str]) -> None:
    try:
        # Unlike argparse, getopt leaves all that follows the script as it is.
        options, command = getopt.getopt(arguments, "hm", ["help", "with=", "cpu"])
        names = [value for flag, value in options if flag == "--with"]
        libraries = _libraries.chosen([*_libraries.ENGINES, *names])
    except (getopt.GetoptError, ValueError) as error:
        sys.exit(f"{error}\n{_USAGE}")
    flags = {flag for flag, _ in options}
    if flags & {"-h", "--help"}:
        print(_HELP)
        return
    if not command:
        sys.exit(_USAGE)
    sys.argv, target = command, command[0]
    if "-m" not in flags and not os.path.exists(target):
        sys.exit(f"there is no script {target!r}\n{_USAGE}")
    install(*libraries, cpu="--cpu" in flags)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")]))
    os.environ[LIBRARIES_VARIABLE] = ",".join(libraries)
    if "--cpu" in flags:
        os.environ[CPU_VARIABLE] = "1"
    if "-m" in flags:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    # As `python script.py` does, in place of the working directory that -m put there.
    replaced = 0 if getattr(sys.flags, "safe_path", False) else 1
    sys.path[:replaced] = [os.path.dirname(os.path.realpath(target))]
    # Absolute, so that a worker finds the script again after a change of directory.
    runpy.run_path(os.path.abspath(target), run_name="__main__")


if __name__ == "__main__":
    _main(sys.argv[1:])
