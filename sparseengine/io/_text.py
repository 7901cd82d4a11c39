"""Text tables: .xyz, .pts, .csv, .txt and their kin."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ._cloud import AXES, PointCloud, canonical_name, from_columns, positional_names
from ._decoding import decode
from ._first_column import check_starts_with_x
from ._numbers import is_missing, is_number, number_marks, to_number
from ._raster import is_esri_grid, read_esri_grid, refuse_other_rasters
from ._records import check_count
from ._text_layout import Layout, find_layout, is_filler, split, text_lines

__all__ = ["SUFFIXES", "read_text"]

_COLOR = ("red", "green", "blue")
# What the columns after x, y and z are by convention, by suffix and their number.
_CONVENTIONS: dict[str, dict[int, tuple[str, ...]]] = {
    ".pts": {1: ("intensity",), 3: _COLOR, 4: ("intensity", *_COLOR)},
    ".xyzi": {1: ("intensity",)},
    ".xyzn": {3: ("nx", "ny", "nz")},
    ".xyzrgb": {3: _COLOR},
}
SUFFIXES = (".xyz", ".csv", ".tsv", ".txt", ".asc", *_CONVENTIONS)
_MEASURED = (
    *_COLOR,
    "intensity",
    "nx",
    "ny",
    "nz",
    "gps_time",
    "return_number",
    "number_of_returns",
)

_COUNT = re.compile(r'\s*"?([0-9]{1,19})"?[\s,;]*')


def _declared_count(lines: list[str], layout: Layout) -> int | None:
    first = layout.start
    while first > 0 and (is_filler(lines[first - 1]) or lines[first - 1] == layout.header):
        first -= 1
    count = _COUNT.fullmatch(lines[first - 1]) if first else None
    return int(count[1]) if count else None


def _row_indices(lines: list[str], layout: Layout) -> list[int]:
    """The lines that are points, checked against a count above them or above each block."""
    declared = _declared_count(lines, layout)
    rows: list[int] = []
    for i in range(layout.start, len(lines)):
        line = lines[i]
        if len(rows) == (declared or 0) and (count := _COUNT.fullmatch(line)):
            declared = len(rows) + int(count[1])
        elif (line[:1].isdigit() or not is_filler(line)) and line != layout.header:
            rows.append(i)
    if declared is not None:
        check_count(len(rows), declared)
    return rows


def _plain_columns(rows: list[str], layout: Layout) -> list[np.ndarray] | None:
    """The fast path, for rows of nothing but ordinary numbers."""
    try:
        table = np.loadtxt(rows, delimiter=layout.delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    if table.shape != (len(rows), layout.width):
        return None
    columns = list(table.T)
    for i, cell in enumerate(split(rows[0], layout.delimiter)):
        if cell.lstrip("+-").isdecimal() and np.array_equal(columns[i], np.round(columns[i])):
            if np.abs(columns[i]).max() >= 2**53:
                return None  # float64 has lost digits of a time stamp or an identifier
            columns[i] = columns[i].astype(np.int64)
    return columns


def _cell_columns(lines: list[str], rows: list[int], layout: Layout) -> list[Sequence[str]]:
    table = []
    for i in rows:
        cells = split(lines[i], layout.delimiter)
        if len(cells) < layout.width or any(cells[layout.width :]):
            cause = "is cut off" if i == rows[-1] and len(cells) < layout.width else "is damaged"
            raise ValueError(
                f"{cause}: line {i + 1} has {len(cells)} values where the others have "
                f"{layout.width}: {lines[i][:80]!r}"
            )
        table.append(cells[: layout.width])
    return list(zip(*table, strict=True))


def _holds_numbers(name: str, cells: Sequence[str], rows: list[int], path: Path) -> bool:
    """Whether a column is to be numbers. If it only nearly is, the first exception is reported."""
    if canonical_name(name) in AXES:
        return True
    words = [i for i, cell in enumerate(cells) if not (is_number(cell) or is_missing(cell))]
    if not words:
        return True
    numbers = len(cells) - len(words) - sum(map(is_missing, cells))
    if canonical_name(name) in _MEASURED and numbers >= len(words):
        return True
    # Point names and codes may be numbers with a few exceptions, so this cannot be an error.
    if numbers >= 2 * len(words):
        warnings.warn(
            f"{path}: line {rows[words[0]] + 1}: the {name} value {cells[words[0]][:40]!r} is not "
            f"a number, though {numbers} others are, so that column is kept as text",
            stacklevel=2,
        )
    return False


def _parse_column(
    name: str, cells: Sequence[str], rows: list[int], marks: tuple[str, bool], is_unnamed: bool
) -> np.ndarray:
    numbers = []
    for cell, i in zip(cells, rows, strict=True):
        try:
            numbers.append(to_number(cell, *marks))
        except ValueError:
            cause = "is not a number"
            if is_unnamed and name in AXES:
                cause += "; if the file does not start with x, y and z, pass columns="
            if is_number(cell):
                cause = (
                    f"does not go with the decimal mark {marks[0]!r}; pass decimal= or correct it"
                )
            raise ValueError(f"line {i + 1}: the {name} value {cell[:40]!r} {cause}") from None
    values = np.array(numbers)
    return values.astype(np.float64) if values.dtype == object else values


def _names(
    layout: Layout, used: list[bool], suffix: str, columns: Sequence[str] | None
) -> list[str]:
    """A name for each column that is `used`."""
    width = sum(used)
    if columns is None and layout.names is not None:
        names = layout.names + [""] * (len(used) - len(layout.names))
        unnamed = any(used[len(layout.names) :])
        if unnamed or any(names[len(used) :]):
            raise ValueError(
                f"its header has {len(layout.names)} names, but its rows have {len(used)} values; "
                "correct it, or pass columns="
            )
        return list(itertools.compress(names, used))
    if columns is None and (extras := _CONVENTIONS.get(suffix, {}).get(width - 3)):
        return [*AXES, *extras]
    return positional_names(width, columns)


def read_text(path: Path, columns: Sequence[str] | None, decimal: str | None) -> PointCloud:
    lines = text_lines(decode(path.read_bytes()))
    refuse_other_rasters(lines)
    # A header in comments may as well describe the grid from which a table was made.
    if not is_esri_grid(lines, in_comments=columns is None):
        return _read_table(path, lines, columns, decimal)
    if columns is not None:
        raise ValueError("is a raster, so columns= does not apply")
    try:
        return read_esri_grid(lines)
    except ValueError as error:
        hint = "" if is_esri_grid(lines, in_comments=False) else "; pass columns= if it is a table"
        raise ValueError(f"read as an ESRI raster: {error}{hint}") from None


def _read_table(
    path: Path, lines: list[str], columns: Sequence[str] | None, decimal: str | None
) -> PointCloud:
    suffix = path.suffix.lower()
    layout = find_layout(lines, columns is not None)
    if (at := layout.doubtful) is not None:
        warnings.warn(
            f"{path}: line {at + 1}, {lines[at][:80]!r}, is taken as a title, and the columns as "
            "x, y and z; if it names them in another order, pass columns=",
            stacklevel=2,
        )
    rows = _row_indices(lines, layout)
    is_unnamed = columns is None and layout.names is None
    values = [np.empty(0)] * layout.width if not rows else None
    if rows and decimal != ",":
        values = _plain_columns([lines[i] for i in rows], layout)
    if values is not None:
        names = _names(layout, [True] * layout.width, suffix, columns)
    else:
        cells = _cell_columns(lines, rows, layout)
        titles = (layout.names or []) + [""] * layout.width
        used = [bool(title) or any(column) for title, column in zip(titles, cells, strict=False)]
        names = _names(layout, used, suffix, columns)
        cells = list(itertools.compress(cells, used))
        marks = (decimal, True) if decimal else number_marks(itertools.chain(*cells))
        values = [
            _parse_column(name, column, rows, marks, is_unnamed)
            if _holds_numbers(name, column, rows, path)
            else np.array(column)
            for name, column in zip(names, cells, strict=True)
        ]
    # These suffixes state a layout, but surveyors also use .pts for lists without a count above.
    is_stated = len(values) - 3 in _CONVENTIONS.get(suffix, {}) and (
        suffix != ".pts" or _declared_count(lines, layout) is not None
    )
    if is_unnamed and not is_stated:
        check_starts_with_x(values)
    return from_columns(zip(names, values, strict=True))
