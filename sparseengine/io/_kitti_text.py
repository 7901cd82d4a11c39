"""The lines and numbers of KITTI's text files."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ._decoding import decode
from ._numbers import parse_floats

__all__ = ["finite_numbers", "numbered_lines"]


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered as in an editor."""
    for number, line in enumerate(io.StringIO(decode(path.read_bytes()), newline=None), 1):
        # Joining files leaves their byte-order marks at the start of a line.
        if line := line.lstrip("\ufeff").strip():
            yield number, line


def finite_numbers(words: Sequence[str], number: int) -> np.ndarray:
    values = parse_floats(" ".join(words), number)
    if len(bad := np.flatnonzero(~np.isfinite(values))):
        raise ValueError(f"line {number}: {words[bad[0]][:40]!r} is not a finite number")
    return values
