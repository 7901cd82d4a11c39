"""Files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from .._arguments import PathLike
from ._scratch import partial_file

__all__ = ["PathLike", "atomic_write", "refuse_input"]

_WINDOWS_TRIES = 50


def refuse_input(path: PathLike, inputs: Iterable[PathLike | None]) -> None:
    """Raise if `path` is one of `inputs`, under any name or link."""
    if not os.path.exists(path):
        return
    for source in inputs:
        if source is not None and os.path.exists(source) and os.path.samefile(path, source):
            raise FileExistsError(f"{path} is an input and is never overwritten; pick another name")


def replace(source: Path, target: Path) -> None:
    """Windows replaces no file that is open, so there it waits for a reader or a virus scanner."""
    for _ in range(_WINDOWS_TRIES if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.1)
    try:
        os.replace(source, target)
    except PermissionError as error:
        message = "it is read-only, or open in another program, and cannot be replaced"
        raise PermissionError(error.errno, message, str(target)) from None


@contextlib.contextmanager
def atomic_write(path: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only when the `with` block ends without an error.

    An error, a kill or a power cut leaves what was at `path` as it was. The temporary file of a
    killed run is removed by the next write to that folder.

    Args:
        path: The file to write. Missing folders are made.
        inputs: Files to protect. If `path` is one of them, under any name or link, FileExistsError
            is raised before anything is written.

    Yields:
        A temporary file beside `path`, open for binary reading and writing.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with atomic_write(f"{folder}/note.bin") as file:
    ...         _ = file.write(b"whole")
    ...     pathlib.Path(folder, "note.bin").read_bytes()
    b'whole'
    """
    refuse_input(path, inputs)
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise FileExistsError(f"{path} exists and is not a regular file")
    # Beside the target, since a rename is atomic only within one file system.
    with partial_file(target.parent) as partial:
        with open(partial, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        replace(partial, target)
