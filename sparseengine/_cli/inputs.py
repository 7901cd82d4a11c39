"""The scans that a command works on."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from ..io import find_files
from .console import say_aside
from .outputs import Record


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))


def names_below_root(sources: Sequence[Path]) -> dict[Path, Path]:
    """Each source's path below the folder that all of them share."""
    paths = {source: _absolute(source) for source in sources}
    if len({path.drive.lower() for path in paths.values()}) > 1:  # Then each drive is a folder.
        return {s: Path(re.sub(r"\W+", "", p.drive), *p.parts[1:]) for s, p in paths.items()}
    root = os.path.commonpath([path.parent for path in paths.values()]) if sources else ""
    return {source: path.relative_to(root) for source, path in paths.items()}


def _find_scans(path: Path, out: Path | None) -> list[Path]:
    """The scans at `path`, less an earlier run's results in a subfolder `out`."""
    files = find_files(path)
    texts = set(path.rglob("*.[tT][xX][tT]")) if path.is_dir() else set()
    if left := sorted(texts - set(files)):
        say_aside(
            f"note: {len(left)} .txt files, such as {left[0]}, were taken as notes; "
            "name those that are scans"
        )
    if out and path.resolve() in out.resolve().parents:
        inside = {file for file in files if file.parent.resolve().is_relative_to(out.resolve())}
        files = [file for file in files if not (file in inside and Record(file).exists())]
    return files


def find_labelled(paths: Sequence[Path], out: Path | None = None) -> list[Path]:
    """The scans whose labels are to be taken as true."""
    files = find_files(file for path in paths for file in _find_scans(path, out))
    if results := [file for file in files if Record(file).is_untouched()]:
        message = f"{len(results)} scans, such as {results[0]}, were labelled by a model"
        warnings.warn(message, stacklevel=2)
    return files


def find_sources(paths: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Each scan with its name in `out`: a file's own, or its path below a given folder."""
    names: dict[Path, tuple[Path, Path]] = {}
    for path in paths:
        for file in _find_scans(path, out):
            name = file.relative_to(path) if path.is_dir() else Path(file.name)
            names.setdefault(file.resolve(), (file, name))
    if not names:
        raise FileNotFoundError(f"there are no scans but the results in {out}")
    found = dict(names.values())
    return found if len(set(found.values())) == len(found) else names_below_root(list(found))
