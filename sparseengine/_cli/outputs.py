"""Where the labelled scans go, and which of them are finished."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path

from ..io import atomic_write, find_files
from .arguments import FORMATS
from .console import say

_RECORDS = ".sparseengine"


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))


def names_below_root(sources: Sequence[Path]) -> dict[Path, Path]:
    """Each source's path below the folder that all of them share."""
    root = os.path.commonpath([_absolute(source).parent for source in sources]) if sources else ""
    return {source: _absolute(source).relative_to(root) for source in sources}


def find_scans(path: Path, out: Path) -> list[Path]:
    """The scans at `path`, less an earlier run's results in a subfolder `out`."""
    files = find_files(path)
    if path.resolve() in out.resolve().parents:
        inside = {file for file in files if file.parent.resolve().is_relative_to(out.resolve())}
        files = [file for file in files if not (file in inside and Record(file).exists())]
    return files


def find_sources(paths: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Each scan with its name in `out`: a file's own, or its path below a given folder."""
    names: dict[Path, tuple[Path, Path]] = {}
    for path in paths:
        for file in find_scans(path, out):
            name = file.relative_to(path) if path.is_dir() else Path(file.name)
            names.setdefault(file.resolve(), (file, name))
    if not names:
        raise FileNotFoundError(f"there are no scans but the results in {out}")
    found = dict(names.values())
    return found if len(set(found.values())) == len(found) else names_below_root(list(found))


def labelled_paths(
    names: dict[Path, Path], folder: Path, format: str | None, inputs: Sequence[Path]
) -> dict[Path, Path]:
    """A path in `folder` for each source of `names`, and none of them among `inputs`."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; --out names a folder")
    taken, targets = {path.resolve() for path in inputs}, {}
    for source, name in names.items():
        own = name.suffix.lower()[1:]
        wanted = format or (own if own in FORMATS else "ply")
        if wanted != own:
            name = name.with_name(f"{name.name}.{wanted}")  # a.xyz and a.csv stay apart
        elif name.name.lower().endswith(".copc.laz"):  # the copy has no COPC index
            name = name.with_name(name.name[: -len(".copc.laz")] + name.suffix)
        target = folder / name
        if target.resolve() in taken:
            raise FileExistsError(f"{target} is an input or another output; pass another --out")
        taken.add(target.resolve())
        targets[source] = target
    return targets


def preview_path(target: Path) -> Path:
    return target.with_name(f"{target.name}.png")


def file_state(path: Path) -> list[int] | None:
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else None


class Record:
    """A hidden note beside a target: what it was made from, and how it looked when it was new."""

    def __init__(self, target: Path) -> None:
        self._target, self._path = target, target.parent / _RECORDS / f"{target.name}.json"
        try:
            self._noted = dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            self._noted = {}

    def exists(self) -> bool:
        return bool(self._noted)

    def _is_untouched(self) -> bool:
        return self._target.exists() and self._noted.get("state") == file_state(self._target)

    def is_finished(self, origin: str, with_preview: bool) -> bool:
        has_preview = self._noted.get("preview") and preview_path(self._target).exists()
        is_current = self._is_untouched() and self._noted.get("origin") == origin
        return bool(is_current and (has_preview or not with_preview))

    def put_in_place(
        self, staged: Path, source: Path, overwrite: bool, origin: str = "", preview: bool = False
    ) -> None:
        """Move `staged` to the target. Only an untouched result of the same source is replaced."""
        target, note = self._target, {"source": str(source.resolve()), "state": file_state(staged)}
        if target.is_dir():
            raise IsADirectoryError(f"{target} is a folder")
        is_replaceable = self._is_untouched() and self._noted.get("source") == note["source"]
        if target.exists() and not (overwrite or is_replaceable):
            names = (Path(f"{target}.{number}.bak") for number in itertools.count(1))
            backup = target.rename(next(name for name in names if not name.exists()))
            say(f"Kept the earlier {target.name}, edited or from another source, as {backup}")
        with atomic_write(self._path) as file:
            file.write(json.dumps(note | {"origin": origin, "preview": preview}).encode())
        os.replace(staged, target)
