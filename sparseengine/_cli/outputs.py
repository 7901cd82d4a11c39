"""Where the labelled scans go, and which of them are finished."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from ..io import atomic_write
from ..io._atomic import replace
from ..io._las_writing import is_copc_name
from ..io._scratch import remove_abandoned
from .arguments import FORMATS
from .console import say

_RECORDS = ".sparseengine"


def _without_copc(name: Path, others: Collection[Path]) -> Path:
    """The copy is plain LAZ: a.copc.laz becomes a.laz, or a_copc.laz where that is taken."""
    stem, mark = name.stem[: -len(".copc")], name.stem[-len("copc") :]
    plain = name.with_name(stem + name.suffix)
    if stem and not is_copc_name(plain) and plain not in others:
        return plain
    return name.with_name(f"{stem}_{mark}{name.suffix}")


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
        elif is_copc_name(name):
            name = _without_copc(name, names.values())
        target = folder / name
        if target.resolve() in taken:
            raise FileExistsError(f"{target} is an input or another output; pass another --out")
        taken.add(target.resolve())
        targets[source] = target
    return targets


def remove_scratch(targets: Iterable[Path]) -> None:
    """That of killed runs, also where every file is finished and nothing will be written."""
    for folder in {target.parent for target in targets}:
        remove_abandoned(folder)
        remove_abandoned(folder / _RECORDS)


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

    def is_untouched(self) -> bool:
        return self._target.exists() and self._noted.get("state") == file_state(self._target)

    def is_finished(self, origin: str, with_preview: bool) -> bool:
        has_preview = self._noted.get("preview") and preview_path(self._target).exists()
        is_current = self.is_untouched() and self._noted.get("origin") == origin
        return bool(is_current and (has_preview or not with_preview))

    def put_in_place(
        self, staged: Path, source: Path, overwrite: bool, origin: str = "", preview: bool = False
    ) -> None:
        """Move `staged` to the target. Only an untouched result of the same source is replaced."""
        target, note = self._target, {"source": str(source.resolve()), "state": file_state(staged)}
        if target.is_dir():
            raise IsADirectoryError(f"{target} is a folder")
        is_replaceable = self.is_untouched() and self._noted.get("source") == note["source"]
        if target.exists() and not (overwrite or is_replaceable):
            names = (Path(f"{target}.{number}.bak") for number in itertools.count(1))
            backup = target.rename(next(name for name in names if not name.exists()))
            say(f"Kept the earlier {target.name}, edited or from another source, as {backup}")
        with atomic_write(self._path) as file:
            file.write(json.dumps(note | {"origin": origin, "preview": preview}).encode())
        replace(staged, target)
