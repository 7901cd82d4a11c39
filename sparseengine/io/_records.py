"""What PLY and PCD share: a text header, then typed records in ASCII or binary."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from ._cloud import AXES, PointCloud, canonical_name

__all__ = [
    "Column",
    "Field",
    "ascii_columns",
    "ascii_lines",
    "axis_columns",
    "binary_columns",
    "cast_exactly",
    "check_count",
    "header_lines",
    "numeric_columns",
    "parse_count",
    "write_records",
]

Column = tuple[str, np.ndarray]
Field = tuple[str, np.dtype, tuple[int, ...]]  # name, type, and the shape of one point's value

_MAX_HEADER_BYTES = 1 << 20
_ROWS_PER_WRITE = 1 << 16


def header_lines(data: bytes) -> Iterator[tuple[list[str], int]]:
    """The words of each header line, with the offset at which the next line starts."""
    head = data[:_MAX_HEADER_BYTES]
    # A lone CR ends lines only where no LF does: in a binary body either may be data.
    ending = b"\r" if re.match(rb"[^\n]*\r[^\r\n]", head[:256]) else b"\n"
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    while end := head.find(ending, start) + 1:
        if words := head[start:end].decode(errors="replace").split():
            yield words, end
        start = end


def parse_count(word: str, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", word):
        raise ValueError(f"the header gives {word[:40]!r} as {what}, which is not a count")
    return int(word)


def check_count(found: int, declared: int, what: str = "points") -> None:
    if found < declared:
        raise ValueError(f"is cut off: it declares {declared} {what} but holds {found}")
    if found > declared:
        raise ValueError(f"declares {declared} {what} but holds {found}; correct the count")


def ascii_lines(body: bytes) -> list[str]:
    lines = (line.strip() for line in body.splitlines())
    return [line.decode("latin-1") for line in lines if line and not line.startswith(b"#")]


def cast_exactly(values: np.ndarray, dtype: np.dtype | str) -> np.ndarray | None:
    """`values` in `dtype`, or None if that would change one of them."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
        same = np.array_equal(cast, values, equal_nan=True)
        # Comparing a float with a 64-bit integer rounds the integer, so also go back.
        same = same and np.array_equal(cast.astype(values.dtype), values, equal_nan=True)
    return cast if same else None


def _parse_rows(lines: list[str], width: int) -> np.ndarray:
    if not lines:
        return np.empty((0, width))
    try:
        table = np.loadtxt(lines, comments=None, ndmin=2)
        if table.shape == (len(lines), width):
            return table
    except ValueError:
        pass
    rows = []
    for number, line in enumerate(lines, 1):
        # Some writers follow their locale and put a comma for the decimal point.
        words = line.replace(",", ".").split()
        if len(words) != width:
            raise ValueError(
                f"point {number} has {len(words)} values where the header declares {width}; "
                f"the file is cut off or damaged: {line[:80]!r}"
            )
        try:
            rows.append([float(word) for word in words])
        except ValueError:
            raise ValueError(f"point {number} holds more than numbers: {line[:80]!r}") from None
    return np.array(rows)


def ascii_columns(lines: list[str], fields: Sequence[Field]) -> list[Column]:
    """One point from each line."""
    widths = [shape[0] if shape else 1 for _, _, shape in fields]
    table = _parse_rows(lines, sum(widths))
    columns, start = [], 0
    for (name, dtype, shape), width in zip(fields, widths, strict=True):
        values = table[:, start : start + width]
        typed: np.ndarray | None
        if canonical_name(name) in AXES:
            typed = values  # map coordinates are often declared float, which would lose digits
        elif dtype.kind == "f":
            with np.errstate(over="ignore"):
                typed = values.astype(dtype)
        elif dtype.itemsize == 8 and np.any(np.abs(values) >= 2**53):
            typed = np.loadtxt(lines, dtype, comments=None, usecols=range(start, start + width))
        else:
            typed = cast_exactly(values, dtype)
        if typed is None:
            raise ValueError(f"{name} holds values that do not fit its declared type, {dtype.name}")
        columns.append((name, typed.reshape(len(lines), *shape)))
        start += width
    return columns


def _record_type(fields: Sequence[Field]) -> np.dtype:
    return np.dtype([(f"f{i}", dtype, shape) for i, (_, dtype, shape) in enumerate(fields)])


def binary_columns(body: memoryview, fields: Sequence[Field], count: int) -> list[Column]:
    """`count` packed records from the start of `body`."""
    record = _record_type(fields)
    check_count(min(len(body) // record.itemsize, count), count)
    records = np.frombuffer(body, record, count)
    return [(name, records[f"f{i}"]) for i, (name, _, _) in enumerate(fields)]


def numeric_columns(cloud: PointCloud, format_name: str) -> list[Column]:
    """The attributes in types that binary formats have, each [N] or [N, K]."""
    columns = []
    for name, values in cloud.attributes.items():
        if values.dtype.kind not in "biuf" or values.ndim > 2 or values.shape[1:] == (0,):
            raise ValueError(
                f"{format_name} cannot hold the attribute {name!r} ({values.dtype}, shape "
                f"{list(values.shape)}); remove it from `attributes`, or write .npz"
            )
        wider = {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype.newbyteorder("="))
        columns.append((name, values.astype(wider, copy=False)))
    return columns


def axis_columns(cloud: PointCloud) -> list[Column]:
    """x, y and z in float32, which every program reads, unless that would lose digits."""
    narrow = cast_exactly(cloud.xyz, "f4")
    return list(zip(AXES, (cloud.xyz if narrow is None else narrow).T, strict=True))


def write_records(file: BinaryIO, columns: Sequence[Column], byte_order: str | None) -> None:
    """Write one record per point: packed in `byte_order`, or as a line if that is None."""
    for start in range(0, len(columns[0][1]), _ROWS_PER_WRITE):
        block = [values[start : start + _ROWS_PER_WRITE] for _, values in columns]
        if byte_order is None:
            lists = [c.tolist() for values in block for c in values.reshape(len(values), -1).T]
            lines = (" ".join(map(repr, row)) + "\n" for row in zip(*lists, strict=True))
            file.write("".join(lines).encode())
        else:
            fields = [("", v.dtype.newbyteorder(byte_order), v.shape[1:]) for v in block]  # type: ignore[arg-type]
            file.write(np.rec.fromarrays(block, _record_type(fields)).tobytes())
