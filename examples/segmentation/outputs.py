"""Where the labelled scans go."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

_WRITABLE = (".las", ".laz", ".ply", ".pcd", ".npz")


def labelled_paths(
    sources: Sequence[Path], folder: Path, suffix: str | None, inputs: Sequence[Path]
) -> list[Path]:
    """A path under `folder` for each source, in the same subfolders, and none among `inputs`."""
    sources = [Path(os.path.abspath(source)) for source in sources]
    root = os.path.commonpath([source.parent for source in sources]) if sources else ""
    taken = {path.resolve() for path in inputs}
    targets = []
    for source in sources:
        target, own = folder / source.relative_to(root), source.suffix.lower()
        wanted = f".{suffix}" if suffix else own if own in _WRITABLE else ".ply"
        if wanted != own:
            target = target.with_name(target.name + wanted)  # a.xyz and a.csv stay apart
        if target.resolve() in taken:
            raise FileExistsError(f"{target} is an input or another output; pass another --out")
        taken.add(target.resolve())
        targets.append(target)
    return targets
