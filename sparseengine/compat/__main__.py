"""Runs an untouched MinkowskiEngine or spconv script on sparseengine."""

from __future__ import annotations

import os
import runpy
import sys

from . import install
from ._startup.sitecustomize import FOLDER

_USAGE = "usage: python -m sparseengine.compat (script.py | -m module) [ARGS ...]"


def _main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"{_USAGE}\n\n{__doc__}")
        return
    as_module = arguments[:1] == ["-m"]
    if len(arguments) <= as_module:
        sys.exit(_USAGE)
    sys.argv = arguments[as_module:]
    target = sys.argv[0]
    if not as_module and not os.path.exists(target):
        sys.exit(f"there is no script {target!r}\n{_USAGE}")
    install()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")]))
    if as_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    # As `python script.py` does, in place of the working directory that -m put there.
    replaced = 0 if getattr(sys.flags, "safe_path", False) else 1
    sys.path[:replaced] = [os.path.dirname(os.path.realpath(target))]
    # Absolute, so that a worker finds the script again after a change of directory.
    runpy.run_path(os.path.abspath(target), run_name="__main__")


if __name__ == "__main__":
    _main(sys.argv[1:])
