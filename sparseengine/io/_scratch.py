"""Scratch folders that do not outlive a killed run for long."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

__all__ = ["scratch_folder"]

_PREFIX = ".sparseengine-scratch-"


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder in `parent`, removed at the end, along with those that dead runs left there.

    It lies beside the output, since the system's temporary folder is often small, or in memory.
    """
    import filelock

    def remove(lock: Path) -> None:
        shutil.rmtree(lock.with_suffix(""), ignore_errors=True)

    parent.mkdir(parents=True, exist_ok=True)
    # A run locks before it makes its folder, and the system frees the lock of one that dies.
    for stale in [
        path.with_suffix(".lock") for path in parent.glob(f"{_PREFIX}*") if path.is_dir()
    ]:
        with contextlib.suppress(OSError):  # filelock's Timeout is one
            with filelock.FileLock(stale, timeout=0):
                remove(stale)
            stale.unlink()
    lock = parent / f"{_PREFIX}{os.urandom(6).hex()}.lock"
    try:
        with filelock.FileLock(lock):
            try:
                lock.with_suffix("").mkdir()
                yield lock.with_suffix("")
            finally:
                remove(lock)
    finally:
        lock.unlink(missing_ok=True)
